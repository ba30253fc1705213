"""Gives every rank the average of dense gradients, as an all-reduce would.

Each slot has a key with no rule, and a buffer that is summed in place. As in `_rounds`, a sum that
`backward` began is completed by all ranks, and made again if it has gone stale.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import gradkv
from gradkv import _core
from gradkv._store import Handle, Store
from gradkv.torch import _layout, _shared
from gradkv.torch._masks import Mask, pick, take, where
from gradkv.torch._plan import Plan, Slot
from gradkv.torch._vote import Tally


class Averager:
    def __init__(self, store: Store, tracker: _core.GradientTracker) -> None:
        self._store = store
        self._tracker = tracker
        self._keys: list[str] = []
        self._buffers: list[Tensor] = []  # By slot, in the key's order of dimensions.
        self._averages: list[Tensor] = []  # The same memory, in the parameter's.
        self._in_flight: list[Handle] = []

    def create_keys(self, plan: Plan, slots: Sequence[Slot]) -> None:
        """Collective."""
        self._keys = [f"{key}/gradient" for key in plan.keys]
        for column in (self._buffers, self._averages):
            column.extend([torch.empty(0)] * (len(plan.slots) - len(column)))
        keys = [self._keys[slot.index] for slot in slots]
        values = [_layout.arrange(slot.parameter, slot.order).contiguous() for slot in slots]
        self._store.init(keys, values)
        self._store.set_optimizer(gradkv.Sum(), keys=keys, reset=True)
        for slot, value in zip(slots, values, strict=True):
            shares = _shared.helps(self._store, value)
            shared = _shared.empty_like(self._store, value) if shares else None
            buffer = torch.empty_like(value) if shared is None else shared
            self._buffers[slot.index] = buffer
            self._averages[slot.index] = _layout.restore(buffer, slot.order)

    def send(self, indices: list[int], gradients: list[Tensor]) -> None:
        """Starts the sums of those slots, and returns."""
        self._fill(indices, gradients, self._store.num_workers)
        self._start(indices)

    def average(self, tally: Tally, wanted: Mask, given: Mask, divisor: int) -> None:
        """Collective. Ends the early sums, and averages the rest of `wanted`.

        This rank gives its gradients for the slots in `given`, and zeros for the others.
        """
        early = tally.anyones.sent
        owed = early & ~tally.mine.sent
        for slots in (owed | (wanted & ~early), wanted & tally.anyones.stale):
            mine = where(slots & given)
            self._fill(mine, self._tracker.gradients(mine), divisor)
            if absent := pick(self._buffers, slots & ~given):
                torch._foreach_zero_(absent)
            self._start(where(slots))
            in_flight, self._in_flight = self._in_flight, []
            for handle in in_flight:
                handle.wait()

    def copies(self, plan: Plan, slots: Mask) -> list[Tensor]:
        """The averages as new tensors, with the strides that their gradients must have."""
        copies = list(map(torch.empty_like, pick(plan.parameters, slots)))
        _layout.copy_all(copies, pick(self._averages, slots))
        return copies

    def write(self, plan: Plan, slots: Mask, present: Mask) -> None:
        """Puts the averages in `.grad`, which this rank has for the slots in `present`."""
        gradients = plan.gradients(slots & present)
        with torch._C.DisableTorchFunctionSubclass():
            _layout.copy_all(gradients, pick(self._averages, slots & present))
        absent = slots & ~present
        _core.swap_gradients(pick(plan.parameters, absent), self.copies(plan, absent))

    def _fill(self, indices: list[int], gradients: list[Tensor], divisor: int) -> None:
        """Dividing first, as DistributedDataParallel does, keeps a float16 sum from overflowing."""
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            _core.divide_into(take(self._buffers, indices), gradients, divisor)

    def _start(self, indices: list[int]) -> None:
        if indices:
            keys, buffers = take(self._keys, indices), take(self._buffers, indices)
            self._in_flight.append(self._store.pushpull(keys, buffers, wait=False))
