"""A cheap checksum of tensors, from a few elements of each. It finds what changes most of one."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gradkv.torch import _gather

_COUNT = 16
_GOLDEN = 0.6180339887  # Even strides would fall on one column of a matrix.


def places_in(tensor: Tensor) -> Tensor:
    size = tensor.numel()
    places = [int(number * _GOLDEN % 1 * size) for number in range(_COUNT)]
    return torch.tensor(places if size > _COUNT else range(size), device=tensor.device).long()


def checksum(tensors: Sequence[Tensor], places: Sequence[Tensor]) -> int:
    """Fits a ballot. Strides, the sign of a zero and the bits of a NaN make no difference."""
    if not tensors:
        return 0
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        samples = list(map(torch.take, tensors, places))
        if len(set(map(attrgetter("device"), samples))) > 1:
            samples = list(map(Tensor.cpu, samples))
        values = torch.cat(samples).cpu().add(0.0).nan_to_num(1.0)
    return zlib.crc32(_gather.bytes_of(values)) >> 1
