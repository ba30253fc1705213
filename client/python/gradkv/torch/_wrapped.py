"""Holds the wrapped optimizer, which keeps the groups but may no longer act by itself.

It still takes the steps that the store has no rule for, and keeps the state of those.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradkv._errors import Error

HOOKS = tuple(
    f"_optimizer_{call}_{when}_hooks"
    for call in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)

_retired: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class Wrapped:
    """Its own calls run no hooks, because the DistributedOptimizer shares them and runs them."""

    def __init__(self, optimizer: torch.optim.Optimizer, has_rule: bool) -> None:
        self.optimizer = optimizer
        self.has_rule = has_rule
        self._state = optimizer.state  # With a rule, the attribute becomes a view of all state.
        for name in HOOKS:
            vars(optimizer).setdefault(name, OrderedDict())

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[Tensor, Any]:
        """Of the parameters that it steps itself."""
        return self._state if self.has_rule else self.optimizer.state

    def retire(self, wrapper: torch.optim.Optimizer) -> None:
        """Sends its users to `wrapper`, without keeping that alive."""
        attributes = vars(self.optimizer)
        if self.has_rule:
            attributes["state"] = wrapper.state
        attributes["state_dict"] = forwarder(wrapper.state_dict)
        attributes["load_state_dict"] = forwarder(wrapper.load_state_dict)
        self.optimizer.register_step_pre_hook(_refuse_direct_step)
        _retired.add(self.optimizer)

    def step(self, parameters: list[list[Tensor]], closure: Callable[[], Any] | None) -> None:
        """If the store has a rule for the rest, it steps only these of each group."""
        if not self.has_rule:
            with self._acting():
                self.optimizer.step(*([closure] if closure else []))
            return
        pairs = zip(self.groups, parameters, strict=True)
        with self._acting(param_groups=[group | {"params": own} for group, own in pairs]):
            self.optimizer.step()

    def pack(self, state: Mapping[Tensor, Any] | None = None) -> dict[str, Any]:
        """Its `state_dict`, with `state` in place of its own if that is given."""
        with self._acting(**({} if state is None else {"state": state})):
            return type(self.optimizer).state_dict(self.optimizer)

    def load(self, state_dict: dict[str, Any]) -> None:
        with self._acting():
            type(self.optimizer).load_state_dict(self.optimizer, state_dict)
            self._state = self.optimizer.state

    @contextmanager
    def _acting(self, **overrides: object) -> Iterator[None]:
        lent: dict[str, object] = {name: OrderedDict() for name in HOOKS}
        if self.has_rule:
            lent["state"] = self._state
        lent |= overrides
        attributes = vars(self.optimizer)
        before = {name: attributes[name] for name in lent}
        attributes.update(lent)
        try:
            yield
        finally:
            attributes.update(before)


def is_retired(optimizer: torch.optim.Optimizer) -> bool:
    return optimizer in _retired


def forwarder(method: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `method` for as long as its object lives."""
    reference = weakref.WeakMethod(method)

    def forward(*arguments: Any, **options: Any) -> Any:
        if (alive := reference()) is None:
            raise Error(
                "failed_precondition",
                "this optimizer's state went with the DistributedOptimizer that wrapped it. Keep "
                "that one, and save its state_dict().",
            )
        return alive(*arguments, **options)

    return forward


def _refuse_direct_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if is_retired(optimizer):  # Its wrapper runs the same hooks.
        raise Error(
            "failed_precondition",
            "the wrapped optimizer would step on this rank's gradient alone. Call step() on the "
            "DistributedOptimizer.",
        )
