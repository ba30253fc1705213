"""Averages the gradients that no bucket takes: sparse ones, and those in float64 or complex.

In an elastic store all of a pass must have the same contributors. So there each rank first gives
the others whatever its buckets have missed, and those of the contributors are added up afterwards.
"""

from typing import Any

import torch
from torch import Tensor

from gradkv._store import Store
from gradkv.torch._params.masks import Mask, get_each, pick
from gradkv.torch._params.placement import as_real
from gradkv.torch._params.plan import Plan, Slot
from gradkv.torch._sync import collectives
from gradkv.torch._sync.gradient import Gradient

_Rows = tuple[Tensor, Tensor]  # Ids, and their rows.


def average_wide(store: Store, plan: Plan, slots: Mask) -> None:
    """Collective. Leaves the averages in `.grad`."""
    if wide := pick(plan.parameters, slots & plan.wide):
        for parameter in wide:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = get_each(wide, "grad")
        sums = [(as_real(each) / store.num_workers).contiguous() for each in gradients]
        store.pushpull(pick(plan.keys, slots & plan.wide), sums)
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.data.copy_(torch.view_as_complex(total) if gradient.is_complex() else total)


def gather(store: Store, plan: Plan, slots: Mask) -> list[list[Any]]:
    """Collective. By rank, its own part of each of those gradients."""
    if not slots.any():
        return [[]] * store.num_workers
    return collectives.gather_tensors(store, list(map(_own_part, pick(plan.gradients(), slots))))


def _own_part(gradient: Tensor | None) -> list[Tensor]:
    own = gradient._own if isinstance(gradient, Gradient) else gradient
    if own is None:
        return []
    return collectives.on_host([own._indices()[0], own._values()] if own.is_sparse else [own])


def merge(plan: Plan, slots: Mask, heard: list[list[Any]]) -> None:
    """Leaves the averages in `.grad`. Every rank adds in the same order, and gets the same bits."""
    for slot, *parts in zip(pick(plan.slots, slots), *heard, strict=True):
        parameter, given = slot.parameter, list(filter(None, parts))
        if given and slot.sparse:
            parameter.grad = _merge_rows(slot, given, len(parts))
        elif given:
            mean = torch.stack([own for (own,) in given]).div_(len(parts)).sum(0)
            if isinstance(gradient := parameter.grad, Gradient):
                gradient._own = None
                gradient._open().add_(mean.to(parameter.device))
            elif gradient is None:
                parameter.grad = torch.empty_like(parameter).copy_(mean)
            else:
                gradient.data.copy_(mean)


def _merge_rows(slot: Slot, parts: list[_Rows], ranks: int) -> Tensor:
    ids, rows = zip(*parts, strict=True)
    return torch.sparse_coo_tensor(
        torch.cat(ids)[None],
        torch.cat(rows).div_(ranks),
        slot.shape,
        device=slot.parameter.device,
        check_invariants=False,
    ).coalesce()
