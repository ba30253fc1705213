"""Turns edits of `.grad` into errors.

Under DistributedDataParallel `.grad` holds the average once `backward` returns. Here it stays one
worker's own, so clipping it would give other weights and no sign of it. Version counters miss too
much (`.data`, NumPy, GradScaler), so each gradient becomes a tensor subclass that sees every call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradkv._errors import Error

_ZEROING = {"zero_", "_foreach_zero_"}
_METADATA = {"requires_grad_", "detach_", "share_memory_"}
_COPYING = {"__deepcopy__", "__reduce_ex__"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNING = {"__setitem__", "__set__", *(f"__i{operator}__" for operator in _OPERATORS)}

_WHY = "with several workers .grad is this rank's own gradient, not the average"
_FIX = (
    "To scale gradients, scale the loss. To change each rank's own gradient, use "
    "Tensor.register_hook. To clip or edit the average, train with DistributedDataParallel."
)


class GradientView(Tensor):
    """Memory of a gradient. It can be read, and its views are guarded in turn."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]  # torch.ops has "mul_.Tensor".
        with torch._C.DisableTorchFunctionSubclass():
            for target in _guarded(_written(name, args, kwargs)):
                # Zero is its own average, but which part gets zeroed may depend on the values.
                if name not in _ZEROING or not isinstance(target, Gradient):
                    raise _refusal(name)
                target.zeroed = True
            if name in _COPYING:
                args = (args[0].as_subclass(Tensor), *args[1:])
            result = func(*args, **kwargs)
            _guard_aliases(result, list(_guarded((args, tuple(kwargs.values())))))
        return result


class Gradient(GradientView):
    """The whole of a gradient, which can also be zeroed."""

    zeroed = False  # Since the last backward pass.


def _guarded(value: Any) -> Iterator[GradientView]:
    if isinstance(value, GradientView):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _guarded(item)


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that a call may write to, going by PyTorch's naming conventions."""
    if name in _METADATA or (name == "__set__" and _keeps_values(*args)):
        return None
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or name in _ASSIGNING or name == "__dlpack__" or kwargs.get("inplace"):
        return args[0] if args else tuple(kwargs.values())
    return kwargs.get("out")


def _keeps_values(gradient: Tensor, value: object) -> bool:
    """Module.to assigns the gradient's `.data` its own values, in another dtype or layout."""
    if not isinstance(value, Tensor) or value is gradient:
        return True
    return value.shape == gradient.shape and value.allclose(gradient.to(value), 0, 0, True)


def _guard_aliases(result: Any, sources: list[GradientView]) -> None:
    if isinstance(result, list | tuple):
        for item in result:
            _guard_aliases(item, sources)
    elif isinstance(result, np.ndarray):
        if isinstance(result.base, Tensor) and _source_of(result.base, sources) is not None:
            result.flags.writeable = False
    elif type(result) is Tensor and (source := _source_of(result, sources)) is not None:
        result.__class__ = type(source) if result.numel() == source.numel() else GradientView


def _source_of(tensor: Tensor, sources: list[GradientView]) -> GradientView | None:
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return None
    memory = tensor.untyped_storage().data_ptr()
    return next((s for s in sources if s.untyped_storage().data_ptr() == memory), None)


def _refusal(name: str) -> Error:
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return Error(
            "unimplemented",
            f"GradScaler is not supported: {_WHY}, so ranks would disagree on which steps to "
            "skip. Use bfloat16 autocast, which needs no scaler.",
        )
    if name == "__dlpack__":
        return Error("unimplemented", f"DLPack would let .grad be edited: {_WHY}. Export a clone.")
    call = "an assignment" if name in _ASSIGNING else name
    return Error(
        "unimplemented",
        f"{call} would edit .grad, as clip_grad_norm_ and clip_grad_value_ do, but {_WHY}. {_FIX}",
    )


def check_gradient(name: str, gradient: Tensor | None) -> None:
    """Refuses a gradient that `backward` did not make, unless it is all zeros."""
    if gradient is None or isinstance(gradient, GradientView) or gradient.layout != torch.strided:
        return
    if gradient.any():
        raise Error(
            "unimplemented",
            f'.grad of "{name}" was replaced, but {_WHY}. If a wrapper such as '
            f"DistributedDataParallel was put around the model since, remove it. {_FIX}",
        )


class Guard:
    """Guards one parameter's gradients while it lives. The parameter's optimizers share it."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self._name = name
        self._parameter = parameter
        self.fresh_starts = 0
        """How often `backward` began the gradient anew. Twice in a step, one was thrown away."""

        # A frozen parameter refuses new hooks but keeps old ones, and may be unfrozen at any time.
        requires_grad = parameter.requires_grad
        parameter.requires_grad_(True)
        before, after = _weak_hook(self._before_accumulating), _weak_hook(self._after_accumulating)
        handles = [
            parameter.register_hook(before),  # type: ignore[no-untyped-call]
            parameter.register_post_accumulate_grad_hook(after),  # type: ignore[no-untyped-call]
        ]
        parameter.requires_grad_(requires_grad)
        weakref.finalize(self, _release, parameter, handles)
        self._after_accumulating()
        self.fresh_starts = 0

    @classmethod
    def of(cls, name: str, parameter: Tensor) -> Guard:
        guard = _guards.get(id(parameter))
        if guard is None:
            guard = _guards[id(parameter)] = cls(name, parameter)
        return guard

    def _before_accumulating(self) -> None:
        # Otherwise a second backward would pass a replaced gradient off as its own.
        check_gradient(self._name, self._parameter.grad)

    def _after_accumulating(self) -> None:
        gradient = self._parameter.grad
        if type(gradient) is Tensor and gradient.layout == torch.strided:
            gradient.__class__ = Gradient
            self.fresh_starts += 1
        elif type(gradient) is Gradient and vars(gradient).pop("zeroed", False):
            self.fresh_starts += 1


_guards: weakref.WeakValueDictionary[int, Guard] = weakref.WeakValueDictionary()  # By id.


def _weak_hook(method: Callable[[], None]) -> Any:
    reference = weakref.WeakMethod(method)

    def hook(_: Tensor) -> None:
        if alive := reference():
            alive()

    return unserializable_hook(hook)  # type: ignore[no-untyped-call]


def _release(parameter: Tensor, handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
    if isinstance(parameter.grad, GradientView):
        parameter.grad.__class__ = Tensor  # type: ignore[assignment]
