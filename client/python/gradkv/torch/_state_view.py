"""`optimizer.state`, for state that lives in the store: it can be read, and refuses writes."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn, Protocol

from torch import Tensor

from gradkv._errors import Error
from gradkv.torch._read_only import ReadOnly
from gradkv.torch._wrapped import forwarder


def refuse_write(*_: object, **__: object) -> NoReturn:
    raise Error(
        "unimplemented",
        "the optimizer's state is in the store, and what `state` gives is a copy. To change or "
        "reset it, edit the result of state_dict() and pass that to load_state_dict().",
    )


def refuse_copy(*_: object) -> NoReturn:
    raise Error(
        "unimplemented",
        "an optimizer that belongs to a store cannot be pickled or copied. Save its state_dict().",
    )


class _StateTensor(ReadOnly):
    def _permit(self, call: str) -> None:
        refuse_write()


class _Copy(dict[str, Tensor]):
    """One parameter's state."""

    __setitem__ = __delitem__ = __ior__ = refuse_write
    clear = pop = popitem = setdefault = update = refuse_write

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def read_only(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for tensor in state.values():
        tensor.__class__ = _StateTensor
    return _Copy(state)


class Source(Protocol):
    def holders(self) -> list[Tensor]: ...
    def has_state(self, parameter: object) -> bool: ...
    def state_of(self, parameter: Tensor) -> Any: ...


class StateView(MutableMapping[Tensor, Any]):
    """Reads a parameter's state when it is asked for. Like torch's, it has {} for any other."""

    def __init__(self, source: Source) -> None:
        self._holders = forwarder(source.holders)
        self._has_state = forwarder(source.has_state)
        self._state_of = forwarder(source.state_of)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._state_of(parameter)

    def __contains__(self, parameter: object) -> bool:
        return bool(self._has_state(parameter))

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] or default

    def __iter__(self) -> Iterator[Tensor]:
        yield from self._holders()

    def __len__(self) -> int:
        return len(self._holders())

    __reduce_ex__ = refuse_copy
    __setitem__ = __delitem__ = clear = setdefault = refuse_write
