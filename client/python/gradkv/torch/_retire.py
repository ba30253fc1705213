"""Leaves the wrapped optimizer only its groups: it would step alone, and save no state."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any, NoReturn

import torch

from gradkv._errors import Error


def refuse_state(*_: object) -> NoReturn:
    raise Error(
        "unimplemented",
        "the optimizer's state is in the store, and state, state_dict() and load_state_dict() "
        "cannot reach it. Save model.state_dict() and resume with a new optimizer, or train with "
        "DistributedDataParallel if the state must survive.",
    )


class _NoState(MutableMapping[Any, Any]):
    """An empty dict would pass for a checkpoint, and clearing it for a reset."""

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = __reduce_ex__ = refuse_state


def retire(optimizer: torch.optim.Optimizer) -> None:
    vars(optimizer)["state"] = _NoState()
    optimizer.register_step_pre_hook(_refuse_direct_step)
    optimizer.register_load_state_dict_pre_hook(refuse_state)


def is_retired(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(vars(optimizer).get("state"), _NoState)


def _refuse_direct_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if is_retired(optimizer):  # Its wrapper runs the same hooks.
        raise Error(
            "failed_precondition",
            "the wrapped optimizer would step on this rank's gradient alone. Call step() on the "
            "DistributedOptimizer.",
        )
