"""Averages a model's gradients during `backward`, as DistributedDataParallel's reducer does.

The model's modules keep it alive, so it goes on whichever optimizer steps. Several may know a
parameter, and the newest that has it in a group, or else the newest of all, *owns* it.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._params import checks, placement
from gradkv.torch._params.masks import Mask, exist, get_each, pick, set_each, take, where
from gradkv.torch._params.plan import Plan, Registry, Slot
from gradkv.torch._sync import collectives, unbucketed
from gradkv.torch._sync.buckets import Buckets
from gradkv.torch._sync.buffers import Buffers
from gradkv.torch._sync.collectives import Event, exchange
from gradkv.torch._sync.gpu_status import GpuStatus
from gradkv.torch._sync.no_sync import NoSync
from gradkv.torch._sync.pass_status import PassStatus
from gradkv.torch._sync.rounds import Rounds

# A network is kept busy from the first layer on. Elsewhere each call costs more than it hides.
BUCKET_BYTES = {"device": 25 << 20, "local": 16 << 20, "distributed": 1 << 20}

_reducers = weakref.WeakValueDictionary[int, "Reducer"]()  # Oldest first.
_numbers = itertools.count()


class _Anchor(set["Reducer"]):
    """A module's hold on its reducers. Copies and pickles of the module get none."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return tuple, ()


class Reducer:
    """In async mode, or for one worker that does not offload, `.grad` is left alone."""

    def __init__(self, store: Store, namespace: str, buffers: bool, average_grads: bool) -> None:
        self.registry = Registry(namespace, store.num_workers)
        self.buffers = Buffers(store, buffers)
        self.gpu_status = GpuStatus(store, namespace)
        self.rounds = Rounds(store)
        # Brings the registry up to date, or gives None once the optimizer has gone.
        self.refresh: Callable[[], Plan | None] = type(None)
        self.announce: Callable[[Event], list[int]] | None = None  # Under join().
        self.before_pass: Callable[[], object] = type(None)
        self.is_open = False  # A pass has begun and not ended, perhaps because it failed.
        self.leads = True  # It was first on all ranks, which may free a dropped model apart.
        self._store, self._rank = store, store.rank
        self._average_grads = average_grads
        self._in_step = collectives.are_in_step(store)
        self._buckets = Buckets(weakly(self._on_task), weakly(self._on_progress))
        self.no_sync = NoSync(self._buckets.hook)
        self._related: weakref.WeakSet[Reducer] = weakref.WeakSet([self])
        self._anchors: weakref.WeakValueDictionary[int, _Anchor] = weakref.WeakValueDictionary()
        self._owned = 0
        self._lock = threading.RLock()  # Autograd has a thread for each GPU.
        self._task = -1
        self._failure: Exception | None = None
        self._sends_early = False
        self._number = next(_numbers)
        self.in_forward_order = self._buckets.in_forward_order
        if self._in_step:
            self._enrol()

    def _enrol(self) -> None:
        _reducers[self._number] = self
        self._store._before_close.append(weakref.WeakMethod(self.close))

    def offload(self, modules: list[nn.Module]) -> None:
        """A lone worker has nothing to average, but its gradients still leave the GPU early."""
        plan = self.registry.plan
        if self._in_step or plan.gpu is None or self._store.type != "local":
            return
        if self._number not in _reducers:
            self._enrol()
        if new := pick(plan.slots, plan.stored & plan.keyed & ~plan.owned):
            for module in modules:
                self.anchor(module)
            for slot in new:
                self.follow(slot)

    def _may_own(self, slot: Slot) -> bool:
        return self._in_step or (slot.stored and slot.admitted_as is not None)

    def anchor(self, module: nn.Module) -> None:
        if self._number in _reducers and module._parameters:
            if not isinstance(anchor := vars(module).get("_reducers"), _Anchor):
                anchor = vars(module)["_reducers"] = _Anchor()
            self._anchors[id(anchor)] = anchor
            anchor.update([self] * bool(self._owned))

    def follow(self, slot: Slot) -> None:
        """Call it for a slot that is new, or newly in a group."""
        self.registry.changed()
        if not slot.table and (slot.parameter.is_floating_point() or slot.parameter.is_complex()):
            _choose_owner(id(slot.parameter))

    def close(self) -> None:
        """Hands its parameters to any other that knows them."""
        if _reducers.pop(self._number, None):
            self._buckets.remove()
            for slot in self.registry.slots:
                self._own(slot, False)
                self.follow(slot)

    def paused(self) -> AbstractContextManager[None]:
        return paused(list(self._related))

    def unsent(self, plan: Plan) -> Mask:
        """The gradients to which this rank has added since they were averaged."""
        fresh = self._buckets.fresh(plan) & plan.owned
        fresh[fresh] = exist(get_each(pick(plan.parameters, fresh), "grad"))
        return fresh

    def stage_tables(self) -> None:
        """Collective. A pass that reached only tables has not ended in an elastic store."""
        if not all(each.is_staged() for each in self._staged_tables(self.registry.plan)):
            self.finish()

    def has_unsent(self, plan: Plan) -> bool:
        tables = self._staged_tables(plan)
        return bool(self.unsent(plan).any()) or not all(each.is_staged() for each in tables)

    def _staged(self, plan: Plan) -> Mask:
        return plan.tables & plan.stateful & plan.keyed & bool(self._store._elastic)

    def _staged_tables(self, plan: Plan) -> list[Any]:
        return get_each(pick(plan.slots, self._staged(plan)), "table")

    def _own(self, slot: Slot, owns: bool) -> None:
        if slot.owned != owns:
            slot.owned, self._owned = owns, self._owned + (1 if owns else -1)
            for anchor in self._anchors.values() if self._owned == owns else ():  # First or last.
                anchor.add(self) if owns else anchor.discard(self)
            self._buckets.follow(slot)
            self.registry.changed()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_task(self, *_: object) -> None:
        """Ranks may reach different parts of one model, so all of its reducers have the pass."""
        if self.no_sync.holds_back():
            self._sends_early = False  # An earlier pass may have failed, and be open.
            return
        task = torch._C._current_graph_task_id()
        for reducer in sorted((r for r in self._related if r._owned), key=lambda r: r._number):
            with reducer._lock:
                reducer._task = task
                if not reducer.is_open:
                    reducer.before_pass()
                    reducer._begin(in_backward=True)
        torch.autograd.Variable._execution_engine.queue_callback(partial(_end_task, task))

    def _begin(self, in_backward: bool) -> None:
        self.is_open, self._failure, has_optimizer = True, None, True
        try:
            has_optimizer = self.refresh() is not None
        except Error as error:
            self._failure = error
        plan, store = self.registry.plan, self._store
        self.rounds.restart()
        self._buckets.start(plan, BUCKET_BYTES[store.type if plan.queues_on is None else "device"])
        self._average_grads |= not has_optimizer  # Whoever steps now will look at all of them.
        self._sends_early = not self.announce and self.leads and self.is_first()
        if in_backward and self.registry.has_sync_batch_norm:
            self._buckets.skip_unused(plan)

    def is_first(self) -> bool:
        """A reduce on GPUs waits for the other ranks', so two stores' buckets must not cross."""
        rivals = [r for r in _in_order() if r.registry.gpu is not None and r._rank == self._rank]
        return self not in rivals or self is rivals[0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_progress(self, index: int) -> None:
        with self._lock:
            if self.is_open and self._sends_early and not self._buckets.has_later_hook(index):
                if self._buckets.is_held_up(index):
                    self._buckets.skip_unused(self.registry.plan, before=index)
                for bucket in self._buckets.ready(at_end=False):
                    self._send(bucket)

    @torch.no_grad()
    def _send(self, indices: list[int]) -> None:
        plan = self.registry.plan
        self._buckets.mark_sent(indices)
        if not self._failure:
            try:
                # An elastic store has no average until the pass has ended.
                eager = (~plan.lazy | self._average_grads) & (not self._store._elastic)
                if plan.queues_on is not None and plan.waves:  # A later fetch would cross the host.
                    eager |= plan.steppers == self._rank
                return self.rounds.send(plan, indices, eager)
            except Exception as error:  # The other ranks hear of it at the end of the pass.
                self._failure = error
        keys, nothing = take(plan.keys, indices), [None] * len(indices)
        try:
            with collectives.expecting_everyone():  # Their rounds must still end.
                self.rounds.averages.start(keys, nothing, nothing, [0.0] * len(indices), None)
        except Error as error:
            if error.code == "resource_exhausted":  # They would wait for this round in vain.
                self._store._abandon()
            raise

    def finish(
        self, active: list[int] | None = None, reached: Container["Reducer"] | None = None
    ) -> None:
        """Collective. Ends the pass, or without `reached` makes one of the gradients as they are.

        In an elastic store the others that may have a part in it end theirs too, so that all have
        the same contributors. No hook tells of a table's part.
        """
        if not self.is_open:
            self.before_pass()
        reducers, store = [self], self._store
        for other in (
            [each for each in _reducers.values() if each._store is store] if store._elastic else ()
        ):
            has_part = other._owned if reached is None else other in reached
            if other is not self and (has_part or other._staged(other.registry.plan).any()):
                reducers.append(other)
        with ExitStack() as stack, torch.no_grad():
            for reducer in reducers:
                stack.enter_context(reducer._ending())
            for reducer in reducers:
                reducer._send_rest()
            statuses = self._end_round(reducers, with_buffers=not self.announce)
            if store._elastic:
                store._contributors = store.members
            for reducer, status in zip(reducers, statuses, strict=True):
                reducer._complete(status, active)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        with self._lock:
            if not self.is_open:
                self._begin(in_backward=False)
            try:
                yield
            except Exception:
                plan = self.registry.plan  # What was sent cannot be had back.
                set_each(pick(plan.parameters, plan.owned), "grad", itertools.repeat(None))
                for table in self._staged_tables(plan):
                    table.forget_held()
                if self._store._elastic:
                    self._store._elastic.drop_reduces()
                raise
            finally:
                self.is_open, self._failure = False, None
                self.rounds.restart()

    def _send_rest(self) -> None:
        for bucket in self._buckets.ready(at_end=True):
            self._send(bucket)
        with collectives.expecting_everyone():
            for table in self._staged_tables(self.registry.plan):
                table.stage()

    def _end_round(self, reducers: list["Reducer"], with_buffers: bool) -> list[PassStatus]:
        """An elastic store's rounds end last, with the members that are left by then."""
        store, adding = self._store, []
        statuses = [reducer._exchange(with_buffers) for reducer in reducers]
        if store._elastic:
            for reducer, status in zip(reducers, statuses, strict=True):
                plan = reducer.registry.plan
                status.parts = unbucketed.gather(store, plan, status.late())
                adding += [slot.home(store)[1] for slot in pick(plan.slots, status.adding_rows())]
            store._elastic.commit_reduces(adding)
        for reducer, status in zip(reducers, statuses, strict=True):
            reducer._settle(status)
        return statuses

    def _exchange(self, with_buffers: bool) -> PassStatus:
        plan, rounds, elastic = self.registry.plan, self.rounds, self._store._elastic
        unsent = self.unsent(plan)
        with collectives.expecting_everyone():
            rounds.averages.wait(plan.on_stream)
        try:
            keys = pick(plan.keys, plan.bucketed)
            shares = [] if plan.queues_on or elastic else self._store._average_norms(keys)
            checks.check_layouts(
                plan, get_each(pick(plan.parameters, unsent), "grad"), where(unsent)
            )
            flags = np.zeros((4, len(plan.slots)), np.int64)
            flags[:3] = plan.mask_of(rounds.given), unsent, rounds.discarded(plan)
            for index, table in _tables_in(plan, plan.tables):
                flags[[0, 3], index] = table.has_gradient(), table.held() is not None
            flags[3] &= self._staged(plan)
            buffers: Any = self.buffers.status(plan.queues_on) if with_buffers else []
            order = self._buckets.arrivals(plan)
            mine = self._failure or [[int(self.is_first())], flags, shares, order, buffers]
        except Error as error:
            mine = error
        terms = (self.registry.namespace, plan.digest)
        first, *heard = exchange(self._store, Event.BACKWARD, terms, mine)
        self.leads = bool(np.all(first))
        return PassStatus.read(plan, *heard)

    def _settle(self, status: PassStatus) -> None:
        store, plan, rounds = self._store, self.registry.plan, self.rounds
        keys = pick(plan.keys, plan.bucketed)
        renewed = status.renewed(store.members if store._elastic else slice(None))
        if store._elastic or plan.queues_on is None:
            heard = [store._average_norms(keys)] if store._elastic else status.norms
            shares = np.stack(heard).view(np.float64).reshape(len(heard), -1, 3)
            rounds.averages.set_norms(plan.bucketed, torch.from_numpy(shares))
        rounds.settle(plan, renewed)
        if store._elastic:
            unbucketed.merge(plan, status.late(), take(status.parts, store.members))
        for index, table in _tables_in(plan, renewed & plan.tables):
            table.own_gradient()  # On every rank, as under DistributedDataParallel.
            if self._staged(plan)[index]:
                table.mark_held()

    def _complete(self, status: PassStatus, active: list[int] | None) -> None:
        store = self._store
        if (late := status.late(store._contributors)).any():
            self._average_late(late)
        plan = self.registry.plan
        on_gpu = self.buffers.sync(status.buffers)
        if plan.queues_on is not None:
            shares = self.gpu_status.exchange(
                plan.queues_on, pick(plan.keys, plan.bucketed), on_gpu
            )
            self.rounds.averages.set_norms(plan.bucketed, shares)
        self.rounds.deliver(plan, ~plan.lazy | self._average_grads)
        self._buckets.learn(plan, status.arrivals[active[0] if active else 0])
        for table in get_each(pick(plan.slots, plan.tables & plan.listed), "table"):
            table.passes += 1

    def _average_late(self, late: Mask) -> None:
        """An elastic store's ranks have the same ones by now, and only its servers lack them."""
        store = self._store
        placement.admit(store, self.registry, late)
        plan = self.registry.plan
        self._buckets.mark_sent(where(late))
        if again := where(late & plan.narrow):
            self._send(again)
            self._end_round([self], with_buffers=False)
        unbucketed.average_wide(store, plan, late)
        if not store._elastic:
            sparse = late & plan.sparse
            unbucketed.merge(plan, sparse, unbucketed.gather(store, plan, sparse))


@contextmanager
def paused(reducers: Iterable[Reducer]) -> Iterator[None]:
    with ExitStack() as stack:
        for reducer in reducers:
            stack.enter_context(reducer.no_sync.entered())
        yield


def _tables_in(plan: Plan, slots: Mask) -> list[tuple[int, Any]]:
    return [(slot.index, slot.table) for slot in pick(plan.slots, slots)]


def reducers_of(model: nn.Module) -> set[Reducer]:
    return {each for module in model.modules() for each in vars(module).get("_reducers", ())}


def _choose_owner(identity: int) -> None:
    rivals = [(r, s) for r in list(_reducers.values()) if (s := r.registry.by_id.get(identity))]
    able = [(reducer, slot) for reducer, slot in rivals if reducer._may_own(slot)]
    owners = [reducer for reducer, slot in able if slot.listed] or [reducer for reducer, _ in able]
    for reducer, slot in rivals:
        reducer._own(slot, reducer in owners[-1:])
        reducer._related.update(each for each, _ in rivals)


def _in_order() -> list[Reducer]:
    """The same on every rank. The first has most to send."""
    reducers = [each for each in list(_reducers.values()) if each._owned]
    return sorted(reducers, key=lambda each: -each.registry.plan.bucketed_bytes)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end_task(task: int) -> None:
    """The first callback serves all reducers, which ranks may have reached in any order."""
    reached = [each for each in _in_order() if each.is_open and each._task == task]
    if (outer := torch._C._current_autograd_node()) is not None:
        # Reentrant checkpointing runs a task of its own, inside a node of the one that counts.
        for reducer in reached:
            outer.register_hook(weakly(reducer._on_task))
        return
    for reducer in reached:
        if reducer.is_open:
            reducer.finish(reducer.announce(Event.BACKWARD) if reducer.announce else None, reached)


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `method`, or nothing once its object is gone."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (alive := reference()) and alive(*arguments)
