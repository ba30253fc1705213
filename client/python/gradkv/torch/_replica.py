"""One rank's part in training: puts the pieces together, and runs each collective call.

`backward` is the reducer's. A step begins with the *step sync*, in which ranks exchange their
status and settle whatever the script has done on one and not on another. Then comes the update.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._checkpoint import settings
from gradkv.torch._checkpoint.state_dict import StateDict
from gradkv.torch._embedding.table import tables_of
from gradkv.torch._params import checks, placement
from gradkv.torch._params.masks import Mask, get_each, pick, set_each
from gradkv.torch._params.plan import Slot
from gradkv.torch._params.planner import Planner
from gradkv.torch._sync import collectives
from gradkv.torch._sync.admission import admission_to
from gradkv.torch._sync.assigned import AssignedStep
from gradkv.torch._sync.buffers import Buffers
from gradkv.torch._sync.collectives import Event
from gradkv.torch._sync.gather import Gather
from gradkv.torch._sync.join import BeforeTrainingPass, Join
from gradkv.torch._sync.reducer import Reducer, weakly
from gradkv.torch._sync.step_sync import StepSync
from gradkv.torch._sync.update import Update
from gradkv.torch._wrapped import Wrapped

# Numbers the optimizers of each store, which gives each its own keys.
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()


class Replica:
    """Nothing that it owns refers back to it, so it goes as soon as its optimizer does."""

    def __init__(
        self, wrapped: Wrapped, model: nn.Module, store: Store, buffers: bool, average_grads: bool
    ) -> None:
        self.store = store
        self.wrapped = wrapped
        self.model = model
        self.namespace = f"optimizer{next(_numbers.setdefault(store, itertools.count()))}"
        self.is_open = True
        self.max_grad_norm: float | None = None
        self.grad_norm: float | None = None
        self.overlap_forward = False
        self.step_number = 0
        self.shared: list[Any] = []  # Their state_dict() goes to joiners.
        self.admission = admission_to(store)
        self.reducer = Reducer(store, self.namespace, buffers, average_grads)
        self.registry = self.reducer.registry
        if self.admission:
            self.registry.admitted = self.admission.admitted
        self.planner = Planner(model, wrapped, store, self.reducer)
        self.reducer.refresh = weakly(self.planner.plan)
        self.state = StateDict(store, wrapped, self.registry)
        self._sync = StepSync(store, wrapped, self.planner, self.reducer, self.state)
        averages = self.reducer.rounds.averages
        self._assigned = AssignedStep(store, wrapped, self.state.assigned, averages)
        self._everyone = list(range(store.num_workers))
        self._join: Join | None = None
        self._gather: Gather | None = None
        self._buffers_are_due = False
        self._shown_in = -1  # Autograd's task.
        self._stepping = self._clipping = False
        self._saving = threading.Lock()  # Held in a save or a load.

    def start(self) -> None:
        """Collective. Everything starts from rank 0's."""
        plan = self.planner.plan()
        collectives.broadcast(self.store, self.planner.weights)
        self.state.adopt(self.wrapped.rules())
        self.admit(plan.trainable())  # First, or "auto" would choose by a table.
        self.reducer.buffers.sync_now()
        firsts = collectives.gather_json(self.store, "init", self.reducer.is_first())
        self.reducer.leads = all(firsts)
        if self.admission:
            self.admission.add(self)
            self.reducer.before_pass = weakly(self._before_pass)

    def _before_pass(self) -> None:
        if self.admission:
            self.admission.before_pass(self)

    def _before_norm(self) -> None:
        checks.require_sync(self.store, "the norm of a table's gradient")
        if self._join and not self._clipping:
            raise Error(
                "unimplemented",
                "the norm of a table's gradient needs every rank, and inside join() one may have "
                "finished. Give DistributedOptimizer max_grad_norm= there.",
            )
        self.reducer.stage_tables()

    def _show_gradients(self) -> None:
        """Ranks that reach different tables must still ask for the norms of the same ones."""
        if self._shown_in != (task := torch._C._current_graph_task_id()):
            self._shown_in, plan = task, self.registry.plan
            for table in get_each(pick(plan.slots, plan.tables), "table"):
                if table.weight.requires_grad:
                    table.show_gradient()

    def admit(self, slots: Mask) -> None:
        """Collective. Gives those that are in groups keys and rules, and every table its store."""
        placement.admit(self.store, self.registry, slots & self.registry.plan.listed)
        tables = tables_of(self.model)
        for name, parameter in self.model.named_parameters():
            if table := tables.get(id(parameter)):
                table.bind(self.store, table.key or self.planner.new_key(f"table/{name}"))
        plan = self.registry.plan
        for table in get_each(pick(plan.slots, plan.tables & plan.listed), "table"):
            table.before_norm = weakly(self._before_norm)
            table.in_backward = weakly(self._show_gradients)
        self.state.stored.start()
        self.reducer.offload(self.planner.modules)
        if self.store.mode == "async":  # Otherwise that is for the next step sync to find out.
            self._sync.edits.settle(self.registry.plan)

    def add_group(self, group: dict[str, Any]) -> bool:
        """Collective. True if it made keys, which otherwise wait until many can share the calls."""
        self._require_open()
        if self.store.mode == "async":
            self._sync.refuse_async_edits(self.planner.plan())
        self.wrapped.add_group(group)
        try:
            slots = self.planner.add(self.wrapped.groups[-1]["params"])
            collectives.broadcast(self.store, {s.name: s.parameter for s in slots if not s.table})
            if urgent := self.store.mode == "async" or any(slot.table for slot in slots):
                self.admit(self.planner.plan().trainable())
        except Error:
            self.wrapped.groups.pop()
            raise
        return urgent

    def close(self) -> None:
        self.is_open = False
        self.reducer.close()

    def _require_open(self) -> None:
        if not self.is_open:
            raise Error(
                "failed_precondition",
                "this optimizer has been closed. Wrap a new one, and load this one's state_dict().",
            )

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. The arguments are those of the wrapped optimizer's `step`."""
        self._require_open()
        closure = kwargs.get("closure", args[0] if args else None)
        if self.wrapped.assigns and (args[1:] or kwargs.keys() - {"closure"}):
            raise Error(
                "invalid_argument", "under shard_optimizer=True, step() takes only a closure."
            )
        loss = None
        if self.wrapped.is_taken_over and closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._stepping = True  # It stays so after Ctrl-C, which may leave half of a step.
        try:
            if self._saving.locked():  # Each side marks itself first, so one sees the other.
                raise _overlap()
            if self.wrapped.is_taken_over:
                self._update(self._announce(Event.STEP))
            else:
                self._agree(self._announce(Event.STEP, callable(closure)))
                if callable(closure) and "closure" in kwargs:
                    kwargs["closure"] = self._synced(closure)
                elif callable(closure):
                    args = (self._synced(closure), *args[1:])
                loss = self.wrapped.step(*args, **kwargs)
            self._sync.edits.settle(self.registry.plan)
            self.reducer.no_sync.forget_graphs()
        except Exception:
            self._stepping = False
            raise
        self._stepping = False
        self.step_number += 1
        if self.admission:
            self.admission.after_step(self)
        return loss

    def _synced(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The wrapped optimizer may call it many times, and at other weights."""

        def synced(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._agree(self._announce(Event.CLOSURE))
            return loss

        return synced

    @torch.no_grad()
    def _agree(self, active: list[int]) -> Update:
        """After it all ranks have the same gradients, clipped, and the same state and weights."""
        update = self._sync.run(active, self.max_grad_norm, with_buffers=not self._join)
        if active != self._everyone:  # Joined ranks have not seen the loop's edits of the weights.
            plan = self.registry.plan
            trained = pick(plan.slots, plan.listed & plan.keyed & ~plan.tables)
            collectives.broadcast(self.store, {s.name: s.parameter for s in trained}, active[0])
        self.grad_norm = None
        if (limit := self.max_grad_norm) is not None:
            own = [each for each in self.planner.unshared if each.grad is not None]
            counted = [each for each in own if id(each) in self.planner.outsiders]
            gradients = get_each(own, "grad"), get_each(counted, "grad")
            self._clipping = True
            try:
                self.grad_norm = update.clip(self.reducer.rounds.averages, limit, *gradients)
            finally:
                self._clipping = False
        return update

    @torch.no_grad()
    def _update(self, active: list[int]) -> None:
        update, rules = self._agree(active), self.wrapped.rules()
        if self.wrapped.assigns:
            return self._assigned.run(self.registry.plan, update, self.planner.fallback)
        updated = update.set_rules(rules)
        if any(self.planner.fallback):
            self.wrapped.step_only(self.planner.fallback)
        self._gather = update.apply(updated, self.reducer.in_forward_order, self.overlap_forward)
        self.state.stored.count_step(self.registry.plan, rules, updated)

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

    def rest(self, also: Iterable[Slot] = ()) -> None:
        """Collective. Leaves no round open, and no state outside the store. `also` get keys."""
        self._sync.flush()
        plan, rules = self.planner.plan(), self.wrapped.rules()
        wanted = plan.trainable() | plan.mask_of(get_each(also, "index"))
        for slot in pick(plan.slots, plan.stateful & ~plan.keyed):  # It may be frozen.
            wanted[slot.index] |= bool(self.state.stored.entry(slot, rules[slot.group]).arrays)
        self.admit(wanted)

    def trained(self) -> list[Slot]:
        """The slots whose keys have its rule."""
        plan = self.planner.plan()
        return pick(plan.slots, plan.stateful & plan.keyed)

    def resume(self, groups: settings.Settings, loaded: list[Slot]) -> None:
        """Collective. Follows a load that has overwritten those slots' keys. Others start anew."""
        settings.assign(self.wrapped.groups, groups)
        self.state.stored.follow_store(loaded)
        self._sync.edits.settle(self.registry.plan)

    def sync_weights(self) -> None:
        """Collective."""
        self._require_open()
        checks.require_sync(self.store, "sync_weights()")
        self._take_weights(0)
        buffers = Buffers(self.store, wanted=True)  # Whatever broadcast_buffers says.
        buffers.follow(self.model)
        buffers.sync_now()

    def _take_weights(self, source: int) -> None:
        self.planner.plan()
        collectives.broadcast(self.store, self.planner.weights, source)
        self.settle_weights()

    def settle_weights(self) -> None:
        """After all of them have been overwritten with what the other ranks have."""
        torch.autograd.graph.increment_version(list(self.planner.weights.values()))
        self._sync.edits.settle(self.registry.plan)

    @contextmanager
    def join(self) -> Iterator[None]:
        self._require_open()
        if self._join or not collectives.are_in_step(self.store):
            yield
            return
        if self.admission:
            raise Error(
                "unimplemented",
                "join() does not go with min_workers. A rank that has run out of batches can close "
                "its store, and the others go on.",
            )
        with ExitStack() as stack:
            stack.callback(setattr, self, "_join", None)
            stack.callback(setattr, self.reducer, "announce", None)
            self.reducer.announce, self._buffers_are_due = self._announce, True
            if len(self.reducer.buffers.status()):
                hook = BeforeTrainingPass(self._before_forward)
                stack.enter_context(self.model.register_forward_pre_hook(hook, prepend=True))
            self._join = stack.enter_context(Join.entered(self.store, self))
            yield

    def _announce(self, event: Event, has_closure: bool = False) -> list[int]:
        """Returns the ranks that still have batches."""
        if not self._join:
            return self._everyone
        self._buffers_are_due = event != Event.FORWARD
        return self._join.announce(self, event, [*self._settings(), has_closure])

    def _before_forward(self) -> None:
        if self._buffers_are_due:
            self.reducer.buffers.sync_now(self._announce(Event.FORWARD)[-1])

    def follow(self, event: Event, announced: Any, active: list[int]) -> None:
        """With `rejoin`, this makes a Replica a member of a Join."""
        groups, self.max_grad_norm, has_closure = announced
        settings.assign(self.wrapped.groups, groups)
        set_each(self.model.parameters(), "grad", itertools.repeat(None))
        if event == Event.FORWARD:
            self.reducer.buffers.sync_now(active[-1])
        elif event == Event.BACKWARD:
            self.reducer.finish(active)
        elif self.wrapped.is_taken_over:
            self._update(active)
        else:
            self._agree(active)
            if event == Event.STEP and (join := self._join):
                self.wrapped.step(*[lambda: join.follow(until=Event.CLOSURE)] * has_closure)

    def rejoin(self, source: int) -> None:
        heard = collectives.gather_json(self.store, "join", [*self._settings(), self.step_number])
        groups, self.max_grad_norm, self.step_number = heard[source]
        settings.assign(self.wrapped.groups, groups)
        if self.store.rank != source:  # What it was sent for the others' steps.
            set_each(self.model.parameters(), "grad", itertools.repeat(None))
        self._take_weights(source)  # Always, since an edit through .data leaves no trace.
        self.reducer.buffers.sync_now(source)

    def _settings(self) -> list[Any]:
        return [settings.read(self.wrapped.groups), self.max_grad_norm]


def _overlap() -> Error:
    return Error(
        "failed_precondition",
        "a save or load is under way, and this call would mix two moments of the run in it. Call "
        "save and load from the training loop; in a signal handler or a thread, only set a flag.",
    )
