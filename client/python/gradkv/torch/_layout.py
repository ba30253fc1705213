"""Presents tensors of any strides to the store, which takes contiguous ones only."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeAlias

import numpy as np
from torch import Tensor

from gradkv._store import Store

Order: TypeAlias = tuple[int, ...] | None
"""A key's dimensions, outermost first. None is the tensor's own order."""


def agree_on_orders(store: Store, label: str, tensors: Sequence[Tensor]) -> list[Order]:
    """Collective. The order in which rank 0 has each tensor in memory.

    A key in that order takes a channels_last weight with no copy. Whoever has other strides, now
    or later, pays for a copy and still gets the right elements.
    """
    mine = [dim for tensor in tensors for dim in _memory_order(tensor)]
    dims = iter(store.broadcast(label, np.array(mine, np.int64)).tolist())
    orders = [tuple(islice(dims, tensor.dim())) for tensor in tensors]
    return [None if list(order) == sorted(order) else order for order in orders]


def _memory_order(tensor: Tensor) -> Sequence[int]:
    dims = range(tensor.dim())
    return dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True)


def arrange(tensor: Tensor, order: Order) -> Tensor:
    """A view of the tensor with its dimensions in the key's order."""
    return tensor if order is None else tensor.detach().permute(order)


@contextmanager
def writable(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields the tensors made contiguous, and afterwards writes back those that took a copy."""
    staged = [t if t.is_contiguous() else t.detach().contiguous() for t in tensors]
    yield staged
    for tensor, copy in zip(tensors, staged, strict=True):
        if copy is not tensor:
            tensor.data.copy_(copy)


def broadcast(store: Store, tensors: Mapping[str, Tensor]) -> None:
    """Collective. Overwrites the tensors with rank 0's."""
    if tensors and store.num_workers > 1:
        with writable(list(tensors.values())) as staged:
            store.broadcast(list(tensors), staged, out=staged)
