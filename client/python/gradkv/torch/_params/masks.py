"""Sets of parameters, as one boolean for each slot. Nothing here loops in Python."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask: TypeAlias = NDArray[np.bool_]
_T = TypeVar("_T")


def mask(values: Iterable[object]) -> Mask:
    return np.fromiter(values, np.bool_)


def exist(values: Iterable[object]) -> Mask:
    return mask(map(is_not, values, repeat(None)))


def where(chosen: Mask) -> list[int]:
    indices: list[int] = chosen.nonzero()[0].tolist()
    return indices


def take(items: Sequence[_T] | Mapping[int, _T], indices: Iterable[int]) -> list[_T]:
    return list(map(items.__getitem__, indices))


def pick(items: Sequence[_T], chosen: Mask) -> list[_T]:
    return take(items, where(chosen))


def by_kind(tensors: Sequence[_T]) -> list[list[_T]]:
    """Those of each dtype and device, which one launch or copy can serve."""
    kinds = list(map(attrgetter("dtype", "device"), tensors))
    return [pick(tensors, mask(map(kind.__eq__, kinds))) for kind in dict.fromkeys(kinds)]


def put(items: list[Any], indices: Iterable[int], values: Iterable[object]) -> None:
    deque(map(items.__setitem__, indices, values), 0)


def get_each(items: Iterable[object], name: str) -> list[Any]:
    return list(map(attrgetter(name), items))


def set_each(items: Iterable[object], name: str, values: Iterable[object]) -> None:
    deque(map(setattr, items, repeat(name), values), 0)
