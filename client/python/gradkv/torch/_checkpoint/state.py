"""The optimizer's state for the slots that the store updates.

It is in the wrapped optimizer's `state`, as in torch.optim, with a StateTensor for each array that
the owners hold. Whatever else is found there has been loaded or edited, and is written to them at
the next step. The state of a slot that has no key yet stays as it is.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkv import _core
from gradkv._store import Store
from gradkv.torch import _lazy
from gradkv.torch._checkpoint import entries
from gradkv.torch._checkpoint.entries import ARRAYS, NAMES, Entry
from gradkv.torch._params import layout
from gradkv.torch._params.masks import Mask, pick, where
from gradkv.torch._params.plan import Plan, Registry, Slot
from gradkv.torch._sync import collectives
from gradkv.torch._wrapped import Rule, Wrapped


class StateTensor(_lazy.Lazy):
    """A read fetches it afresh. For a view or a write it keeps a copy, until the next step."""

    _source: tuple[Store, str, str, layout.Order]
    _index: int
    _table: Any
    _state: weakref.ref[Any]  # Its `opened` lists those that have a copy.
    _digest = 0  # Of the copy, as it was fetched.

    def _value(self) -> Tensor:
        return self._read(_lazy.blank(self)) if self._dense is None else self._dense

    def _read(self, out: Tensor) -> Tensor:
        _lazy.read(*self._source, out)
        if self._table and self._source[2] == "master":  # A row has none until it is updated.
            rounded = self._table.read()
            out.copy_(torch.where(out.to(rounded.dtype) == rounded, out, rounded))
        return out

    def _open(self) -> Tensor:
        return self._keep(self._value()) if self._dense is None else self._dense

    def _keep(self, dense: Tensor) -> Tensor:
        self._digest = collectives.digests([self._settle_on(dense)]).item()
        if state := self._state():
            state.opened[id(self)] = self
        return dense

    def _refresh(self) -> None:
        """After the owners' array has changed. The copy goes, unless the script has a view."""
        memory, self._dense = weakref.ref(self._open().untyped_storage()), None
        if (storage := memory()) is not None:
            dense: Any = torch.empty(0, dtype=self.dtype, device=self.device)
            self._keep(self._read(dense.set_(storage, 0, self.shape, self.stride())))


class StoredState:
    def __init__(self, store: Store, wrapped: Wrapped, registry: Registry) -> None:
        self.masters: dict[int, Tensor] = {}  # By slot. In `state`, torch.optim would round them.
        self.opened: dict[int, StateTensor] = {}  # Those that have a copy, by id.
        self._store = store
        self._wrapped = wrapped
        self._registry = registry
        self._shown: dict[int, dict[str, Any]] = {}  # By slot: its arrays, and its "step".
        self._has = np.zeros((0, len(ARRAYS)), np.bool_)  # The same arrays, as a mask.
        self._counters = np.zeros(0, np.float32)  # By slot: the memory of its "step".
        self._steps = self._counters.copy()  # What that should hold.
        self._remember()
        store._before_close.append(weakref.WeakMethod(self._let_go))

    def changes(self, plan: Plan, rules: list[Rule]) -> dict[int, Entry]:
        """By slot: the state that is not what the owners hold."""
        opened = list(self.opened.values())
        digests = collectives.digests(list(map(_lazy.opened, opened)))
        edited = {t._index for t, now in zip(opened, digests, strict=True) if t._digest != now}
        edited |= set(where(self._counters != self._steps))
        if self._fingerprint != self._take_fingerprint():
            edited |= {index for index in self._shown if self._replaced(plan.slots[index])}
            if not edited:
                self._remember()
        slots = [plan.slots[i] for i in sorted(edited) if plan.stateful[i] and i in self._shown]
        return {slot.index: self.entry(slot, rules[slot.group]) for slot in slots}

    def _replaced(self, slot: Slot) -> list[str]:
        """What was shown and is no longer there, or is there and was not shown."""
        state, shown = self._wrapped.state.get(slot.parameter, {}), self._shown[slot.index]
        now = {array: state.get(name) for array, name in NAMES[slot.rule].items()}
        now["master"] = self.masters.get(slot.index)
        return [array for array in now if now[array] is not shown.get(array)]

    def entry(self, slot: Slot, rule: Rule) -> Entry:
        entry = entries.from_torch(rule, slot, self._wrapped.state.get(slot.parameter, {}))
        if slot.index in self.masters:
            entry.arrays["master"] = self.masters[slot.index]
        return entry

    def start(self) -> None:
        """Collective. Gives each key that is new, or whose group has another rule, its state."""
        if rules := self._wrapped.rules():
            plan = self._registry.plan
            wanted = np.array([rule._rule for rule in rules])[plan.group_of]
            if slots := pick(plan.slots, plan.stateful & plan.keyed & (plan.rules != wanted)):
                self.write({slot.index: self.entry(slot, rules[slot.group]) for slot in slots})

    def write(self, changes: dict[int, Entry]) -> None:
        """Collective. Replaces those slots' state by rank 0's entries."""
        slots, rules = [self._registry.slots[index] for index in changes], self._wrapped.rules()
        self._detach_replaced(slots)
        values = {
            (slot.index, array): layout.arrange(entries.on_host(value), slot.order).contiguous()
            for slot in (slots if self._store._leads else ())
            for array, value in changes[slot.index].arrays.items()
        }
        keys = defaultdict(list)
        for slot in slots:
            keys[slot.home(self._store)[0], slot.group].append(slot.home(self._store)[1])
        for (store, group), alike in keys.items():
            store._native.set_optimizer(rules[group], alike, True)
        for slot in slots:
            (store, key), (steps, arrays) = slot.home(self._store), changes[slot.index]
            for array in arrays:
                store._write(key, array, values.pop((slot.index, array), None), steps=steps)
            self._show(slot, rules[slot.group]._rule, steps, list(arrays))
        self._settle()

    def follow_store(self, loaded: list[Slot]) -> None:
        """Collective. Takes those slots' counts from their keys. The others start anew."""
        plan, rules = self._registry.plan, self._wrapped.rules()
        for store in dict.fromkeys(slot.home(self._store)[0] for slot in loaded):
            slots = [slot for slot in loaded if slot.home(self._store)[0] is store]
            progress = store._progress([slot.home(self._store)[1] for slot in slots])
            for slot, (steps, arrays) in zip(slots, progress, strict=True):
                self._show(slot, rules[slot.group]._rule, steps, arrays)
        others = plan.stateful & plan.keyed & ~plan.mask_of([slot.index for slot in loaded])
        self.write({slot.index: Entry(0, {}) for slot in pick(plan.slots, others)})

    def progress(self) -> dict[int, tuple[str, int, list[str]]]:
        """By slot: the rule, the step count and the arrays that the owners have."""
        slots = self._registry.slots
        return {
            index: (slots[index].rule, int(self._steps[index]), pick(ARRAYS, self._has[index]))
            for index in self._shown
        }

    def follow(self, progress: dict[int, tuple[str, int, list[str]]]) -> None:
        """Takes another rank's `progress`."""
        for index, each in progress.items():
            self._show(self._registry.slots[index], *each)
        self._settle()

    def count_step(self, plan: Plan, rules: list[Rule], updated: Mask) -> None:
        """Follows the owners' update of those slots."""
        if not updated.any() or self._store.mode == "async":
            return
        self._grow()
        self._counters += updated
        self._steps += updated
        in_use = np.array(list(map(entries.arrays_in_use, rules)))[plan.group_of] | self._has
        for slot in (new := pick(plan.slots, updated & (in_use != self._has).any(axis=1))):
            steps = int(self._steps[slot.index])
            self._show(slot, slot.rule, steps, pick(ARRAYS, in_use[slot.index]))
        if new or self.opened:
            self._settle()

    def _show(self, slot: Slot, rule: str, steps: int, arrays: list[str]) -> None:
        """Makes the slot's state say that the owners hold those arrays."""
        slot.rule = rule
        self._registry.changed()
        if self._store.mode == "async":
            return
        self._grow()
        arrays = arrays + ["squares"] * (rule == "AdaGrad")  # It is there before the first step.
        self._has[slot.index] = [array in arrays for array in ARRAYS]
        self._steps[slot.index] = self._counters[slot.index] = steps
        known = {*NAMES[rule], *["master"] * (slot.parameter.element_size() == 2)}
        names = known & {*arrays, *["step"] * bool(set(arrays) - {"master"})}
        before = self._shown.get(slot.index, {})
        shown = {a: before[a] if a in before else self._tensor(slot, a) for a in names}
        self._shown[slot.index], state = shown, self._wrapped.state.get(slot.parameter, {})
        for array, name in NAMES[rule].items():
            _assign(state, name, shown.get(array))
        _assign(self._wrapped.state, slot.parameter, state or None)
        _assign(self.masters, slot.index, shown.get("master"))

    def _tensor(self, slot: Slot, array: str) -> Tensor:
        if array == "step":
            return torch.from_numpy(self._counters[slot.index, ...])
        shape = entries.shape_of(slot, array, self._wrapped.is_row_wise)
        like = torch.empty(shape, device="meta") if slot.table else slot.parameter
        device = torch.device("cpu") if slot.table else like.device
        (tensor,) = StateTensor.each_of([layout.form_of(like, torch.float32, device)])
        tensor._source, tensor._table = (*slot.home(self._store), array, slot.order), slot.table
        tensor._index, tensor._state = slot.index, weakref.ref(self)
        return tensor

    def _detach_replaced(self, slots: list[Slot]) -> None:
        """What the script has kept, as in an earlier state_dict(), keeps the value that it has."""
        self._watched, kept = list[Any](), []
        for slot in [slot for slot in slots if slot.index in self._shown]:
            shown = self._shown[slot.index]
            for array in shown.keys() & self._replaced(slot):
                kept.append(weakref.ref(shown[array]))
                self.opened.pop(id(shown.pop(array)), None)
        for tensor in [alive for reference in kept if (alive := reference()) is not None]:
            if isinstance(tensor, StateTensor):
                tensor._dense = tensor._value()
            else:
                tensor.data = tensor.clone()

    def _let_go(self) -> None:
        """Before the store closes. The optimizer is left with tensors that raise when read."""
        slots = [self._registry.slots[i] for i in self._shown if self._wrapped.optimizer]
        for slot in slots:
            self._wrapped.state.pop(slot.parameter, None)
        self.masters.clear()
        self._detach_replaced(slots)
        for slot in slots:
            steps = int(self._steps[slot.index])
            self._show(slot, slot.rule, steps, pick(ARRAYS, self._has[slot.index]))

    def _settle(self) -> None:
        opened, self.opened = self.opened, {}
        for tensor in opened.values():
            tensor._refresh()
        self._remember()

    def _grow(self) -> None:
        if more := len(self._registry.slots) - len(self._counters):
            self._counters = np.pad(self._counters, (0, more))
            self._steps = np.pad(self._steps, (0, more))
            self._has = np.pad(self._has, ((0, more), (0, 0)))
            for index in [index for index, shown in self._shown.items() if "step" in shown]:
                self._shown[index]["step"].data = self._tensor(self._registry.slots[index], "step")

    def _remember(self) -> None:
        state, slots = self._wrapped.state, self._registry.slots
        self._watched = [state.get(slots[index].parameter, {}) for index in self._shown]
        self._fingerprint = self._take_fingerprint()

    def _take_fingerprint(self) -> bytes:
        return _core.fingerprint([self._wrapped.state, self.masters, *self._watched], [])


def _assign(mapping: Any, key: object, value: object) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value
