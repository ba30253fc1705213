"""Averages the gradients that no bucket takes: sparse ones, and those in float64 or complex."""

import torch
from torch import Tensor

from gradkv._store import Store
from gradkv.torch._params.masks import Mask, get_each, pick, take
from gradkv.torch._params.placement import as_real
from gradkv.torch._params.plan import Plan, Slot
from gradkv.torch._sync import collectives


def average(store: Store, plan: Plan, slots: Mask) -> None:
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
    for slot in pick(plan.slots, slots & plan.sparse):
        mine = slot.parameter.grad
        rows = None if mine is None else (mine._indices()[0], mine._values())
        slot.parameter.grad = average_rows(store, slot, rows)


def average_rows(store: Store, slot: Slot, mine: tuple[Tensor, Tensor] | None) -> Tensor:
    """Collective. Every rank merges the same rows in the same order, and so gets the same bits."""
    if mine is None:
        mine = (
            torch.empty(0, dtype=torch.int64),
            torch.empty(0, *slot.shape[1:], dtype=slot.parameter.dtype),
        )
    heard = collectives.gather_tensors(store, collectives.on_host(mine))
    ids, rows = zip(*take(heard, store.members), strict=True)
    return torch.sparse_coo_tensor(
        torch.cat(ids)[None],
        torch.cat(rows).div_(len(rows)),
        slot.shape,
        device=slot.parameter.device,
        check_invariants=False,
    ).coalesce()
