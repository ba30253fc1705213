"""Translates a torch.optim parameter group into the store's update rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import gradkv
from gradkv._errors import Error
from gradkv._optimizers import Optimizer as Rule
from gradkv.torch._retire import is_retired


def _pair(values: Any) -> tuple[float, float]:
    return float(values[0]), float(values[1])


# Each option comes with its conversion, because PyTorch lets numbers be tensors.
_Options = dict[str, Callable[[Any], Any]]
_COMMON: _Options = {"lr": float, "weight_decay": float, "maximize": bool}
_ADAM: _Options = _COMMON | {
    "betas": _pair,
    "eps": float,
    "amsgrad": bool,
    "decoupled_weight_decay": bool,
}
_RULES: dict[type[torch.optim.Optimizer], tuple[type[Rule], _Options]] = {
    torch.optim.SGD: (
        gradkv.SGD,
        _COMMON | {"momentum": float, "dampening": float, "nesterov": bool},
    ),
    torch.optim.RMSprop: (
        gradkv.RMSProp,
        _COMMON | {"alpha": float, "eps": float, "momentum": float, "centered": bool},
    ),
    torch.optim.Adam: (gradkv.Adam, _ADAM),
    torch.optim.AdamW: (gradkv.Adam, _ADAM),
    torch.optim.Adagrad: (
        gradkv.AdaGrad,
        _COMMON | {"lr_decay": float, "eps": float, "initial_accumulator_value": float},
    ),
}

_KERNEL_CHOICES = ("foreach", "fused")  # They change no result.
_REFUSED = {
    "differentiable": "autograd cannot follow an update that runs in the store",
    "capturable": "a CUDA graph cannot capture a wait for other workers",
}


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Refuses an optimizer whose next steps the store could not reproduce."""
    kind = type(optimizer)
    if kind not in _RULES:  # A subclass may compute anything.
        raise Error(
            "unimplemented",
            f"the store has no rule for {kind.__module__}.{kind.__qualname__}. Use torch.optim's "
            "own SGD, RMSprop, Adam, AdamW or Adagrad, or train with DistributedDataParallel.",
        )
    if is_retired(optimizer):
        raise Error(
            "invalid_argument",
            "this optimizer has been wrapped before, and its state stayed in that store. Wrap a "
            "new optimizer.",
        )
    known = {*_RULES[kind][1], *_KERNEL_CHOICES, *_REFUSED}
    for option in sorted(optimizer.defaults.keys() - known):
        if optimizer.defaults[option]:
            raise Error(
                "unimplemented",
                f"the store does not know {kind.__name__}'s option {option}=. Leave it off, or "
                "train with DistributedDataParallel.",
            )
    if not all(_is_untouched(optimizer, state) for state in optimizer.state.values()):
        raise Error(
            "unimplemented",
            f"this {kind.__name__} already has state, from a step or a checkpoint, and the store "
            "cannot take it over. Wrap a new optimizer.",
        )


def _is_untouched(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> bool:
    if state and type(optimizer) is torch.optim.Adagrad:  # It fills its state at construction.
        initial = optimizer.defaults["initial_accumulator_value"]
        return bool(state["step"] == 0 and (state["sum"] == initial).all())
    return not state


def rule_for(optimizer: torch.optim.Optimizer, group: dict[str, Any], num_workers: int) -> Rule:
    """The rule that gives `group`'s next step from the sum of the workers' gradients."""
    for option, reason in _REFUSED.items():
        if group.get(option):
            raise Error("unimplemented", f"{option}=True is not supported: {reason}. Leave it off.")

    kind = type(optimizer)
    rule, options = _RULES[kind]
    values = {name: convert(group[name]) for name, convert in options.items() if name in group}
    if kind is torch.optim.AdamW:
        values.setdefault("decoupled_weight_decay", True)  # An option only since PyTorch 2.7.
    elif kind is torch.optim.SGD and not values["momentum"]:
        values["nesterov"] = False  # A group may turn off the momentum alone.
    elif kind is torch.optim.Adagrad:  # PyTorch ignores a group's own value.
        values["initial_accumulator_value"] = float(optimizer.defaults["initial_accumulator_value"])
    values["rescale_grad"] = 1 / num_workers
    return rule(**values)


def check_same_rule(name: str, first: Rule | None, rule: Rule) -> None:
    """To the store Adam and AdamW are two rules, and one cannot take over the other's state."""
    if (
        isinstance(first, gradkv.Adam)
        and isinstance(rule, gradkv.Adam)
        and first.decoupled_weight_decay != rule.decoupled_weight_decay
    ):
        raise Error(
            "unimplemented",
            f'decoupled_weight_decay has changed for "{name}", and the store cannot carry the '
            f"state across that. Set it back to {first.decoupled_weight_decay}, or wrap a new "
            "optimizer, which starts without state.",
        )
