"""One rank's part in training: puts the pieces together, and runs each collective event.

`backward` reaches the C++ tracker (`_hooks`), which may send buckets of gradients early. A step
then holds a `_meeting`, where the `_roster` supplies a plan and ranks `_vote` on it, and `_update`
takes the gradients to the store (`_rounds`) or averages them (`_average`, `_sparse`).
"""

from __future__ import annotations

import itertools
import json
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _checks, _gather, _layout, _rules, _settings
from gradkv.torch._average import Averager
from gradkv.torch._buffers import BufferSync
from gradkv.torch._checkpoint import Checkpoint
from gradkv.torch._edits import Edits
from gradkv.torch._hooks import Hooks, weakly
from gradkv.torch._join import Join
from gradkv.torch._keys import Keys
from gradkv.torch._masks import Mask, pick
from gradkv.torch._meeting import Meeting
from gradkv.torch._plan import Slot
from gradkv.torch._roster import Roster
from gradkv.torch._rounds import Rounds
from gradkv.torch._state import StoredState
from gradkv.torch._update import Updater
from gradkv.torch._vote import Event, Vote, check_averages
from gradkv.torch._wrapped import Wrapped

BUCKET_BYTES = 1 << 20

# Numbers the optimizers of each store, which gives each its own keys.
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()


class Replica:
    """Nothing that it owns refers back to it, so it goes as soon as its optimizer does."""

    def __init__(
        self,
        wrapped: Wrapped,
        model: nn.Module,
        store: Store,
        average_grads: bool,
        master_weights: bool,
    ) -> None:
        self.store = store
        self.wrapped = wrapped
        self.model = model
        self.master_weights = master_weights
        self.namespace = f"optimizer{next(_numbers.setdefault(store, itertools.count()))}"
        self._everyone = list(range(store.num_workers))
        self._max_grad_norm: float | None = None
        self._buffers: BufferSync | None = None
        self._join: Join | None = None
        self._stepping = False
        self._saving = threading.Lock()  # Held in a save or a load.

        several = store.num_workers > 1
        self._in_step = several and store.mode == "sync"  # With the other ranks.
        self._averages = averages = several and average_grads
        self.hooks = Hooks(follows=several, guards=several and not averages)
        self._tracker = tracker = self.hooks.tracker
        if averages:
            self.hooks.after_backward(self._after_backward)

        scale = 1 if averages else 1 / store.num_workers
        rule_for = partial(
            _rules.rule_for, wrapped.optimizer, scale=scale, master_weights=master_weights
        )
        rounds, state = Rounds(store, tracker), StoredState(store)
        needs_averages = averages or (several and not wrapped.has_rule)
        averager = Averager(store, tracker) if needs_averages else None
        edits = Edits.of(model) if self._in_step else Edits()
        self._vote = vote = Vote(store, self.namespace)
        self.roster = roster = Roster(
            model, wrapped, store, self.namespace, self.hooks, average_grads, master_weights
        )
        self._keys = keys = Keys(store, tracker, rounds, averager, state)
        self.checkpoint = checkpoint = Checkpoint(store, wrapped, roster, state, rule_for)
        self._meeting = Meeting(
            store, wrapped, roster, tracker, vote, keys, checkpoint, edits, rule_for, averages
        )
        self.updater = Updater(store, wrapped, vote, rounds, averager, state, averages)

    def start(self, broadcast_buffers: bool) -> None:
        """Collective. Everything starts from rank 0's."""
        self.roster.adopt()
        self._meeting.rules()  # Refuses bad options before any rank waits.
        _layout.broadcast(self.store, self.roster.plan().weights)
        self._create_keys(self.roster.plan().listed)
        self.checkpoint.adopt()
        self._start_keys()
        self.roster.forget_plan()  # Another optimizer may yet claim what this one only averages.
        if broadcast_buffers and self._in_step:
            self._buffers = BufferSync.of(self.model, self.store)
        elif broadcast_buffers:
            _layout.broadcast(self.store, dict(self.model.named_buffers()))

    def add_group(self, group: dict[str, Any]) -> None:
        """Collective."""
        self._require_open()
        if self.store.mode == "async":
            self._meeting.find_edits(self.roster.plan())
        self.wrapped.optimizer.add_param_group(group)
        try:
            self.roster.adopt()
            self._meeting.rules()
            added = set(map(id, self.wrapped.groups[-1]["params"]))
            weights = self.roster.plan().weights
            _layout.broadcast(self.store, {k: p for k, p in weights.items() if id(p) in added})
        except Error:
            self.wrapped.groups.pop()
            raise
        finally:
            self._keys.state.resize(len(self.roster.slots))
        plan = self.roster.plan()
        self._create_keys(plan.listed & (plan.group_of == len(self.wrapped.groups) - 1))
        self._start_keys()

    def _create_keys(self, new: Mask) -> None:
        plan, slots = self.roster.plan(), self.roster.slots
        self._keys.state.resize(len(slots))
        self._keys.create(plan, new)  # First, or "auto" would choose by a small host key.
        self._vote.resize(len(slots))
        self._keys.bind_tables(self.model, self.roster.new_key)
        self._choose_early_sends()
        self.roster.forget_plan()

    def _start_keys(self) -> None:
        plan = self._meeting.start_keys()
        if self.store.mode == "async":  # Otherwise that is for the first vote to find out.
            self._meeting.settle(plan)

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        limit = _checks.check_max_norm(limit)
        if limit is not None:
            _checks.require_sync(self.store, "max_grad_norm=")
        self._max_grad_norm = limit
        self._choose_early_sends()

    def _choose_early_sends(self) -> None:
        """Among host tensors under `local` nothing travels, and an early round only costs more."""
        on_host = all(map(attrgetter("parameter.is_cpu"), self.roster.slots))
        travels = self.store.type != "local" or not on_host
        clips = self._max_grad_norm is not None
        if self._averages:
            helps = travels and not self.store._keeps_residuals  # A wasted sum would stay in them.
        else:
            helps = self._in_step and self.wrapped.has_rule and travels
        send = weakly(self._send) if helps else None
        # The last bucket has nothing to overlap with, and a fused round goes both ways at once.
        self._tracker.send_early(send, BUCKET_BYTES, keeps_last=not (clips or self._averages))

    def _send(self, indices: list[int], gradients: list[Tensor]) -> bool:
        sender = self._keys.averager or self._keys.rounds
        try:
            sender.send(indices, gradients)
        except Error:
            return False  # The vote meets the same cause, and there all ranks hear of it.
        return True

    def release_sent(self) -> None:
        self._keys.rounds.release()

    def close(self) -> None:
        self.hooks.remove()
        self._buffers = None

    @property
    def is_open(self) -> bool:
        return self.hooks.remove.alive

    def _require_open(self) -> None:
        if not self.is_open:
            raise Error(
                "failed_precondition",
                "this optimizer has been closed. Wrap a new one, and load this one's state_dict().",
            )

    def step(self, losses: list[Any]) -> None:
        """Collective. `losses` has what the closure returned, if there was one."""
        self._require_open()
        self._stepping = True  # It stays so after Ctrl-C, which may leave half of a step.
        try:
            if self._saving.locked():  # Each side marks itself first, so one sees the other.
                raise _overlap()
            self._step(self._announce(Event.STEP), losses)
            if self._buffers and not self._join:
                self._buffers.broadcast(self.store)
        except Exception:
            self._stepping = False
            raise
        self._stepping = False

    def _step(self, active: list[int], losses: list[Any]) -> None:
        agreement = self._meeting.hold(Event.STEP, active, self._max_grad_norm)
        plan, _, tally = agreement
        if self._averages:
            used = plan.listed & tally.anyones.present
            for slot in pick(plan.slots, used & (tally.holders != len(active))):
                raise Error(
                    "failed_precondition",
                    f'.grad of "{slot.name}" is None on some ranks and not on others. With '
                    "average_grads=True, change gradients alike on every rank.",
                )
            check_averages(tally.ballots, active, exactly=bool((used & plan.delegated).any()))
            if active != self._everyone:  # Shadows have not seen what the loop did to .grad.
                self.updater.average(plan, tally, used, source=active[-1])
        if active != self._everyone:  # Nor what it did to the weights, of which they own a part.
            trained = pick(plan.slots, plan.listed & ~plan.tables)
            self._broadcast_weights({slot.name: slot.parameter for slot in trained}, active[0])
        self.updater.update(agreement, self._max_grad_norm, losses)
        self._meeting.settle(plan)

    def _after_backward(self) -> None:
        self._average(self._announce(Event.BACKWARD))

    def _average(self, active: list[int]) -> None:
        plan, _, tally = self._meeting.hold(Event.BACKWARD, active, None)
        self.updater.average(plan, tally, plan.active & tally.anyones.fresh)
        self._tracker.restart()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """For `save` and `load`, which are many calls of the store. None may come between them."""
        if not self._saving.acquire(blocking=False):
            raise _overlap()
        try:
            self._require_rest()
            yield
        finally:
            self._saving.release()

    def _require_rest(self) -> None:
        """The other ranks are busy, so they cannot hear of this refusal."""
        if self._join:
            raise Error(
                "failed_precondition",
                "save and load need every rank, and inside join() one may have finished. Call "
                "them outside that block.",
            )
        if self._stepping or torch._C._current_autograd_node() is not None:
            raise Error(
                "failed_precondition",
                "a step or a backward pass is under way, or was interrupted. Call save and load "
                "from the training loop; in a signal handler or a hook, only set a flag.",
            )

    def rest(self) -> None:
        """Collective. Leaves no round open, and no state that waits to reach the store."""
        self._meeting.adjourn()
        plan = self.roster.plan()
        self.admit([plan.slots[i] for i in self._keys.state.waiting if plan.group_of[i] >= 0])

    def trained(self) -> list[Slot]:
        """The slots whose keys have its rule."""
        plan = self.roster.plan()
        return pick(plan.slots, plan.listed & plan.keyed)

    def admit(self, slots: list[Slot]) -> None:
        """Collective. Gives them keys and rules, even those that are frozen."""
        if not (new := [slot for slot in slots if not slot.keyed]):
            return
        frozen = [slot.parameter for slot in new if not slot.parameter.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_(True)
            self.roster.forget_plan()
            self._create_keys(np.isin(range(len(self.roster.slots)), [s.index for s in new]))
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        self._start_keys()

    def resume(self, settings: _settings.Settings, loaded: list[Slot]) -> None:
        """Collective. Follows a load that has overwritten those slots' keys. Others start anew."""
        _settings.assign(self.wrapped.groups, settings)
        self._keys.state.follow_store(self.roster.plan(), self._meeting.rules(), loaded)
        self._meeting.settle(self._meeting.start_keys())

    def sync_weights(self) -> None:
        """Collective."""
        self._require_open()
        _checks.require_sync(self.store, "sync_weights()")
        self._take_weights(0)
        _layout.broadcast(self.store, dict(self.model.named_buffers()))

    def _take_weights(self, source: int) -> None:
        plan = self.roster.plan()
        self._broadcast_weights(plan.weights, source)
        torch.autograd.graph.increment_version(list(plan.weights.values()))
        self._meeting.settle(plan)

    def _broadcast_weights(self, weights: dict[str, Tensor], source: int) -> None:
        if source == 0:
            _layout.broadcast(self.store, weights)
        else:
            _gather.broadcast_from(self.store, source, "weights", list(weights.values()))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with self.hooks.paused(), self._buffers.paused() if self._buffers else nullcontext():
            yield

    @contextmanager
    def join(self) -> Iterator[None]:
        """Rank 0 may be the one to leave, so buffers wait for a pass that shows who is active."""
        self._require_open()
        if self._join or not self._in_step:
            yield
            return
        buffers = self._buffers.redirected(self._before_forward) if self._buffers else nullcontext()
        try:
            with Join.entered(self.store, self) as self._join, buffers:
                yield
        finally:
            self._join = None

    def _announce(self, event: Event) -> list[int]:
        """Returns the ranks that still have batches."""
        return self._join.announce(self, event, self._settings()) if self._join else self._everyone

    def _before_forward(self) -> None:
        self._broadcast_buffers(self._announce(Event.FORWARD)[-1])

    def _broadcast_buffers(self, source: int) -> None:
        if self._buffers:
            self._buffers.broadcast(self.store, source)

    def shadow(self, event: Event, settings: Any, active: list[int]) -> None:
        """With `rejoin`, this makes a Replica a member of a Join."""
        self._take_settings(settings)
        parameters = [slot.parameter for slot in self.roster.slots]
        _core.drop_gradients(parameters)
        if event == Event.STEP:
            self._step(active, [])
        elif event == Event.BACKWARD:
            self._average(active)
        else:
            self._broadcast_buffers(active[-1])
        _core.drop_gradients(parameters)

    def rejoin(self, source: int) -> None:
        gathered = _gather.gather(self.store, "join", json.dumps(self._settings()).encode())
        self._take_settings(json.loads(gathered[source]))
        self._take_weights(source)  # Always, since an edit through .data leaves no trace.
        self._broadcast_buffers(source)

    def _settings(self) -> list[Any]:
        return [_settings.read(self.wrapped.groups), self._max_grad_norm]

    def _take_settings(self, settings: list[Any]) -> None:
        groups, self.max_grad_norm = settings
        _settings.assign(self.wrapped.groups, groups)


def _overlap() -> Error:
    return Error(
        "failed_precondition",
        "a save or load is under way, and this call would mix two moments of the run in it. Call "
        "save and load from the training loop; in a signal handler or a thread, only set a flag.",
    )
