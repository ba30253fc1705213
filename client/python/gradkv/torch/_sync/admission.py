"""Brings a worker that joins an elastic store up to the members' step.

Members admit it as the first backward pass of a step begins, since only there is it known that
both stand at the same line of the script. The joiner asks once its script first needs the job's
state. It reads the weights from the servers, and takes all else from a member.
"""

import weakref
from contextlib import ExitStack
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._params import history, layout
from gradkv.torch._params.masks import pick
from gradkv.torch._params.plan import Admitted
from gradkv.torch._sync import collectives
from gradkv.torch._sync.join import BeforeTrainingPass
from gradkv.torch._sync.reducer import weakly

if TYPE_CHECKING:
    from gradkv.torch._replica import Replica

_admissions: weakref.WeakKeyDictionary[Store, "Admission"] = weakref.WeakKeyDictionary()


def admission_to(store: Store) -> "Admission | None":
    if store._elastic is None:
        return None
    return _admissions.setdefault(store, Admission(store, store._elastic))


class Admission:
    """One store's, for all of its optimizers."""

    def __init__(self, store: Store, elastic: _core.Elastic) -> None:
        elastic.leave_admission_to_caller()
        self.admitted: list[Admitted] = []
        self._store: Store = weakref.proxy(store)
        self._elastic = elastic
        self._replicas: weakref.WeakValueDictionary[str, Replica] = weakref.WeakValueDictionary()
        self._is_behind = elastic.sits_out
        self._hooks = ExitStack()
        self._opener = ""  # The optimizer that has the first pass of each step,
        self._opened = -1  # and the step at which it last had.
        self._stepped: set[str] = set()  # The optimizers that have stepped since.
        self._buffers: dict[str, Any] = {}  # By optimizer, as the last step left them.
        self._gradients: dict[str, Any] | None = None  # As this step's first pass found them.
        self._watch = ExitStack()

    def add(self, replica: "Replica") -> None:
        self._replicas[replica.namespace] = replica
        for module in replica.model.modules() if self._is_behind else ():
            hook = BeforeTrainingPass(self.catch_up)
            self._hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))

    def require_shared_scaler(self) -> None:
        shared = [each for replica in self._replicas.values() for each in replica.shared]
        if not any(isinstance(each, torch.amp.GradScaler) for each in shared):
            raise Error(
                "failed_precondition",
                "under min_workers a GradScaler must be shared, or a worker that joins would give "
                "gradients of another scale. Call optimizer.share_with_joiners(scaler) before the "
                "training loop.",
            )

    def after_step(self, stepped: "Replica") -> None:
        if stepped.namespace in self._stepped:  # The script has left the opener, at least for now.
            self._opener, self._opened = stepped.namespace, -1
        self._stepped.add(stepped.namespace)
        # By the time that a joiner is admitted, the members' forward pass has changed them.
        self._buffers, self._gradients = {}, None
        self._watch.close()
        for namespace, replica in self._replicas.items() if self._elastic.wants_admission else ():
            buffers = dict(replica.model.named_buffers())
            copies = collectives.on_host(buffers.values())
            self._buffers[namespace] = dict(zip(buffers, copies, strict=True))
            for weight in filter(attrgetter("requires_grad"), replica.planner.weights.values()):
                hook = weight.register_hook(weakly(self._note_gradients))  # type: ignore[no-untyped-call]
                self._watch.enter_context(hook)

    @torch.no_grad()
    def _note_gradients(self, _: object = None) -> None:
        """A joiner must hold what the members have not zeroed, or it would dilute that."""
        if self._gradients is None:
            self._gradients = {n: _retained(r) for n, r in self._replicas.items()}

    def before_pass(self, replica: "Replica") -> None:
        if self._is_behind:
            raise Error(
                "failed_precondition",
                "this worker joins a running job, and has made a pass at its own weights. Read "
                "optimizer.step_number before the training loop.",
            )
        self._opener = self._opener or replica.namespace
        if replica.namespace != self._opener or self._opened == replica.step_number:
            return
        self._opened, self._stepped = replica.step_number, set()
        if self._elastic.sits_out:
            self._elastic.set_sits_out(False)
        elif self._buffers and (joiners := self._elastic.admit()):
            self._hand_over(joiners)

    def catch_up(self) -> None:
        if self._is_behind:
            try:
                self._hand_over(self._elastic.admit())
            except BaseException:
                self._store._abandon()  # Or the members would wait for it.
                raise
            self._elastic.set_sits_out(True)
            self._is_behind = False
            self._hooks.close()

    @torch.no_grad()
    def _hand_over(self, joiners: list[int]) -> None:
        store, replicas = self._store, {n: r for n, r in self._replicas.items() if r.is_open}
        elders = [rank for rank in store.members if rank not in joiners]

        def describe() -> object:
            described = {n: history.describe(r) for n, r in replicas.items()}
            self._note_gradients()
            before = {
                n: (self._buffers.get(n, {}), (self._gradients or {}).get(n, {})) for n in replicas
            }
            summaries = {n: _summary(r, before[n]) for n, r in replicas.items()}
            return self._opener, self.admitted, described, summaries

        self._opener, admitted, described, summaries = collectives.from_first(
            store, elders, describe
        )
        if self._is_behind:
            self._elastic.set_sits_out(True)
            history.replay(replicas, described, admitted[len(self.admitted) :])
            self._elastic.set_sits_out(False)
        lacking = [
            (namespace, name)
            for namespace, replica in (replicas.items() if self._is_behind else ())
            for name in _follow(replica, *summaries[namespace])
        ]
        heard = collectives.gather_json(store, "joining", lacking)
        if wanted := sorted({(namespace, name) for each in heard for namespace, name in each}):
            weights = [replicas[namespace].planner.weights[name] for namespace, name in wanted]
            theirs = collectives.from_first(store, elders, lambda: collectives.on_host(weights))
            for mine, copy in zip(weights, theirs, strict=True) if self._is_behind else ():
                layout.overwrite(mine, copy)
        for replica in replicas.values() if self._is_behind else ():
            replica.settle_weights()


def _retained(replica: "Replica") -> dict[str, Tensor]:
    gradients = {name: weight.grad for name, weight in replica.planner.weights.items()}
    kept = {
        name: each
        for name, each in gradients.items()
        if each is not None and (each.is_sparse or each.norm(1) != 0)
    }
    return dict(zip(kept, collectives.on_host(kept.values()), strict=True))


def _summary(replica: "Replica", before: Any) -> tuple[Any, ...]:
    state, shared = replica.state.for_joiner(), [each.state_dict() for each in replica.shared]
    return replica.step_number, replica.max_grad_norm, state, shared, before, _digests(replica)


def _follow(
    replica: "Replica", step: int, limit: Any, state: Any, shared: Any, before: Any, digests: Any
) -> list[str]:
    """Returns the weights that still differ: frozen, edited, or not updated by the servers."""
    plan, (buffers, gradients) = replica.planner.plan(), before
    for name, weight in replica.planner.weights.items():
        theirs = gradients.get(name)
        weight.grad = None if theirs is None else theirs.to(weight.device)
    replica.step_number, replica.max_grad_norm = step, limit
    if len(shared) != len(replica.shared):
        raise Error(
            "failed_precondition",
            "this worker has passed other objects to share_with_joiners() than the job that it "
            "joins. Call that before reading step_number.",
        )
    for each, theirs in zip(replica.shared, shared, strict=True):
        each.load_state_dict(theirs)
    replica.state.take_over(*state)
    for name, buffer in replica.model.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:  # Otherwise it is a cache.
            layout.overwrite(buffer, buffers[name])
    if (stored := plan.stored & plan.keyed).any():
        with plan.staged.writable() as weights:
            replica.store.pull(pick(plan.keys, stored), [w.data for w in pick(weights, stored)])
    return [name for name, mine in _digests(replica).items() if digests[name] != mine]


def _digests(replica: "Replica") -> dict[str, int]:
    weights = replica.planner.weights
    return dict(zip(weights, collectives.digests(list(weights.values())).tolist(), strict=True))
