"""The part of the optimizer's state that the store keeps, slot by slot.

Asking the store how many steps a key has taken, and which of its arrays they have written, is
collective, so each rank counts both from the vote. State that has been loaded waits on the host
until its key exists and all ranks can write it together.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Store
from gradkv.torch import _entries, _layout, _rules
from gradkv.torch._entries import ARRAYS, Entry
from gradkv.torch._masks import Mask, pick
from gradkv.torch._plan import Plan, Slot


class StoredState:
    def __init__(self, store: Store) -> None:
        self.waiting: dict[int, Entry] = {}
        """By slot: entries that are not in the store yet."""
        self._store = store
        self._steps = np.zeros(0, np.int64)
        self._written = np.zeros((0, len(ARRAYS)), np.bool_)

    def resize(self, slots: int) -> None:
        more = slots - len(self._steps)
        self._steps = np.pad(self._steps, (0, more))
        self._written = np.pad(self._written, ((0, more), (0, 0)))

    def count_step(self, plan: Plan, rules: Sequence[Rule], updated: Mask) -> None:
        in_use = np.array([_entries.arrays_in_use(rule) for rule in rules], np.bool_)
        self._steps += updated
        self._written[updated] |= in_use[plan.group_of[updated]]

    def replace(self, entries: dict[int, Entry]) -> None:
        """The keys keep their old state, unseen, until `start` is called for them again."""
        self.waiting = entries
        self._steps[:] = 0
        self._written[:] = False

    def follow_store(self, plan: Plan, rules: Sequence[Rule], loaded: list[Slot]) -> None:
        """Collective. Takes those slots' counts from their keys. The others are left to `start`."""
        self.replace({})
        for slot in plan.slots:
            slot.decoupled = None
        homes: dict[Store, dict[str, Slot]] = {}
        for slot in loaded:
            store, key = self._home(slot)
            homes.setdefault(store, {})[key] = slot
        for store, slots in homes.items():
            for slot, (steps, arrays) in zip(
                slots.values(), store._progress(list(slots)), strict=True
            ):
                slot.decoupled = _rules.is_decoupled(rules[plan.group_of[slot.index]])
                self._steps[slot.index] = steps
                self._written[slot.index] = [array in arrays for array in ARRAYS]

    def start(self, plan: Plan, rules: Sequence[Rule], slots: Mask) -> None:
        """Collective. Gives the slots' keys their rules, and the state that waits for them."""
        for number, rule in enumerate(rules):
            members = slots & (plan.group_of == number)
            # With reset, since a shared store may have given new keys its default rule.
            if keys := pick(plan.keys, members & ~plan.tables):
                self._store.set_optimizer(rule, keys=keys, reset=True)
            for slot in pick(plan.slots, members):
                store, key = self._home(slot)
                if slot.table:
                    store.set_optimizer(rule, keys=key, reset=True)
                slot.decoupled = _rules.is_decoupled(rule)
                if slot.index in self.waiting:
                    self._write(slot, self.waiting.pop(slot.index))

    def has_moments(self, slot: Slot) -> bool:
        """Whether torch.optim would have state for it."""
        return any(array != "master" for array in self._arrays(slot))

    def read(self, slot: Slot) -> Entry:
        """A copy. Not collective."""
        if entry := self.waiting.get(slot.index):
            return Entry(entry.steps, {name: each.clone() for name, each in entry.arrays.items()})
        arrays = {array: self._read_array(slot, array) for array in self._arrays(slot)}
        return Entry(int(self._steps[slot.index]), arrays)

    def _arrays(self, slot: Slot) -> list[str]:
        if entry := self.waiting.get(slot.index):
            return list(entry.arrays)
        written = pick(ARRAYS, self._written[slot.index])
        return [array for array in written if array != "master" or needs_master(slot)]

    def _read_array(self, slot: Slot, array: str) -> Tensor:
        """It keeps the key's strides, which torch.optim's fused kernels need to be the weight's."""
        store, key = self._home(slot)
        shape = slot.shape if slot.order is None else [slot.shape[dim] for dim in slot.order]
        out = torch.empty(shape, dtype=torch.float32, device="cpu")
        store._read(key, array, out)
        if array == "master" and slot.table:  # A row has none until it is first updated.
            rounded = slot.table.read()
            out = torch.where(out.to(rounded.dtype) == rounded, out, rounded)
        return _layout.restore(out, slot.order)

    def _write(self, slot: Slot, entry: Entry) -> None:
        store, key = self._home(slot)
        for array, value in entry.arrays.items():
            arranged = _layout.arrange(value, slot.order).contiguous() if store.rank == 0 else None
            store._write(key, array, arranged, steps=entry.steps)
        self._steps[slot.index] = entry.steps
        self._written[slot.index] = [array in entry.arrays for array in ARRAYS]

    def _home(self, slot: Slot) -> tuple[Store, str]:
        return (slot.table.store, slot.table.key) if slot.table else (self._store, slot.key)


def needs_master(slot: Slot) -> bool:
    return slot.parameter.dtype in (torch.float16, torch.bfloat16)
