"""Admits slots to the store: gives them keys as they become trainable, and rules as needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from gradkv import _core
from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Store
from gradkv.torch import _layout
from gradkv.torch._average import Averager
from gradkv.torch._masks import Mask, pick
from gradkv.torch._plan import Plan
from gradkv.torch._rounds import Rounds
from gradkv.torch._state import StoredState
from gradkv.torch._table import tables_of


@dataclass
class Keys:
    """Its calls are collective, and leave the plan out of date."""

    store: Store
    tracker: _core.GradientTracker
    rounds: Rounds
    averager: Averager | None
    state: StoredState

    def create(self, plan: Plan, slots: Mask) -> None:
        dense = pick(plan.slots, slots & plan.unadmitted & plan.dense)
        if dense:
            orders = _layout.agree_on_orders(self.store, dense[0].key, [s.parameter for s in dense])
            for slot, order in zip(dense, orders, strict=True):
                slot.order = order
        if stored := pick(plan.slots, slots & plan.stored & ~plan.keyed):
            self.rounds.create_keys(plan, stored, moves_gradients=self.averager is None)
        if dense and self.averager:
            self.averager.create_keys(plan, dense)

        for slot in dense:
            self.tracker.admit(slot.index, slot.order, slot.parameter.nbytes)
        for slot in stored + pick(plan.slots, slots & plan.tables):
            slot.keyed = True
        for slot in pick(plan.slots, slots & plan.unadmitted):
            slot.admitted_as = (slot.parameter.dtype, slot.parameter.shape)

    def bind_tables(self, model: nn.Module, new_key: Callable[[str], str]) -> None:
        """Those that are not trained too, or their lookups would have no store."""
        tables = tables_of(model)
        for name, parameter in model.named_parameters():
            if table := tables.get(id(parameter)):
                table.bind(self.store, table.key or new_key(f"table/{name}"))

    def start(self, plan: Plan, rules: Sequence[Rule]) -> None:
        """Starts each key that is new, or whose state a load has replaced."""
        self.state.start(plan, rules, plan.unruled & plan.keyed)
