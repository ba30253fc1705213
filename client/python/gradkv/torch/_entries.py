"""One parameter's state, between torch.optim's format and the store's arrays."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gradkv
from gradkv._errors import Error
from gradkv._optimizers import Optimizer as Rule

ARRAYS = ("squares", "momentum", "extra", "master")

_ADAM = {"momentum": "exp_avg", "squares": "exp_avg_sq", "extra": "max_exp_avg_sq"}
_NAMES: dict[type[Rule], dict[str, str]] = {
    gradkv.SGD: {"momentum": "momentum_buffer"},
    gradkv.RMSProp: {"squares": "square_avg", "momentum": "momentum_buffer", "extra": "grad_avg"},
    gradkv.Adam: _ADAM,
    gradkv.AdaGrad: {"squares": "sum"},
}


class Entry(NamedTuple):
    steps: int
    arrays: dict[str, Any]
    """float32 tensors on the host. None where rank 0 alone needs to have one."""


def arrays_in_use(rule: Rule) -> list[bool]:
    """Which of ARRAYS a step writes, if the key has 16 bits."""
    options = vars(rule)
    return [
        not isinstance(rule, gradkv.SGD),
        isinstance(rule, gradkv.Adam) or bool(options.get("momentum")),
        bool(options.get("amsgrad") or options.get("centered")),
        options["master_weights"],
    ]


def to_torch(rule: Rule, entry: Entry) -> dict[str, Tensor]:
    names = _NAMES[type(rule)]
    state = {name: entry.arrays[array] for array, name in names.items() if array in entry.arrays}
    if not state or isinstance(rule, gradkv.SGD):
        return state
    return {"step": torch.tensor(entry.steps, dtype=torch.float32, device="cpu"), **state}


def check(rule: Rule, name: str, shape: torch.Size, state: object) -> None:
    """Raises unless `state` is what torch.optim keeps for such a parameter under `rule`."""
    if not isinstance(state, Mapping):
        raise mismatch(f'the state of "{name}" is a {type(state).__name__}, not a dict')
    if not state:
        return
    names = _NAMES[type(rule)]
    counts = not isinstance(rule, gradkv.SGD)
    if unknown := state.keys() - {*names.values(), *(["step"] * counts)}:
        raise mismatch(f'the state of "{name}" has "{min(map(str, unknown))}", which is unknown')
    if counts:
        in_use = dict(zip(ARRAYS, arrays_in_use(rule), strict=True))
        for needed in ("step", *(each for array, each in names.items() if in_use[array])):
            if state.get(needed) is None:
                raise mismatch(f'the state of "{name}" has no "{needed}"')
        if not _is_count(state["step"]):
            raise mismatch(f'"step" of "{name}" is {state["step"]!r}, not a count')
    for each in names.values():
        if state.get(each) is not None:
            check_array(f'"{each}" of "{name}"', shape, state[each])


def check_array(label: str, shape: torch.Size, value: object) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
        raise mismatch(f"{label} is not a tensor of floating-point values")
    if value.shape != shape:
        raise mismatch(f"{label} has shape {list(value.shape)}, not {list(shape)}")


def from_torch(rule: Rule, state: Mapping[str, Any]) -> Entry:
    """A copy of a state that has been checked. SGD's only needs to be past its first step."""
    arrays = {
        array: on_host(state[name])
        for array, name in _NAMES[type(rule)].items()
        if state.get(name) is not None
    }
    return Entry(int(state.get("step", bool(arrays))), arrays)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.float32, copy=True)


def is_initial(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> bool:
    """Whether it is what Adagrad fills its state with at construction."""
    if not isinstance(optimizer, torch.optim.Adagrad) or state.keys() != {"step", "sum"}:
        return False
    initial = optimizer.defaults["initial_accumulator_value"]
    return bool(state["step"] == 0 and (state["sum"] == initial).all())


def mismatch(problem: str) -> Error:
    return Error(
        "invalid_argument",
        f"the state cannot be loaded: {problem}. Load the state_dict() of the same kind of "
        "optimizer, with the same parameters in the same groups.",
    )


def _is_count(value: Any) -> bool:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return (
        isinstance(value, numbers.Real) and 0 <= float(value) < 2**63 and value == int(float(value))
    )
