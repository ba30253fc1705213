"""One parameter's state, between torch.optim's format and the store's arrays."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradkv._errors import Error
from gradkv.torch._params.masks import pick
from gradkv.torch._params.plan import Slot
from gradkv.torch._wrapped import Rule

ARRAYS = ("squares", "momentum", "extra", "master")

_ADAM = {"step": "step", "momentum": "exp_avg", "squares": "exp_avg_sq", "extra": "max_exp_avg_sq"}
_RMSPROP = {"squares": "square_avg", "momentum": "momentum_buffer", "extra": "grad_avg"}
NAMES = {
    "SGD": {"momentum": "momentum_buffer"},
    "RMSProp": {"step": "step"} | _RMSPROP,
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "mxnet.Adam": _ADAM,
    "AdaGrad": {"step": "step", "squares": "sum"},
}


class Entry(NamedTuple):
    steps: int
    arrays: dict[str, Any]  # Tensors, or None where rank 0 alone needs to have one.


def arrays_in_use(rule: Rule) -> list[bool]:
    """Which of ARRAYS a step writes, if the key has 16 bits."""
    options = vars(rule)
    return [
        rule._rule != "SGD",
        "betas" in options or bool(options.get("momentum")),
        bool(options.get("amsgrad") or options.get("centered")),
        rule.master_weights,
    ]


def from_torch(rule: Rule, slot: Slot, state: object) -> Entry:
    """Raises unless `state` is what torch.optim keeps for that parameter under `rule`."""
    if not isinstance(state, Mapping):
        raise mismatch(f'the state of "{slot.name}" is a {type(state).__name__}, not a dict')
    if not state or is_initial(rule, state):
        return Entry(0, {})
    names = NAMES[rule._rule]
    arrays = {array: state[name] for array, name in names.items() if state.get(name) is not None}
    needed = ["step", *pick(ARRAYS[:3], np.array(arrays_in_use(rule)[:3]))] * ("step" in names)
    for missing in [names[array] for array in needed if array not in arrays]:
        raise mismatch(f'the state of "{slot.name}" has no "{missing}"')
    if not _is_count(steps := arrays.pop("step", len(arrays))):  # SGD's is past its first or not.
        raise mismatch(f'"step" of "{slot.name}" is {steps!r}, not a count')
    for array, value in arrays.items():
        check_array(
            f'"{names[array]}" of "{slot.name}"', shape_of(slot, array, rule.row_wise), value
        )
    return Entry(int(steps), arrays)


def shape_of(slot: Slot, array: str, row_wise: bool) -> torch.Size:
    return torch.Size([slot.shape[0], 1]) if row_wise and array == "squares" else slot.shape


def check_array(label: str, shape: torch.Size, value: object) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
        raise mismatch(f"{label} is not a tensor of floating-point values")
    if value.shape != shape:
        raise mismatch(f"{label} has shape {list(value.shape)}, not {list(shape)}")


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.float32, copy=True)


def is_initial(rule: Rule, state: Mapping[str, Any]) -> bool:
    """Whether it is what Adagrad fills its state with at construction."""
    sums = state.get("sum") if rule._rule == "AdaGrad" else None
    if not isinstance(sums, Tensor) or not _is_count(state.get("step")) or state["step"] != 0:
        return False
    return bool((sums == rule.initial_accumulator_value).all())


def mismatch(problem: str) -> Error:
    return Error(
        "invalid_argument",
        f"the optimizer's state does not fit: {problem}. Give it the state of the same kind of "
        "optimizer, with the same parameters in the same groups.",
    )


def _is_count(value: Any) -> bool:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return isinstance(value, numbers.Real) and 0 <= float(value) < 2**63 and value % 1 == 0
