"""Clipping by the global norm, as torch.nn.utils.clip_grad_norm_ does it."""

from __future__ import annotations

import math
from operator import attrgetter

import torch
from torch import Tensor

from gradkv._errors import Error


def squares(dense: list[Tensor], sparse: list[Tensor]) -> float:
    """The sum of the squares of all their elements."""
    tensors = dense + [gradient.coalesce().values() for gradient in sparse]
    if not tensors:
        return 0.0
    wide = torch.float64 in set(map(attrgetter("dtype"), tensors))
    with torch.no_grad():
        norms = torch._foreach_norm(tensors, 2, torch.float64 if wide else torch.float32)
    if len(set(map(attrgetter("device"), norms))) > 1:
        return math.hypot(*map(float, norms)) ** 2
    return float(torch.stack(norms).cpu().double().square().sum())  # One wait for the GPU.


def clip_factor(norm: float, limit: float) -> float:
    if math.isnan(norm):
        raise Error(
            "failed_precondition",
            "the gradient's norm is NaN, so max_grad_norm cannot clip it, and no weight has "
            "changed. Every rank gets this error: to skip such a batch, catch it and call "
            "zero_grad().",
        )
    return 1.0 if limit == math.inf else min(1.0, limit / (norm + 1e-6))
