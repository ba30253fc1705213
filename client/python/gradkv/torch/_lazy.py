"""Tensors whose elements are with their owners, and are fetched when something uses them.

They have a shape, a dtype and a device but no memory, so every operator comes to
`__torch_dispatch__`. The few methods that go for the memory without an operator are listed here.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_map_only
from typing_extensions import Self

from gradkv._store import Store
from gradkv.torch._params import layout

_SAME_TYPE = torch.ops.aten._has_compatible_shallow_copy_type


class Lazy(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __dlpack_c_exchange_api__ = None  # It would export the null pointer.

    _dense: Tensor | None = None
    _aliases: tuple[weakref.ref[Tensor], ...] = ()

    def __init_subclass__(cls) -> None:
        # Or clip_grad_norm_ would take them one at a time.
        _foreach_utils._foreach_supported_types.append(cls)

    @classmethod
    def each_of(cls, forms: Iterable[tuple[object, ...]]) -> list[Self]:
        """One for each result of `layout.form_of`."""
        make: Any = Tensor._make_wrapper_subclass
        made = list(map(make, *zip(*map((cls,).__add__, forms), strict=True))) if forms else []
        any(map(torch._C._set_throw_on_mutable_data_ptr, made))  # An error in place of a crash.
        return made

    def _open(self) -> Tensor:
        """An ordinary tensor that from now on is this one's memory."""
        raise NotImplementedError

    def _settle_on(self, dense: Tensor) -> Tensor:
        self._dense, aliases, self._aliases = dense, self._aliases, ()
        for alias in aliases:  # Now, since `.data =` may soon give `dense` other memory.
            opened(alias())
        return dense

    def _value(self) -> Tensor:
        """For an operator that only reads, and keeps no view."""
        return self._open()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        reads = func.namespace == "aten" and not (func.is_view or func._schema.is_mutable)
        get = methodcaller("_value" if reads else "_open")
        dense_args, kwargs = tree_map_only(Lazy, get, (args, kwargs or {}))
        result = func(*dense_args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            _show_memory(args[0])  # Or it would keep its old shape.
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self._open().data = opened(value)
            self._open()  # After Module.to, only now does a gradient fit its parameter.

    def detach(self) -> Tensor:
        if self._dense is not None:
            return self._dense.detach()
        form = (self.shape, self.stride(), 0, None, self.dtype, torch.strided, self.device)
        (alias,) = _Alias.each_of([form])
        alias._origin = getattr(self, "_origin", self)
        alias._origin._aliases = (
            *(a for a in alias._origin._aliases if a() is not None),
            weakref.ref(alias),
        )
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._value(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value().cpu().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    @property
    def __cuda_array_interface__(self) -> Any:
        return (self._open() if self.is_cuda else torch.empty(0)).__cuda_array_interface__


class _Alias(Lazy):
    """Another tensor on the same elements, so that `.grad.data.norm()` fetches nothing either."""

    _origin: Lazy

    def _open(self) -> Tensor:
        if self._dense is None:
            self._dense = self._origin._open().detach()
        return self._dense

    def _value(self) -> Tensor:
        return self._origin._value() if self._dense is None else self._dense

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return super().__torch_dispatch__(func, types, args, kwargs)
        args, kwargs = tree_map_only(
            cls, lambda a: a._origin if a._dense is None else a._dense, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _show_memory(tensor: Tensor) -> None:
    if isinstance(tensor, Lazy):
        torch._C.TensorBase.data.__set__(tensor, tensor._open())  # type: ignore[attr-defined]


# `other.data = lazy` copies its storage with no operator but this question, and would then crash.
@torch.library.impl(f"aten::{_SAME_TYPE.__name__}", "PythonTLSSnapshot")
def _before_shallow_copy(target: Tensor, source: Tensor) -> Any:
    _show_memory(source)
    if isinstance(source, torch.nn.Parameter):
        source.data_ptr()  # One that is on its way then waits.
    return _SAME_TYPE.default.decompose(target, source)


def _forwarder(name: str, getter: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(getattr(self, getter)(), name)(*args, **kwargs)


for _name in ("__repr__", "__format__", "tolist"):
    setattr(Lazy, _name, _forwarder(_name, "_value"))
for _name in (
    *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "_typed_storage"),
    *("share_memory_", "is_shared", "apply_", "map_", "as_subclass"),
):
    setattr(Lazy, _name, _forwarder(_name, "_open"))


def opened(tensor: Any) -> Any:
    return tensor._open() if isinstance(tensor, Lazy) else tensor


def blank(like: Lazy, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or like.dtype
    with torch.inference_mode(False):  # It may be written to after that block.
        return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device=like.device)


def read(store: Store, key: str, array: str, order: layout.Order, out: Tensor) -> Tensor:
    """One of a key's float32 arrays. Not collective."""
    arranged = layout.arrange(out, order)
    direct = arranged.is_contiguous() and out.dtype == torch.float32
    staged = arranged if direct else arranged.new_empty(arranged.shape, dtype=torch.float32)
    store._read(key, array, staged)
    if not direct:
        arranged.copy_(staged)
    return out
