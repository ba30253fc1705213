"""The empty tensors that stand for a table and for its gradient.

PyTorch finds a model's weights as Parameters, so a table needs one to be grouped, moved, frozen
and zeroed. Whatever reads or writes its elements would miss the table with no sign of it, so these
subclasses see every call, and refuse those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradkv._errors import Error

_ZEROING = {"zero_", "_foreach_zero_"}
_METADATA = {"requires_grad_", "detach_", "share_memory_"}
_COPYING = {"__deepcopy__", "__reduce_ex__"}
_NEW_DATA = "assigning .data"
_REFUSED = {
    *("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "sum", "mean", "std", "var"),
    *("linear", "matmul", "mm", "embedding", "embedding_bag", "cat", "index_select"),
    *("__getitem__", "__setitem__", "__array__", "numpy", "tolist", "grad", "register_hook"),
    _NEW_DATA,
}


class _Hollow(Tensor):
    """A stand-in, or an empty tensor that was computed from one."""

    advice = ""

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
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            name = _NEW_DATA
        first = args[0] if args else next(iter(kwargs.values()), None)
        subjects = [t for t in _listed(first) if isinstance(t, _Hollow)]
        if name in _ZEROING and all(isinstance(t, Gradient) for t in subjects):
            for gradient in subjects:
                vars(gradient)["pieces"].clear()
        elif name in _REFUSED or (subjects and _writes(name)):
            advice = (subjects[0] if subjects else cls).advice
            raise Error("failed_precondition", f"{name} would miss the table: {advice}")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _COPYING:
                args = (args[0].as_subclass(Tensor), *args[1:])
            result = func(*args, **kwargs)
            if subjects and _is_derived(name, func, result):
                of_gradient = isinstance(subjects[0], _FromGradient)
                result.__class__ = _FromGradient if of_gradient else _FromWeight
        return result


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _writes(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _METADATA


def _is_derived(name: str, func: Callable[..., Any], result: Any) -> bool:
    """`.data` and `detach()` are, but not `zeros_like`, nor a `.grad` that the user assigned."""
    if name == "__get__" and func != Tensor.data.__get__:  # type: ignore[attr-defined]
        return False
    fresh = name.startswith("new") or name.endswith("_like") or name in _COPYING
    return type(result) is Tensor and result.numel() == 0 and not fresh


class _FromWeight(_Hollow):
    advice = (
        "a gradkv.torch.Embedding's weight is an empty stand-in. Read rows by calling the module "
        "or with state_dict(), set them with initializer= or load_state_dict(), and train them "
        "with gradkv.torch.DistributedOptimizer, with no DistributedDataParallel wrapper."
    )


class _FromGradient(_Hollow):
    advice = (
        "a gradkv.torch.Embedding's .grad is an empty stand-in. To clip, or to get the norm, give "
        "DistributedOptimizer max_grad_norm=. In place of GradScaler, use bfloat16 autocast."
    )


class Weight(_FromWeight, nn.Parameter):
    """Stands for a table among its model's parameters."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return nn.Parameter.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return Weight, (self.data, self.requires_grad)


class Gradient(_FromGradient):
    """A `Weight`'s `.grad`. It carries the real gradient, so dropping or zeroing it drops that."""

    pieces: list[tuple[Tensor, Tensor]]  # Ids, and their rows.

    @classmethod
    def of(cls, weight: Tensor) -> Gradient:
        """The weight's own, which is made if it has none."""
        gradient = weight.grad
        if gradient is None:
            gradient = torch.empty_like(weight).as_subclass(cls)
            gradient.pieces = []
            weight.grad = gradient
        if not isinstance(gradient, cls):
            raise Error("failed_precondition", f".grad was replaced, but {cls.advice}")
        return gradient
