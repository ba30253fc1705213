"""Refuses jobs, models and parameters that would not train as under DistributedDataParallel."""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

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


def check_max_norm(max_grad_norm: Any) -> float | None:
    if max_grad_norm is None:
        return None
    is_number = isinstance(max_grad_norm, numbers.Real) and not isinstance(max_grad_norm, bool)
    if is_number and max_grad_norm > 0:
        return float(max_grad_norm)
    raise Error(
        "invalid_argument",
        f"max_grad_norm is {max_grad_norm!r}. Pass a number above 0, math.inf to measure the "
        "norm without clipping, or None.",
    )


def require_sync(store: Store, what: str) -> None:
    if store.mode == "async":
        raise Error(
            "unimplemented",
            f"{what} needs all ranks to take the same steps, and in async mode each takes its own. "
            'Make the store with mode="sync".',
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
    if wrapper := _wrapper_name(module):
        raise _wrapper_refusal(f"{label} is a {wrapper}")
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


def _wrapper_name(module: nn.Module) -> str | None:
    return next(
        (base.__name__ for base in type(module).__mro__ if base.__name__ in _WRAPPERS), None
    )


def _wrapper_refusal(finding: str) -> Error:
    return Error(
        "invalid_argument",
        f"{finding}, which exchanges gradients itself. Remove that wrapper: DistributedOptimizer "
        "takes its place. Under Accelerate or Trainer, call accelerator.prepare_model(model, "
        "evaluation_mode=True), which adds no wrapper.",
    )


class WrapperWatch:
    """Notices wrappers that are made after it, of which the model inside shows no trace."""

    def __init__(self) -> None:
        self._cleared = _wrappers().copy()

    def check(self, parameters: Iterable[Tensor]) -> None:
        for wrapper in _wrappers() - self._cleared:
            if not set(map(id, parameters)).isdisjoint(map(id, wrapper.parameters())):
                raise _wrapper_refusal(f"the model has been put in a {_wrapper_name(wrapper)}")
            self._cleared.add(wrapper)


@functools.cache
def _wrappers() -> weakref.WeakSet[nn.Module]:
    """One hook serves the process: a finalizer could remove it while PyTorch walks the hooks."""
    wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def notice(parent: nn.Module, *_: object) -> None:
        if _wrapper_name(parent):
            wrappers.add(parent)

    register_module_module_registration_hook(notice)
    return wrappers


def check_trainable(name: str, parameter: Tensor, in_store: bool) -> None:
    """The store can also sum float64, for a parameter that the wrapped optimizer updates."""
    if parameter.dtype not in _TRAINABLE_DTYPES and (in_store or parameter.dtype != torch.float64):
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
