"""The part of the rank status that is made on GPUs: the averages' norms, and rank 0's buffers.

Bringing it to the host would wait for the GPU. So each rank writes its own part of one flat tensor
of zeros, and a sum of those as integers gives all of them every part, bit for bit.
"""

from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from gradkv._optimizers import Sum
from gradkv._store import Store
from gradkv.torch._params import layout
from gradkv.torch._params.masks import by_kind, get_each


class GpuStatus:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = namespace
        self._keys: set[str] = set()

    def exchange(self, gpu: torch.device, keys: list[str], buffers: list[Tensor]) -> Tensor:
        """Collective, and only queued. Returns each rank's share of those keys' norms."""
        store, kinds = self._store, by_kind(buffers)
        sizes = [store.num_workers * len(keys) * 24]
        sizes += [sum(get_each(alike, "nbytes")) for alike in kinds]
        words = [2 * -(-size // 16) for size in sizes]  # So that any dtype is aligned.
        flat = torch.zeros(_rounded(sum(words)), dtype=torch.int64, device=gpu)
        cut = flat[: sum(words)].split(words)  # type: ignore[no-untyped-call]
        norms, *parts = (p.view(torch.uint8)[:size] for p, size in zip(cut, sizes, strict=True))

        shares: Tensor = norms.view(torch.float64).view(store.num_workers, len(keys), 3)
        store._native.queue_average_norms(keys, shares[store.rank])
        for part, alike in zip(parts, kinds, strict=True) if store.rank == 0 else ():
            part.view(alike[0].dtype).copy_(_flatten_dense_tensors(alike))  # type: ignore[no-untyped-call]
        if store.num_workers > 1 and len(flat):
            self._sum(flat)
        for part, alike in zip(parts, kinds, strict=True) if store.rank != 0 else ():
            theirs = _unflatten_dense_tensors(part.view(alike[0].dtype), alike)  # type: ignore[no-untyped-call]
            layout.copy_all(alike, list(theirs))
        return shares.clone() if buffers else shares  # It is kept, and `flat` may be large.

    def _sum(self, flat: Tensor) -> None:
        if (key := f"{self._namespace}/status/{len(flat)}") not in self._keys:
            self._store._native.init(key, flat, keeps_value=False)
            self._store.set_optimizer(Sum(), keys=[key])
            self._keys.add(key)
        handle: Any = self._store._training_step(
            [key], [flat], [flat], wait=False, stream_ordered=True
        )
        handle._order(flat)


def _rounded(size: int) -> int:
    """Up by at most an eighth. A key has one size, and buffers that grow should need few keys."""
    unit = 1 << max(size.bit_length() - 4, 0)
    return -(-size // unit) * unit
