"""Data-parallel training for PyTorch, with the optimizer running in the store."""

from gradkv.torch._embedding import Embedding
from gradkv.torch._monitor import MemoryMonitor
from gradkv.torch._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "Embedding", "MemoryMonitor"]
