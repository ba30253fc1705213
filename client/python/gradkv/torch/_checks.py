"""Refuses jobs, models and parameters that would not train as under DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from gradkv._errors import Error
from gradkv._store import Store

# By name, because importing FSDP is slow and not every build of PyTorch has it.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}
_TRAINABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_arguments(model: object, store: object) -> None:
    if not isinstance(model, nn.Module):
        raise Error(
            "invalid_argument",
            f"model must be a torch.nn.Module, not {type(model).__name__}. Pass the module that "
            "holds the optimizer's parameters.",
        )
    if not isinstance(store, str | Store):
        raise Error(
            "invalid_argument",
            f"store must be a backend's name or a gradkv.Store, not {type(store).__name__}. Pass "
            '"auto", or what gradkv.create returns.',
        )


def check_world_size(num_workers: int) -> None:
    """Workers that only the process group knows of, as under mp.spawn, would each train alone."""
    if _has_process_group() and (size := torch.distributed.get_world_size()) != num_workers:
        raise Error(
            "failed_precondition",
            f"the process group has {size} workers, but the environment gave the store "
            f"{num_workers}. Start with torchrun, or pass store=gradkv.create(rank=..., "
            "world_size=..., job=...).",
        )


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def check_model(model: nn.Module, num_workers: int) -> None:
    for name, module in model.named_modules():
        _check_module(f'module "{name}"' if name else "the model", module, num_workers)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise Error(
                "failed_precondition",
                f'"{name}" is lazy and has no shape yet. Run one forward pass before wrapping the '
                "optimizer.",
            )
        if tensor.layout != torch.strided:
            raise Error(
                "unimplemented",
                f'"{name}" is sparse, and the store takes dense tensors only. Make it dense, or '
                "keep it as a plain attribute of its module.",
            )


def _check_module(label: str, module: nn.Module, num_workers: int) -> None:
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPERS:
            raise Error(
                "invalid_argument",
                f"{label} is a {base.__name__}, which exchanges gradients itself. Remove that "
                "wrapper: DistributedOptimizer takes its place.",
            )
    if num_workers == 1:
        return
    if isinstance(module, nn.SyncBatchNorm) and not _has_process_group():
        raise Error(
            "failed_precondition",
            f"{label} is a SyncBatchNorm, which without a process group acts as a plain "
            "BatchNorm. Call torch.distributed.init_process_group first.",
        )
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        raise Error(
            "invalid_argument",
            f"{label} has max_norm=, which rewrites the rows that each worker looks up, so their "
            "tables drift apart. Remove it, and call weight.renorm_ on every rank after step().",
        )


def check_trainable(name: str, parameter: Tensor) -> None:
    if parameter.dtype not in _TRAINABLE_DTYPES:
        fix = "Keep it as torch.view_as_real" if parameter.is_complex() else "Convert it to float32"
        raise Error(
            "unimplemented",
            f'"{name}" is {parameter.dtype}, and the store trains float32, float16 and bfloat16 '
            f"only. {fix}, or freeze it.",
        )


def check_disjoint(parameters: Mapping[str, Tensor]) -> None:
    """Two owners would race to write memory that two keys share."""
    spans = sorted(
        (str(parameter.device), parameter.data_ptr(), _end(parameter), name)
        for name, parameter in parameters.items()
        if parameter.numel()
    )
    for (device, _, end, name), (next_device, start, _, next_name) in pairwise(spans):
        if device == next_device and start < end:
            raise Error(
                "invalid_argument",
                f'"{name}" and "{next_name}" overlap in memory. To tie weights, give both modules '
                "the same Parameter; otherwise clone one.",
            )


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
