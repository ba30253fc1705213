"""Sets of parameters, as one boolean for each slot. Nothing here loops in Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask: TypeAlias = NDArray[np.bool_]
_T = TypeVar("_T")


def where(mask: Mask) -> list[int]:
    indices: list[int] = np.flatnonzero(mask).tolist()
    return indices


def take(items: Sequence[_T], indices: list[int]) -> list[_T]:
    return list(map(items.__getitem__, indices))


def pick(items: Sequence[_T], mask: Mask) -> list[_T]:
    return take(items, where(mask))
