"""Refuses jobs, models and parameters that would not train as under DistributedDataParallel."""

import functools
import gc
import numbers
import weakref
from collections.abc import Collection, Container
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

import gradkv
from gradkv import _process_group
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._params import placement
from gradkv.torch._params.masks import get_each, mask, pick
from gradkv.torch._params.plan import Plan, Slot
from gradkv.torch._wrapped import Wrapped

# By name, because importing FSDP is slow and not every build of PyTorch has it.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def check_arguments(optimizer: object, model: object, store: object) -> None:
    for name, value, kind, wanted in [
        ("optimizer", optimizer, torch.optim.Optimizer, "a torch.optim.Optimizer, such as AdamW"),
        ("model", model, nn.Module, "a torch.nn.Module that holds the optimizer's parameters"),
        ("store", store, str | Store, 'a name such as "auto", or what gradkv.create returns'),
    ]:
        if not isinstance(value, kind):
            raise Error("invalid_argument", f"{name} must be {wanted}, not {type(value).__name__}.")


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


def ignored_names(model: nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def is_ignored(name: str, tensor: Tensor, names: Container[str]) -> bool:
    """Whether DistributedDataParallel has been told that each rank has its own."""
    return name in names or getattr(tensor, "_ddp_ignored", False)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def check_parameter(name: str, parameter: Tensor) -> None:
    if not is_dense(parameter):
        raise Error(
            "unimplemented",
            f'"{name}" is sparse, and the store takes dense tensors only. Make it dense, or keep '
            "it as a buffer.",
        )


def check_layouts(plan: Plan, gradients: list[Tensor], indices: list[int]) -> None:
    """Each gradient must be sparse exactly if its module says so."""
    for index in pick(indices, mask(get_each(gradients, "is_sparse")) != plan.sparse[indices]):
        problem = (
            "has a dense gradient, but its embedding has sparse=True. Make it sparse=False"
            if plan.sparse[index]
            else "has a sparse gradient. Compute it with sparse=False, or with an nn.Embedding or "
            "nn.EmbeddingBag that has sparse=True"
        )
        raise Error("unimplemented", f'"{plan.slots[index].name}" {problem}.')


def check_unconverted(slot: Slot, device: torch.device | None) -> None:
    if slot.admitted_as not in (None, (slot.parameter.dtype, slot.parameter.shape)):
        raise Error(
            "failed_precondition",
            f'"{slot.name}" has changed its dtype or shape. Convert the model before wrapping the '
            "optimizer, or after its close().",
        )
    if slot.admitted_as and not (slot.sparse or slot.table):
        placement.check_device(slot.name, slot.parameter, device)


def check_options(wrapped: Wrapped, no_rule: str) -> None:
    gradkv.SGD(state_dtype=wrapped.state_dtype)  # It checks the name.
    if wrapped.master_weights and not wrapped.has_rule:
        raise Error(
            "unimplemented",
            f"master_weights=True keeps them in the store, and {no_rule}. Keep the parameters in "
            "float32, and use autocast.",
        )
    if (wrapped.is_for_tables or not wrapped.has_rule) and not str(wrapped.state_dtype).endswith(
        "32"
    ):
        reason = f"{wrapped.name} keeps float32" if wrapped.is_for_tables else no_rule
        raise Error(
            "unimplemented",
            f"state_dtype= is for the store's own update, and {reason}. Leave it out, or use "
            "torch.optim's SGD, RMSprop, Adagrad, Adam or AdamW.",
        )


def obstacle_to_assigning(store: Store, wrapped: Wrapped) -> str | None:
    if store._elastic:
        return "min_workers="  # A lost rank would take half of a step with it.
    if store._compression:
        return "compression"  # The new weights travel as gradients do.
    return None if wrapped.has_own_step else "a patched step()"


def check_route(slot: Slot, wrapped: Wrapped, store: Store, fits_store: bool) -> None:
    """Raises if neither the store nor the wrapped optimizer can update a parameter in a group."""
    name, kind = f'"{slot.name}"', wrapped.name
    if not (slot.parameter.requires_grad or slot.admitted_as) or (fits_store and wrapped.has_rule):
        return
    if slot.table:
        problem = (
            f"{name} is a gradkv.torch.Embedding, which only the store can update. List it once, "
            "and use torch.optim's SGD, RMSprop, Adagrad, AdamW, Adam or SparseAdam, or "
            f"RowWiseAdagrad, which all update only the rows in use. This is {kind}."
        )
    elif slot.rule:
        problem = (
            f"{name} is now listed twice or shares its memory, and the store has its state. Tie "
            "weights before wrapping the optimizer."
        )
    elif slot.sparse and not wrapped.takes_sparse:
        problem = (
            f"{name} has sparse gradients, which {kind} does not take. Make its embedding with "
            "sparse=False, or use gradkv.torch.Embedding, which updates only the rows in use."
        )
    elif wrapped.master_weights and slot.parameter.element_size() == 2:
        problem = (
            f"{name} has sparse gradients or shares its memory, so it is updated outside the "
            "store, which has the master weights. Keep it in float32."
        )
    else:
        require_sync(store, f"{name}, which {kind} updates outside the store,")
        return
    raise Error("unimplemented", problem)


def _check_module(label: str, module: nn.Module, num_workers: int) -> None:
    if wrapper := _wrapper_name(module):
        raise _wrapper_refusal(f"{label} is a {wrapper}")
    if num_workers == 1:
        return
    if isinstance(module, nn.SyncBatchNorm) and not _process_group.membership():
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
    return next(filter(_WRAPPERS.__contains__, get_each(type(module).__mro__, "__name__")), None)


def _wrapper_refusal(finding: str) -> Error:
    return Error(
        "invalid_argument",
        f"{finding}, which exchanges gradients itself. Remove that wrapper: DistributedOptimizer "
        "takes its place. A framework adds none with gradkv.lightning.GradKVStrategy, "
        "gradkv.transformers.Trainer or gradkv.accelerate.Accelerator.",
    )


class WrapperWatch:
    """Notices wrappers around the model, of which that shows no trace."""

    def __init__(self) -> None:
        self._cleared: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def check(self, parameters: Collection[Tensor]) -> None:
        if parameters and self._find(parameters):
            gc.collect()  # The script may have dropped it.
            if name := self._find(parameters):
                raise _wrapper_refusal(f"the model has been put in a {name}")

    def _find(self, parameters: Collection[Tensor]) -> str | None:
        for wrapper in _wrappers() - self._cleared:
            if not set(map(id, parameters)).isdisjoint(map(id, wrapper.parameters())):
                return _wrapper_name(wrapper)
            self._cleared.add(wrapper)
        return None


@functools.cache
def _wrappers() -> weakref.WeakSet[nn.Module]:
    """One hook serves the process: a finalizer could remove it while PyTorch walks the hooks."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    wrappers = weakref.WeakSet(filter(_wrapper_name, modules))

    def notice(parent: nn.Module, *_: object) -> None:
        if _wrapper_name(parent):
            wrappers.add(parent)

    register_module_module_registration_hook(notice)
    return wrappers
