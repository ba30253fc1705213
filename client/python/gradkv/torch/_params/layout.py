"""Presents tensors of any strides to the store, which takes contiguous ones only."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradkv._store import Store
from gradkv.torch._params.masks import get_each, put, take, where

Order: TypeAlias = tuple[int, ...] | None
"""A key's dimensions, outermost first. None is the tensor's own order."""

_SUMMABLE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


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
    return tensor if order is None else tensor.data.permute(order)


def form_of(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> tuple[object, ...]:
    """`Tensor._make_wrapper_subclass`'s arguments for what `empty_like` would give."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.shape, strides, 0, None, dtype, torch.strided, device


def raw(tensors: list[Tensor]) -> list[Tensor]:
    """The same memory under versions of their own. Older PyTorch exports float8 only as bytes."""
    data = get_each(tensors, "data")
    small = where(np.equal(get_each(data, "itemsize"), 1))
    put(data, small, map(Tensor.view, take(data, small), repeat(torch.uint8)))
    return data


def summable(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor. What a key cannot hold, such as bool, goes as its bytes."""
    return tensor if tensor.dtype in _SUMMABLE else tensor.view(-1).view(torch.uint8)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Unlike `copy_`, it takes an expanded tensor."""
    tensor.data[distinct(tensor)] = value[distinct(tensor)]


def distinct(tensor: Tensor) -> tuple[slice, ...]:
    """An index that has each element once, since `copy_` refuses a tensor that `expand` made."""
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


def align(model: nn.Module) -> None:
    """Weights that are mapped from a safetensors file may start at any byte."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.layout == torch.strided and not _is_aligned(tensor):
            tensor.data = tensor.data.clone()


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % tensor.element_size() == 0


def other_users(tensors: Iterable[Tensor]) -> NDArray[np.int64]:
    """How many other tensors, such as views, share the memory of each."""
    storages = list(map(Tensor.untyped_storage, kept := [torch.empty(1, device="cpu"), *tensors]))
    counts = map(torch._C._storage_Use_Count, get_each(storages, "_cdata"))
    users = np.fromiter(counts, np.int64, len(kept))
    others: NDArray[np.int64] = users[1:] - users[0]
    return others


def overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of those that share memory, which two owners would race to write."""
    solid = (tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel())
    spans = {(str(each.device), each.data_ptr(), _end(each), id(each)) for each in solid}
    found, reach = set(), ("", 0, 0)
    for device, start, end, identity in sorted(spans):
        if device == reach[0] and start < reach[1]:
            found |= {identity, reach[2]}
        reach = max(reach, (device, end, identity))
    return found


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


class Staged:
    """Tensors for the store to overwrite. Those that it cannot take go through a copy."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        aliased: Container[int] = (),
        device: torch.device | None = None,
    ) -> None:
        self.copied = np.zeros(len(tensors), np.bool_)
        self._tensors = list(tensors)
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._targets: list[Tensor] = []  # The same two, for the way back.
        self._sources: list[Tensor] = []
        for number, tensor in enumerate(tensors):
            is_plain = tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
            is_there = device in (None, tensor.device)
            if id(tensor) in aliased or not (is_plain and is_there and _is_aligned(tensor)):
                self.copied[number] = True
                self._tensors[number] = tensor.new_empty(tensor.shape, device=device)
                self._originals.append(tensor.data)
                self._copies.append(self._tensors[number])
                self._targets.append(tensor.data[distinct(tensor)])
                self._sources.append(self._tensors[number][distinct(tensor)])

    @contextmanager
    def writable(self) -> Iterator[list[Tensor]]:
        copy_all(self._copies, self._originals)
        yield self._tensors
        copy_all(self._targets, self._sources)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
