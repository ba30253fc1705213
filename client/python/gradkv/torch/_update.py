"""From the gradients that ranks have agreed on to new weights.

A parameter goes one of three ways: a *stored* one takes a training step in the store, a *table*
pushes its rows there, and a *delegated* one gets its average and is left to the wrapped optimizer.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkv import _core
from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Store
from gradkv.torch import _closure, _norm, _sparse
from gradkv.torch._average import Averager
from gradkv.torch._masks import Mask, pick
from gradkv.torch._meeting import Agreement
from gradkv.torch._plan import Plan
from gradkv.torch._rounds import Rounds
from gradkv.torch._state import StoredState
from gradkv.torch._vote import Tally, Vote
from gradkv.torch._wrapped import Wrapped


@dataclass
class Updater:
    """Its calls are collective."""

    store: Store
    wrapped: Wrapped
    vote: Vote
    rounds: Rounds
    averager: Averager | None
    state: StoredState
    average_grads: bool
    grad_norm: float | None = None

    def average(self, plan: Plan, tally: Tally, slots: Mask, source: int | None = None) -> None:
        """Leaves the average in `.grad`, or with `source`, that rank's gradient."""
        assert self.averager is not None
        given = tally.mine.present & (source in (None, self.store.rank))
        divisor = self.store.num_workers if source is None else 1
        self.averager.average(tally, slots & plan.dense, given, divisor)
        self.averager.write(plan, slots & plan.dense, tally.mine.present)
        for slot in pick(plan.slots, slots & plan.sparse):
            mine = _sparse.rows_of(slot) if given[slot.index] else None
            slot.parameter.grad = _sparse.average(self.store, slot, mine, divisor)

    def update(self, agreement: Agreement, max_grad_norm: float | None, losses: list[Any]) -> None:
        """`losses` has what the step's closure returned, if it had one."""
        plan, rules, tally = agreement
        used = plan.listed & tally.anyones.present
        # In async mode a round also fetches what other ranks have done.
        stored = plan.stored if self.store.mode == "async" else plan.stored & used
        stages = self._reduce(tally, stored, all_of_it=max_grad_norm is not None)
        dense, sparse = self._delegated_averages(plan, tally, used)

        factor, self.grad_norm = 1.0, None
        if max_grad_norm is not None:
            self.grad_norm = self._measure(plan, used, dense, sparse)
            factor = _norm.clip_factor(self.grad_norm, max_grad_norm)
            rules = [_scaled(rule, factor) for rule in rules]

        self._delegate(plan, used, dense + sparse, factor, losses)  # First: it alone may refuse.
        if rules:
            self._push_rows(plan, rules, used)
            self.rounds.apply(plan, rules, stages)
            self.state.count_step(plan, rules, stored | (used & plan.tables))

    @property
    def _has_averages(self) -> bool:
        """Whether `.grad` is the average already."""
        return self.average_grads or self.store.num_workers == 1

    def _reduce(self, tally: Tally, stored: Mask, all_of_it: bool) -> dict[str, Mask]:
        """Returns the stage at which each slot's update begins."""
        if self._has_averages:
            return {"apply_agreed" if self.average_grads else "whole": stored}
        held = self.rounds.reduce(tally, stored & all_of_it)
        return {"apply_held": stored & held, "whole": stored & ~held}

    def _delegated_averages(
        self, plan: Plan, tally: Tally, used: Mask
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The dense and the sparse ones."""
        dense, sparse = used & plan.delegated & plan.dense, used & plan.sparse
        if self._has_averages:
            return plan.gradients(dense), plan.gradients(sparse)
        averages = []
        if self.averager:
            self.averager.average(tally, dense, tally.mine.present, self.store.num_workers)
            averages = self.averager.copies(plan, dense)
        return averages, self._sparse_averages(plan, sparse)

    def _sparse_averages(self, plan: Plan, slots: Mask) -> list[Tensor]:
        return [
            _sparse.average(self.store, slot, _sparse.rows_of(slot), self.store.num_workers)
            for slot in pick(plan.slots, slots)
        ]

    def _measure(self, plan: Plan, used: Mask, dense: list[Tensor], sparse: list[Tensor]) -> float:
        """Owners measure the sums that they hold, and rank 0 the averages that all ranks have."""
        sparse = sparse + self._sparse_averages(plan, used & plan.tables)
        share = 0.0
        if self._has_averages:
            dense = dense + plan.gradients(used & plan.stored)
        elif keys := pick(plan.keys, used & plan.stored):
            self.rounds.finish()
            share = self.store._held_squares(keys) / self.store.num_workers**2
        if self.store.rank == 0:
            share += _norm.squares(dense, sparse)
        return math.sqrt(self.vote.total(share))

    def _delegate(
        self, plan: Plan, used: Mask, averages: list[Tensor], factor: float, losses: list[Any]
    ) -> None:
        """`.grad` has the clipped averages for the length of the wrapped optimizer's step."""
        if self.wrapped.has_rule and not averages:
            return
        if averages and factor != 1:
            with torch.no_grad():
                averages = list(torch._foreach_mul(averages, factor))
        parameters = pick(plan.parameters, used & plan.delegated & plan.dense)
        parameters += pick(plan.parameters, used & plan.sparse)
        own = _core.swap_gradients(parameters, averages)
        try:
            passes_on = losses and not self.wrapped.has_rule
            closure = _closure.stand_in(losses[0], plan, used) if passes_on else None
            self.wrapped.step(plan.delegated_parameters, closure)
        finally:
            _core.swap_gradients(parameters, own)

    def _push_rows(self, plan: Plan, rules: list[Rule], used: Mask) -> None:
        for slot in pick(plan.slots, used & plan.tables):
            table = slot.table
            assert table is not None
            nothing = (np.empty(0, np.int64), torch.empty(0, *table.shape[1:], dtype=table.dtype))
            table.store.set_optimizer(rules[plan.group_of[slot.index]], keys=table.key)
            table.store.push_rows(table.key, *(table.gradient() or nothing))


def _scaled(rule: Any, factor: float) -> Any:
    return dataclasses.replace(rule, rescale_grad=rule.rescale_grad * factor)
