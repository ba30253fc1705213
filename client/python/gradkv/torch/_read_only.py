"""Tensors that can be read, and that raise on a write.

Version counters miss too much (`.data`, NumPy, GradScaler), so this is a subclass that sees every
call. A tensor joins it by assignment to `__class__`, which copies nothing.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkv.torch import _calls

_METADATA = {"requires_grad_", "detach_", "share_memory_"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNING = {"__setitem__", "__set__", *(f"__i{operator}__" for operator in _OPERATORS)}


class ReadOnly(Tensor):
    """Its views are protected in turn. Its copies are plain tensors."""

    def _permit(self, call: str) -> None:
        """Raises, unless `call` may write to this tensor all the same."""
        raise NotImplementedError

    def _protect(self, alias: Tensor) -> None:
        alias.__class__ = type(self)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = _calls.name_of(func)
        with torch._C.DisableTorchFunctionSubclass():
            for target in _calls.instances(ReadOnly, _written(name, args, kwargs)):
                target._permit("an assignment" if name in _ASSIGNING else name)
            if name == "__deepcopy__":  # Through copy, whose memo keeps the plain tensor alive.
                return copy.deepcopy(args[0].detach(), *args[1:])
            if name == "__reduce_ex__":
                args = (args[0].detach(), *args[1:])
            result = func(*args, **kwargs)
            _protect_aliases(
                result, list(_calls.instances(ReadOnly, (args, tuple(kwargs.values()))))
            )
        return result


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that a call may write to, going by PyTorch's naming conventions."""
    if name in _METADATA or (name == "__set__" and _keeps_values(*args)):
        return None
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or name in _ASSIGNING or name == "__dlpack__" or kwargs.get("inplace"):
        return args[0] if args else tuple(kwargs.values())
    return kwargs.get("out")


def _keeps_values(tensor: Tensor, value: object) -> bool:
    """Module.to assigns a gradient's `.data` its own values, in another dtype or layout."""
    if not isinstance(value, Tensor) or value is tensor:
        return True
    if value.is_sparse and tensor.is_sparse:
        tensor, value = tensor._values(), value._values()
    return value.shape == tensor.shape and value.allclose(tensor.to(value), 0, 0, True)


def _protect_aliases(result: Any, sources: list[ReadOnly]) -> None:
    if isinstance(result, list | tuple):
        for item in result:
            _protect_aliases(item, sources)
    elif isinstance(result, np.ndarray):
        if isinstance(result.base, Tensor) and _source_of(result.base, sources) is not None:
            result.flags.writeable = False
    elif type(result) is Tensor and (source := _source_of(result, sources)) is not None:
        source._protect(result)


def _source_of(tensor: Tensor, sources: list[ReadOnly]) -> ReadOnly | None:
    memory = _memory(tensor)
    return next((source for source in sources if memory and _memory(source) == memory), None)


def _memory(tensor: Tensor) -> int:
    if tensor.is_sparse:
        tensor = tensor._values()
    has_memory = tensor.layout == torch.strided and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if has_memory else 0
