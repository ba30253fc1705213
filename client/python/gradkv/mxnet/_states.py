"""Optimizer state in MXNet's form: for each key, nested tuples of arrays and Nones."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import mxnet as mx

from gradkv._errors import Error
from gradkv.mxnet._arrays import NDArray


def arrays_in(state: Any) -> list[NDArray]:
    if isinstance(state, tuple | list):
        return [array for part in state for array in arrays_in(part)]
    return [] if state is None else [state]


def shaped_like(template: Any, arrays: Iterator[NDArray]) -> Any:
    if isinstance(template, tuple | list):
        return tuple(shaped_like(part, arrays) for part in template)
    return None if template is None else next(arrays)


def read_updater(path: str, optimizer: Any) -> Any:
    """An updater with the file's states, and with the file's optimizer if it has one."""
    with open(path, "rb") as file:
        data = file.read()
    problem = Error(
        "invalid_argument",
        f"{path} holds no optimizer states. Pass a file from save_optimizer_states or save_states.",
    )
    try:
        states = pickle.loads(data)
    except Exception as error:
        raise problem from error
    if isinstance(states, tuple) and len(states) == 2:
        states, optimizer = states
    if not isinstance(states, dict) or not isinstance(optimizer, mx.optimizer.Optimizer):
        raise problem

    # MXNet's device store counts a key's steps under the GPU that owns it.
    counts = optimizer._all_index_update_counts
    for on_device in list(counts.values()):
        for key, count in on_device.items():
            counts[0][key] = max(count, counts[0].get(key, 0))

    updater = mx.optimizer.get_updater(optimizer)
    updater.states = states
    updater.states_synced = dict.fromkeys(states, False)
    return updater
