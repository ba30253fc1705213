"""Translates a torch.optim parameter group into the store's update rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import gradkv
from gradkv._errors import Error
from gradkv._optimizers import Optimizer as Rule
from gradkv.torch._wrapped import is_retired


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


def has_rule(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) in _RULES  # A subclass may compute anything.


def takes_sparse_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """An optimizer that has no rule answers for itself, when it steps."""
    return not has_rule(optimizer) or type(optimizer) in (torch.optim.SGD, torch.optim.Adagrad)


def name_of(optimizer: torch.optim.Optimizer) -> str:
    return type(optimizer).__qualname__


def check_optimizer(optimizer: object) -> None:
    """Refuses an optimizer whose steps would not be those that it takes under DDP."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Error(
            "invalid_argument",
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}. Pass one "
            "such as torch.optim.AdamW(model.parameters()).",
        )
    if is_retired(optimizer):
        raise Error(
            "invalid_argument",
            "this optimizer has been wrapped before. Wrap a new optimizer, and load the old "
            "one's state_dict() into it.",
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise Error(
            "unimplemented",
            "LBFGS calls its closure many times, and goes by each rank's own loss. Use another "
            "optimizer, or DistributedDataParallel with a closure that averages the loss.",
        )
    if has_rule(optimizer):
        known = {*_RULES[type(optimizer)][1], *_KERNEL_CHOICES, *_REFUSED}
        for option in sorted(optimizer.defaults.keys() - known):
            if optimizer.defaults[option]:
                raise Error(
                    "unimplemented",
                    f"the store does not know {name_of(optimizer)}'s option {option}=. Leave it "
                    "off, or wrap a subclass of the optimizer, which takes its own steps.",
                )


def check_group(group: dict[str, Any]) -> None:
    for option, reason in _REFUSED.items():
        if group.get(option):
            raise Error("unimplemented", f"{option}=True is not supported: {reason}. Leave it off.")


def rule_for(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], scale: float, master_weights: bool
) -> Rule:
    """The rule that gives `group`'s next step from `scale` times the store's sum."""
    kind = type(optimizer)
    rule, options = _RULES[kind]
    values = {name: convert(group[name]) for name, convert in options.items() if name in group}
    if kind is torch.optim.AdamW:
        values.setdefault("decoupled_weight_decay", True)  # An option only since PyTorch 2.7.
    elif kind is torch.optim.SGD and not values["momentum"]:
        values["nesterov"] = False  # A group may turn off the momentum alone.
    elif kind is torch.optim.Adagrad:  # PyTorch ignores a group's own value.
        values["initial_accumulator_value"] = float(optimizer.defaults["initial_accumulator_value"])
    values |= {"rescale_grad": scale, "master_weights": master_weights}
    return rule(**values)


def missing_options(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> list[str]:
    """The numbers that a group of this optimizer has had in every release of PyTorch."""
    options = _RULES[type(optimizer)][1]
    return [name for name, convert in options.items() if convert is not bool and name not in group]


def is_decoupled(rule: Rule) -> bool:
    return isinstance(rule, gradkv.Adam) and rule.decoupled_weight_decay


def decay_refusal(name: str, rule: Rule) -> Error:
    """To the store Adam and AdamW are two rules, and one cannot take over the other's state."""
    return Error(
        "unimplemented",
        f'decoupled_weight_decay has changed for "{name}", and the store cannot carry the state '
        f"across that. Set it back to {not is_decoupled(rule)}, or wrap a new optimizer.",
    )
