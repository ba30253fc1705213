"""Collectives of any size and from any rank, over the store's bounded all-gather."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradkv._store import Store

_WINDOW_BYTES = 32 << 20  # For all ranks together.
_HEADER_BYTES = 8


def gather(store: Store, label: str, data: bytes) -> list[bytearray]:
    """Collective. Every rank's data."""
    if store.num_workers == 1:
        return [bytearray(data)]
    window = _WINDOW_BYTES // store.num_workers
    firsts = store._all_gather(label, len(data).to_bytes(_HEADER_BYTES, "little") + data[:window])
    longest = max(int.from_bytes(first[:_HEADER_BYTES], "little") for first in firsts)
    gathered = [bytearray(memoryview(first)[_HEADER_BYTES:]) for first in firsts]
    for start in range(window, longest, window):
        pieces = store._all_gather(label, data[start : start + window])
        for whole, piece in zip(gathered, pieces, strict=True):
            whole += piece
    return gathered


def bytes_of(tensor: Tensor) -> memoryview:
    """Its elements in logical order, on the host."""
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def tensor_of(data: bytearray | memoryview, dtype: torch.dtype) -> Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.from_numpy(np.array(data, np.uint8)).view(dtype)  # The copy aligns it.


def broadcast_from(store: Store, source: int, label: str, tensors: Sequence[Tensor]) -> None:
    """Collective. Overwrites the tensors with those of rank `source`."""
    mine = b"".join(map(bytes_of, tensors)) if store.rank == source else b""
    data = memoryview(gather(store, label, mine)[source])
    if store.rank != source:
        for tensor in tensors:
            tensor.data.copy_(tensor_of(data[: tensor.nbytes], tensor.dtype).view(tensor.shape))
            data = data[tensor.nbytes :]
