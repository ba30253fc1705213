"""The rounds of the keys that the store updates.

`backward` may have started a key's "reduce" round on some ranks and not on others, and with a
gradient that has changed since. The vote says which. Every rank then completes the round, and the
owners' sum is used if it is of the gradients that the ranks have now. Other keys take one fused
round.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradkv import _core
from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Handle, Store
from gradkv.torch import _layout, _shared
from gradkv.torch._masks import Mask, pick, take, where
from gradkv.torch._plan import Plan, Slot
from gradkv.torch._vote import Tally


class Rounds:
    def __init__(self, store: Store, tracker: _core.GradientTracker) -> None:
        self._store = store
        self._tracker = tracker
        self._keys: list[str] = []
        self._in_flight: list[Handle | None] = []

    def create_keys(self, plan: Plan, slots: Sequence[Slot], moves_gradients: bool) -> None:
        """Collective. One `init` for all, because "auto" chooses from what its first one holds."""
        self._keys = plan.keys
        self._store.init(
            [slot.key for slot in slots],
            [_layout.arrange(slot.parameter, slot.order).contiguous() for slot in slots],
        )
        for slot in slots:
            if not _shared.helps(self._store, slot.parameter):
                continue
            _shared.move_weight(self._store, slot.parameter)
            if moves_gradients and slot.parameter.nbytes >= _shared.SMALLEST_MOVED_GRADIENT:
                buffer = _shared.empty_like(self._store, slot.parameter)
                if buffer is not None:
                    self._tracker.lend(slot.index, buffer)

    def send(self, indices: list[int], gradients: Sequence[Tensor | None]) -> None:
        """Starts a "reduce" round of those slots, and returns."""
        if indices:
            keys = take(self._keys, indices)
            handle = self._store._training_step(keys, gradients, None, "reduce", wait=False)
            self._in_flight.append(handle)

    def reduce(self, tally: Tally, wanted: Mask) -> Mask:
        """Collective. Starts what the early rounds lack, and rounds for the rest of `wanted`.

        Returns the slots whose sums the owners will hold. It waits for none of them, so that one
        key's weights can come back while another's gradient is still going out.
        """
        held = tally.anyones.sent & ~tally.anyones.stale
        owed = tally.anyones.sent & ~tally.mine.sent
        wasted = where(owed & ~held)
        self.send(wasted, [None] * len(wasted))
        needed = where((owed & held) | (wanted & ~held))
        self.send(needed, self._tracker.gradients(needed))
        self._tracker.restart()
        return held | wanted

    def apply(self, plan: Plan, rules: Sequence[Rule], stages: dict[str, Mask]) -> None:
        """Collective. Updates the weights, with each slot at the stage whose mask has it."""
        for rule, keys in zip(rules, plan.stored_keys, strict=True):
            if keys:
                self._store.set_optimizer(rule, keys=keys)
        calls = [(stage, where(mask)) for stage, mask in stages.items() if mask.any()]
        with plan.staged.writable() as weights, torch._C.DisableTorchFunctionSubclass():
            for number, (stage, indices) in enumerate(calls, 1):
                keys, outs = take(plan.keys, indices), take(weights, indices)
                gradients = None if stage == "apply_held" else self._tracker.gradients(indices)
                wait = number == len(calls)  # A call that waits wakes no other thread.
                priority = int(stage == "apply_held")  # It has nothing to send.
                handle = self._store._training_step(
                    keys, gradients, outs, stage, priority=priority, wait=wait
                )
                self._in_flight.append(handle)
            self.finish()
        # The store writes behind autograd's back, and a retained graph must notice.
        updated = np.logical_or.reduce(list(stages.values()))
        torch.autograd.graph.increment_version(pick(plan.parameters, updated))

    def release(self) -> None:
        """Lets go of the gradients that have arrived. A handle does so when it finds that out."""
        for handle in filter(None, self._in_flight):
            handle.done()

    def finish(self) -> None:
        """Waits for every round that has been started."""
        in_flight, self._in_flight = self._in_flight, []
        for handle in filter(None, in_flight):
            handle.wait()
