"""Cheap digests of tensors, from a few elements of each. They find what changes most of one."""

from __future__ import annotations

import math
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
    """Strides, the sign of a zero and the bits of a NaN make no difference."""
    return zlib.crc32(_gather.bytes_of(_take(tensors, places).add(0.0)))


def level(tensors: Sequence[Tensor], places: Sequence[Tensor]) -> int:
    """The logarithm of their size, in millionths. It fits a ballot, and hides rounding."""
    size = float(_take(tensors, places).double().abs().sum())
    return round(1e6 * math.log(min(max(size, 1e-300), 1e300)))


def _take(tensors: Sequence[Tensor], places: Sequence[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(1)
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        samples = list(map(torch.take, tensors, places))
        if len(set(map(attrgetter("device"), samples))) > 1:
            samples = list(map(Tensor.cpu, samples))
        return torch.cat(samples).cpu().nan_to_num(1.0)
