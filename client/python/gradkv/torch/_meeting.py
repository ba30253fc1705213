"""All that comes before gradients are exchanged: checks, the vote, loads and new keys.

A rank that finds a fault says so in the vote, so that all raise and nothing changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradkv import _core
from gradkv._errors import Error
from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Store
from gradkv.torch import _edits, _guard, _rules, _samples, _settings, _vote
from gradkv.torch._checkpoint import Checkpoint
from gradkv.torch._keys import Keys
from gradkv.torch._masks import Mask, pick, take
from gradkv.torch._plan import Plan
from gradkv.torch._roster import Roster
from gradkv.torch._vote import Ballot, Counts, Event, Flags, Tally, Vote
from gradkv.torch._wrapped import Wrapped


class Agreement(NamedTuple):
    plan: Plan
    rules: list[Rule]
    """By group. Empty if the store has none for this optimizer."""
    tally: Tally


@dataclass
class Meeting:
    store: Store
    wrapped: Wrapped
    roster: Roster
    tracker: _core.GradientTracker
    vote: Vote
    keys: Keys
    checkpoint: Checkpoint
    edits: _edits.Edits
    rule_for: Callable[[dict[str, Any]], Rule]
    average_grads: bool

    def hold(self, event: Event, active: list[int], max_grad_norm: float | None) -> Agreement:
        """Collective. Ranks that are not `active` have left a join() block."""
        self.vote.resize(len(self.roster.slots))  # A group that was refused has left its slots.
        starts = self.tracker.take_starts() * (self.store.rank in active)
        plan, rules, tally = self._vote(event, starts, max_grad_norm)
        if any(loaded := [ballot.loaded for ballot in tally.ballots]):
            self.checkpoint.spread(loaded)
            if not self.average_grads:  # Writing state is a round, which open ones would hold up.
                self.keys.rounds.reduce(tally, np.zeros_like(plan.stored))
                self.keys.rounds.finish()
            self.start_keys()
            plan, rules, tally = self._vote(event, starts, max_grad_norm)

        _vote.check_agreement(tally)
        if any(edits := [ballot.edits for ballot in tally.ballots]):
            if len(set(take(edits, active))) > 1:  # An edit may have been undone, as for EMA.
                _edits.compare(self.store, plan.weights, active)
            self.settle(plan)
        if (plan.unadmitted | plan.unruled).any():
            self.keys.create(plan, plan.active)
            plan = self.start_keys()
        return Agreement(plan, rules, tally)

    def adjourn(self) -> None:
        """Collective. Ends what `backward` sent, which the next step sends again, and any load."""
        self.vote.resize(len(self.roster.slots))
        counts = np.empty((len(Flags._fields), len(self.roster.slots)), np.int32)
        self.tracker.survey(counts)
        counts[Flags._fields.index("stale")] = 1
        tally = self.vote.cast(Ballot(Event.STEP, loaded=self.checkpoint.loaded), counts)
        if not self.average_grads:
            self.keys.rounds.reduce(tally, np.zeros_like(tally.mine.sent))
            self.keys.rounds.finish()
        if any(loaded := [ballot.loaded for ballot in tally.ballots]):
            self.checkpoint.spread(loaded)
            self.start_keys()

    def rules(self) -> list[Rule]:
        for group in self.wrapped.groups:
            _rules.check_group(group)
        return list(map(self.rule_for, self.wrapped.groups)) if self.wrapped.has_rule else []

    def start_keys(self) -> Plan:
        """Collective. Returns a plan that is up to date."""
        self.roster.forget_plan()
        self.keys.start(self.roster.plan(), self.rules())
        self.roster.forget_plan()
        return self.roster.plan()

    def settle(self, plan: Plan) -> None:
        """Notes that the weights, as they are now, are no edit."""
        is_async = self.store.mode == "async"
        self.edits.settle(plan.parameters if is_async else list(plan.weights.values()))

    def _vote(self, event: Event, starts: int, max_grad_norm: float | None) -> Agreement:
        try:
            plan, counts = self._survey(event)
            if not starts:  # A shadow's gradients are dropped for it.
                counts[Flags._fields.index("dropped")] = 0
            flags = Flags(*(counts > 0))
            has_averages = self.average_grads and event == Event.STEP
            rules = self.rules()
            self._check_decay(plan, rules)
            settings = rules or _settings.read(self.wrapped.groups)
            ballot = Ballot(
                event,
                starts=starts,
                dropped_all=int(flags.dropped.any() and not flags.kept.any()),
                plan=_vote.digest((plan.digest, settings, max_grad_norm)),
                edits=self.find_edits(plan),
                loaded=self.checkpoint.loaded,
                averages=_sample(plan, plan.listed & flags.present) if has_averages else 0,
            )
        except Exception:
            self.vote.cast(Ballot(event, refuses=1))
            raise
        tally = self.vote.cast(ballot, counts)
        _vote.check_intent(tally.ballots)
        return Agreement(plan, rules, tally)

    def _survey(self, event: Event) -> tuple[Plan, Counts]:
        plan = self.roster.plan()
        counts = np.empty((len(Flags._fields), len(plan.slots)), np.int32)
        suspects = self.tracker.survey(counts)
        flags = Flags(*(counts > 0))
        if (flags.present & plan.frozen).any():  # Frozen since its first backward pass.
            self.roster.forget_plan()
            plan = self.roster.plan()

        for slot in take(plan.slots, suspects):
            if plan.active[slot.index] and (gradient := slot.parameter.grad) is not None:
                if gradient.is_sparse != slot.sparse:
                    raise _layout_refusal(slot.name, slot.sparse)
                _guard.check_gradient(slot.name, gradient)
        for slot in pick(plan.slots, plan.tables):
            counts[0, slot.index] = slot.table is not None and slot.table.gradient() is not None
        if self.average_grads and event == Event.STEP:
            unaveraged = plan.gradients(flags.fresh & plan.listed)
            if not all(map(_guard.is_zero, unaveraged)):
                raise Error(
                    "failed_precondition",
                    "the last backward pass failed or ran under no_sync(), so .grad is not the "
                    "average. After a failure, call zero_grad() and repeat the pass. Run each "
                    "step's last pass outside no_sync().",
                )
        return plan, counts

    def _check_decay(self, plan: Plan, rules: list[Rule]) -> None:
        if rules and not self.checkpoint.loaded:
            decoupled = np.array(list(map(_rules.is_decoupled, rules)))[plan.group_of]
            for slot in pick(plan.slots, plan.listed & plan.ruled & (decoupled != plan.decoupled)):
                raise _rules.decay_refusal(slot.name, rules[plan.group_of[slot.index]])

    def find_edits(self, plan: Plan) -> int:
        if self.store.mode == "async":
            for slot in pick(
                plan.slots, plan.stored & plan.keyed & self.edits.find(plan.parameters)
            ):
                raise _edits.async_refusal(slot.name)
        elif self.store.num_workers > 1:
            return self.edits.digest(list(plan.weights.values()))
        return 0


def _sample(plan: Plan, slots: Mask) -> int:
    """The level of the slots' gradients."""
    rows = [gradient.coalesce().values() for gradient in plan.gradients(slots & plan.sparse)]
    return _samples.level(
        plan.gradients(slots & plan.dense) + rows,
        pick(plan.places, slots & plan.dense) + list(map(_samples.places_in, rows)),
    )


def _layout_refusal(name: str, expected_sparse: bool) -> Error:
    if expected_sparse:
        problem = "has a dense gradient, but its embedding has sparse=True. Make it sparse=False"
    else:
        problem = (
            "has a sparse gradient. Compute it with sparse=False, or with an nn.Embedding or "
            "nn.EmbeddingBag that has sparse=True before the optimizer is wrapped"
        )
    return Error("unimplemented", f'"{name}" {problem}.')
