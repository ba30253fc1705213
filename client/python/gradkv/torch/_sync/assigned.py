"""The step of an optimizer whose parameters are assigned to one rank each.

In each wave a rank fetches its parameters' averages and state, and has the wrapped optimizer step
copies of their weights. Then it overwrites their keys, and every rank gets the new weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._checkpoint import tree
from gradkv.torch._checkpoint.assigned_state import AssignedState
from gradkv.torch._params import layout
from gradkv.torch._params.assignment import Wave
from gradkv.torch._params.masks import pick, take
from gradkv.torch._params.plan import Plan, Slot
from gradkv.torch._sync import collectives
from gradkv.torch._sync.averages import Averages
from gradkv.torch._sync.update import Update
from gradkv.torch._wrapped import Wrapped


class AssignedStep:
    def __init__(
        self, store: Store, wrapped: Wrapped, state: AssignedState, averages: Averages
    ) -> None:
        self._store = store
        self._wrapped = wrapped
        self._state = state
        self._averages = averages

    def run(self, plan: Plan, update: Update, replicated: list[list[Tensor]]) -> None:
        """Collective. Every rank steps the `replicated` parameters of each group."""
        due = update.with_gradient()
        for parameter in pick(plan.parameters, due & plan.assigned):  # In one order on all ranks.
            self._wrapped.state.setdefault(parameter, {})
        waves = [{i: rank for i, rank in wave.items() if due[i]} for wave in plan.waves]
        if not self._wrapped.may_step_often:
            waves = [{i: rank for wave in waves for i, rank in wave.items()}]
        waves = list(filter(None, waves)) or [{}]
        for wave in waves:
            weights = self._step(
                plan, update, wave, [each * (wave is waves[0]) for each in replicated]
            )
            if wave:
                self._spread(plan, list(wave), weights, is_last=wave is waves[-1])
        self._averages.copies.clear()

    def _step(
        self, plan: Plan, update: Update, wave: Wave, groups: list[list[Tensor]]
    ) -> dict[int, Tensor]:
        """Returns the new weights that this rank has made."""
        mine = take(plan.slots, [index for index, rank in wave.items() if rank == self._store.rank])
        weights, tensors, failure = dict[int, Tensor](), dict[int, list[Tensor]](), None
        try:
            states = self._state.fetch(mine)
            with ExitStack() as stack:
                for slot in mine:
                    gradient = update.whole_gradient(slot.index, self._averages)
                    stack.enter_context(self._on_copies(slot, gradient, states[slot.parameter]))
                    groups[slot.group].append(slot.parameter)
                self._wrapped.step_only(groups)
                weights = {slot.index: slot.parameter.data for slot in mine}
                stepped = {slot.index: self._wrapped.state[slot.parameter] for slot in mine}
            said: Any = [
                (i, tree.outline(s, tensors.setdefault(i, []))) for i, s in stepped.items()
            ]
            if not self._wrapped.may_step_often:
                _refuse_aliases([*weights.values(), *chain(*tensors.values())])
        except Exception as error:
            failure, said = error, None
        with collectives.expecting_everyone():
            heard = collectives.gather_json(self._store, "step", said)
        if failure:
            raise failure
        if None in heard:
            raise Error(
                "aborted", f"rank {heard.index(None)} failed in step(). Its error says why."
            )
        self._state.publish(dict(pair for each in heard for pair in each), tensors)
        return weights

    @contextmanager
    def _on_copies(self, slot: Slot, gradient: Tensor, state: dict[str, Any]) -> Iterator[None]:
        """A write to a weight that the workers share would leave this one its own copy for good."""
        parameter, states = slot.parameter, self._wrapped.state
        before = parameter.data, parameter.grad, states[parameter]
        parameter.data, parameter.grad, states[parameter] = before[0].clone(), gradient, state
        try:
            yield
        finally:
            parameter.data, parameter.grad, states[parameter] = before

    def _spread(
        self, plan: Plan, indices: list[int], mine: dict[int, Tensor], is_last: bool
    ) -> None:
        """To a trace, a step ends with its one call that blocks."""
        given = dict(zip(mine, plan.flatten(list(mine.values()), list(mine)), strict=True))
        parameters = take(plan.parameters, indices)
        arranged = plan.arrange([each.data for each in parameters], indices)
        with layout.Staged(arranged, device=plan.gpu).writable() as weights:
            keys, values = take(plan.keys, indices), list(map(given.get, indices))
            if handle := self._store._training_step(keys, values, weights, wait=is_last):
                handle.wait()
        torch.autograd.graph.increment_version(parameters)


def _refuse_aliases(tensors: list[Tensor]) -> None:
    if layout.overlapping([each.detach() for each in tensors]):
        raise Error(
            "unimplemented",
            "tensors of this optimizer's state share their memory, with each other or with a "
            "weight, and the store would part them. Leave out shard_optimizer=True.",
        )
