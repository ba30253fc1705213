"""`optimizer.state`, for state that lives in the store: it can be read, and refuses writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

from torch import Tensor

from gradkv._errors import Error
from gradkv.torch._read_only import ReadOnly


def refuse_write(*_: object) -> NoReturn:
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
    clear = pop = popitem = setdefault = update = refuse_write  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def read_only(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for tensor in state.values():
        tensor.__class__ = _StateTensor
    return _Copy(state)


class StateView(MutableMapping[Tensor, Any]):
    """Reads a parameter's state when it is asked for. Like torch's, it has {} for any other."""

    def __init__(self, holders: Callable[[], list[Tensor]], read: Callable[[Tensor], Any]) -> None:
        self._holders = holders
        self._read = read

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._read(parameter)

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in map(id, self._holders())

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] or default

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._holders())

    def __len__(self) -> int:
        return len(self._holders())

    __reduce_ex__ = refuse_copy
    __setitem__ = __delitem__ = clear = setdefault = refuse_write
