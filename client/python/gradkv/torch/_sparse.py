"""Averages sparse gradients, at a cost that follows the rows in use."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradkv._store import Store
from gradkv.torch import _gather
from gradkv.torch._plan import Slot


def rows_of(slot: Slot) -> tuple[Tensor, Tensor] | None:
    """This rank's gradient as ids, which may repeat, and their rows."""
    if slot.table:
        return slot.table.gradient()
    if (gradient := slot.parameter.grad) is None:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return gradient._indices()[0], gradient._values()


def average(store: Store, slot: Slot, mine: tuple[Tensor, Tensor] | None, divisor: int) -> Tensor:
    """Collective. Every rank merges the same rows in the same order, and so gets the same bits."""
    dtype, row_shape = slot.parameter.dtype, slot.shape[1:]
    row_bytes = torch.int64.itemsize + math.prod(row_shape) * dtype.itemsize
    message = b"".join(map(_gather.bytes_of, mine or ()))
    ids, rows = [], []
    for theirs in _gather.gather(store, slot.key, message):
        data = memoryview(theirs)
        count = len(data) // row_bytes
        split = count * torch.int64.itemsize
        ids.append(_gather.tensor_of(data[:split], torch.int64))
        rows.append(_gather.tensor_of(data[split:], dtype).view(count, *row_shape))
    return torch.sparse_coo_tensor(
        torch.cat(ids)[None],
        torch.cat(rows).div_(divisor),
        slot.shape,
        device=slot.parameter.device,
        check_invariants=False,
    ).coalesce()
