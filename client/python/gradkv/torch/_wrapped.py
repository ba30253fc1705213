"""The wrapped optimizer, which keeps the groups and the state.

It also takes the steps that the store has no rule for: on one rank for an *assigned* parameter, and
on every rank for a *fallback* one.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, optim

from gradkv.torch._embedding.row_wise import RowWiseAdagrad

Rule = SimpleNamespace  # One of gradkv's, unchecked: a schedule may end just below zero.


def _pair(values: Any) -> tuple[float, float]:
    return float(values[0]), float(values[1])


# Each option comes with its conversion, because PyTorch lets numbers be tensors.
_Options = dict[str, Callable[[Any], Any]]
_INITIAL = "initial_accumulator_value"
_COMMON: _Options = {"lr": float, "weight_decay": float, "maximize": bool}
_SQUARES = _COMMON | {"eps": float}
_ADAM = _SQUARES | {"betas": _pair, "amsgrad": bool, "decoupled_weight_decay": bool}
_RULES: dict[type, tuple[str, _Options]] = {
    optim.SGD: ("SGD", _COMMON | {"momentum": float, "dampening": float, "nesterov": bool}),
    optim.RMSprop: ("RMSProp", _SQUARES | {"alpha": float, "momentum": float, "centered": bool}),
    optim.Adam: ("Adam", _ADAM),
    optim.AdamW: ("AdamW", _ADAM),
    optim.Adagrad: ("AdaGrad", _SQUARES | {"lr_decay": float, _INITIAL: float}),
}
_SPARSE_ADAM = "mxnet.Adam"  # It adds eps before the correction of the bias, as SparseAdam does.
_RULES[optim.SparseAdam] = (
    _SPARSE_ADAM,
    {"lr": float, "eps": float, "betas": _pair, "maximize": bool},
)
_RULES[RowWiseAdagrad] = _RULES[optim.Adagrad]


def _kind_of(optimizer: torch.optim.Optimizer) -> type:
    kind = type(optimizer)
    is_torchrecs = (
        f"{kind.__module__}.{kind.__name__}" == "torchrec.optim.rowwise_adagrad.RowWiseAdagrad"
    )
    return RowWiseAdagrad if is_torchrecs else kind


# These treat each parameter by itself, and count their steps in its state.
_SEPARABLE = ("Adadelta", "Adafactor", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "Rprop")

_KERNEL_CHOICES = {"foreach", "fused", "capturable"}  # They change no result.


def _has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    step = vars(optimizer).get("step")
    return not step or hasattr(step, "_wrapped_by_lr_sched")


def _is_separable(optimizer: torch.optim.Optimizer) -> bool:
    name = type(optimizer).__name__
    is_torchs = name in _SEPARABLE and type(optimizer) is getattr(optim, name, None)
    return is_torchs and not optimizer.defaults.get("differentiable")


def has_rule(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass, a patched `step` or an option that the store does not know may do anything."""
    if _kind_of(optimizer) not in _RULES or not _has_own_step(optimizer):
        return False
    unknown = optimizer.defaults.keys() - _RULES[_kind_of(optimizer)][1].keys() - _KERNEL_CHOICES
    return not any(optimizer.defaults[option] for option in unknown)


HOOKS = tuple(
    f"_optimizer_{call}_{when}_hooks"
    for call in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)


class Wrapped:
    """Its own calls run no hooks, because the DistributedOptimizer shares them and runs them."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        master_weights: bool,
        state_dtype: str,
        shard: bool | None,
    ) -> None:
        self._reference = weakref.ref(optimizer)  # The optimizer holds this, through its methods.
        self.has_rule = shard is not False and has_rule(optimizer)
        self.leaves_rule_unused = shard is False and has_rule(optimizer)
        self.may_step_often = self.has_rule or _is_separable(optimizer)  # For one step.
        wanted = self.may_step_often if shard is None else shard
        self.assigns = wanted and not self.has_rule
        self.has_own_step = _has_own_step(optimizer)
        self.state_dtype = state_dtype
        self._kind = _kind_of(optimizer)
        self.is_row_wise = self._kind is RowWiseAdagrad
        self.is_for_tables = self.is_row_wise or self._kind is optim.SparseAdam  # Its rule is.
        self.master_weights = master_weights
        self.name = type(optimizer).__qualname__
        # One that has no rule answers for itself, when it steps.
        self.takes_sparse = (
            not self.has_rule or self.is_for_tables or self.name in ("SGD", "Adagrad")
        )
        for name in HOOKS:
            vars(optimizer).setdefault(name, OrderedDict())

    @property
    def optimizer(self) -> Any:
        return self._reference()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups  # type: ignore[no-any-return]

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.optimizer.state  # type: ignore[no-any-return]

    @property
    def is_taken_over(self) -> bool:
        """Whether its own `step` would be wrong."""
        return self.has_rule or self.assigns

    def cost_of(self, parameter: Tensor) -> int:
        """The work of an assigned parameter's step, and otherwise 0."""
        if self.assigns and self.name == "Muon" and parameter.dim() == 2:
            short, long = sorted(parameter.shape)
            return short * short * (2 * long + short)  # Three matrix products.
        return parameter.numel() * self.assigns

    def rule_for(self, group: dict[str, Any]) -> Rule:
        """The rule that gives `group`'s next step."""
        name, options = _RULES[self._kind]
        values = {option: convert(group.get(option, False)) for option, convert in options.items()}
        if "decoupled_weight_decay" in group and "betas" in values:  # An option since PyTorch 2.7.
            name = "AdamW" if values["decoupled_weight_decay"] else "Adam"
        elif name == "SGD" and not values["momentum"]:
            values["nesterov"] = False  # A group may turn off the momentum alone.
        elif name == "AdaGrad":  # PyTorch ignores a group's own value.
            values[_INITIAL] = float(self.optimizer.defaults[_INITIAL])
        terms = {"rescale_grad": 1.0, "clip_gradient": None, "master_weights": self.master_weights}
        if name == _SPARSE_ADAM:
            values |= {"weight_decay": 0.0, "correct_bias": True}
            terms["rescale_grad"] = -1.0 if values["maximize"] else 1.0
        terms["row_wise"] = self.is_row_wise
        return Rule(_rule=name, state_dtype=self.state_dtype, **terms, **values)

    def missing_options(self, group: dict[str, Any]) -> list[str]:
        """The numbers that a group of this optimizer has had in every release of PyTorch."""
        options = _RULES[self._kind][1].items()
        return [name for name, convert in options if convert is not bool and name not in group]

    def rules(self) -> list[Rule]:
        """By group. Empty if the store has none for this optimizer."""
        return list(map(self.rule_for, self.groups)) if self.has_rule else []

    def step(self, *args: Any, **kwargs: Any) -> Any:
        with self._acting():
            return self.optimizer.step(*args, **kwargs)

    def step_only(self, parameters: list[list[Tensor]]) -> None:
        """For those of each group."""
        with ExitStack() as stack:
            for group, own in zip(self.groups, parameters, strict=True):
                stack.callback(group.update, params=group["params"])
                group["params"] = own
            # Another class may count the steps in its groups, so it sees them all on every rank.
            groups = [each for each in self.groups if each["params"] or not self.may_step_often]
            with self._acting(param_groups=groups):
                type(self.optimizer).step(self.optimizer)

    def add_group(self, group: dict[str, Any]) -> None:
        type(self.optimizer).add_param_group(self.optimizer, group)

    def pack(self) -> dict[str, Any]:
        with self._acting():
            return type(self.optimizer).state_dict(self.optimizer)  # type: ignore[no-any-return]

    def load(self, state_dict: dict[str, Any]) -> None:
        with self._acting():
            type(self.optimizer).load_state_dict(self.optimizer, state_dict)

    @contextmanager
    def _acting(self, **overrides: object) -> Iterator[None]:
        own = {name: OrderedDict[int, Any]() for name in HOOKS} | overrides
        shared: Any = {f"_global_optimizer_{when}_hooks": {} for when in ("pre", "post")}
        with ExitStack() as stack:
            for holder, lent in [
                (self.optimizer, own),
                (sys.modules["torch.optim.optimizer"], shared),
            ]:
                stack.callback(vars(holder).update, {name: vars(holder)[name] for name in lent})
                vars(holder).update(lent)
            yield
