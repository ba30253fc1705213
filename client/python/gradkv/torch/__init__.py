"""Data-parallel training for PyTorch, with the optimizer running in the store."""

from gradkv.torch._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
