"""Lookups in several tables, whose rows come in one exchange with each store."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradkv._store import Store
from gradkv.torch._embedding.batch import Batch
from gradkv.torch._embedding.table import Table


@dataclass(frozen=True)
class Call:
    """A module's arguments, checked."""

    table: Table
    ids: Tensor  # Flat, on the host.
    shape: tuple[int, ...]
    edges: Tensor | None = None
    mean: bool = False
    weights: Tensor | None = None


def run(calls: Sequence[Call]) -> list[Tensor]:
    """Not collective."""
    found, patches = [], []
    pulls: dict[Store, list[tuple[str, Tensor, Tensor]]] = defaultdict(list)
    for call in calls:
        table = call.table
        if prefetch := table.take_prefetch(call.ids):
            batch, rows = prefetch.result.result()
            if len(stale := prefetch.stale(batch)):
                patches.append((rows, stale, fresh := table.room_for(stale)))
                pulls[table.store].append((table.key, batch.distinct[stale], fresh))
        elif table.loaded is not None:
            rows = table.loaded[(batch := Batch.of(table, call.ids)).distinct]
        else:
            rows = table.room_for((batch := Batch.of(table, call.ids)).distinct)
            pulls[table.store].append((table.key, batch.distinct, rows))
        found.append((batch, rows))
    for store, wanted in pulls.items():
        store._native.pull_tables(*map(list, zip(*wanted, strict=True)))
    for rows, stale, fresh in patches:
        rows[stale] = fresh
    return [_pooled(call, *each) for call, each in zip(calls, found, strict=True)]


def _pooled(call: Call, batch: Batch, rows: Tensor) -> Tensor:
    weights = None if call.weights is None else call.weights.detach().clone()
    batch = batch.in_bags(call.shape, call.edges, mean=call.mean, weights=weights)
    pooled: Tensor = _Pool.apply(call.table.weight, call.table, batch, rows)
    if call.weights is not None and call.weights.requires_grad:
        pooled = _Weigh.apply(pooled, call.weights, batch, rows)
    return pooled


class _Pool(torch.autograd.Function):
    """The placeholder is an input so that autograd comes here only if it wants its gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: Table, batch: Batch, rows: Tensor) -> Tensor:
        ctx.table, ctx.batch = table, batch
        return batch.pool(rows).to(*table.home())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        table, batch = ctx.table, ctx.batch
        if table.weight.requires_grad:  # It may have been frozen since.
            table.accumulate(batch.distinct, batch.unpool(gradients[0]).to(table.dtype))
        return (None,) * 4


class _Weigh(torch.autograd.Function):
    """The gradient of per_sample_weights, in a node apart, since it may be wanted alone."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, weights: Tensor, batch: Batch, rows: Tensor) -> Tensor:
        ctx.batch, ctx.rows = batch, rows
        return pooled.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        batch, (gradient,) = ctx.batch, gradients
        bags = torch.repeat_interleave(batch.edges.diff())
        counted = (batch.places[: len(bags)] >= 0).nonzero()[:, 0]
        products = gradient.cpu().float()[bags[counted]] * ctx.rows[batch.places[counted]]
        result = products.new_zeros(batch.weights.numel()).index_put((counted,), products.sum(1))
        return gradient, result.view_as(batch.weights).to(batch.weights), None, None
