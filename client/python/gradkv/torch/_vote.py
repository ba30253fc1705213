"""Makes sure, before each step, that all ranks are about to take the same one.

Each rank fills its own row of a small table that the store sums, so all see every row and reach
the same verdict. A row says whether the rank refuses the step and how often it began its gradients
anew, and has digests of its plan and of the weights that were edited since the last step. Unedited
weights are not read.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import gradkv
from gradkv._errors import Error
from gradkv._store import Store


class _Row(NamedTuple):
    refuses: int = 0
    fresh_starts: int = 0
    plan: int = 0
    edits: int = 0


# How each parameter looked when ranks last agreed on it. Optimizers of one model share this, so
# that one's step is not an edit to the other.
_Stamp = tuple[int, int, int]
_stamps: weakref.WeakKeyDictionary[nn.Module, dict[str, _Stamp]] = weakref.WeakKeyDictionary()


class Vote:
    """Construction, `refuse` and `confirm` are collective; the last two answer each other."""

    def __init__(self, store: Store, key: str, model: nn.Module) -> None:
        self._store = store
        self._key = key
        self._stamps = _stamps.setdefault(model, {})
        self._mine = np.zeros((store.num_workers, len(_Row._fields)), np.int64)
        self._all = np.empty_like(self._mine)
        store.init(key, self._mine)
        store.set_optimizer(gradkv.Sum(), keys=key)

    def refuse(self) -> None:
        """Tells the other ranks not to wait for this one's gradients."""
        self._gather(_Row(refuses=1))

    def confirm(self, plan: object, fresh_starts: int, parameters: Mapping[str, Tensor]) -> None:
        """Raises on every rank unless all have this plan and these weights."""
        edits = [
            (name, _checksum(parameter))
            for name, parameter in parameters.items()
            if self._stamps.get(name) != _stamp(parameter)
        ]
        rows = self._gather(
            _Row(fresh_starts=fresh_starts, plan=_digest(plan), edits=_digest(edits))
        )
        for rank, row in enumerate(rows):
            if row.refuses:
                raise Error("aborted", f"rank {rank} refused this step. Its error names the fix.")
        for rank, row in enumerate(rows):
            if row.plan != rows[0].plan:
                raise Error(
                    "failed_precondition",
                    f"ranks 0 and {rank} have different hyperparameters or trainable parameters. "
                    "Change them alike on every rank; give a scheduler such as ReduceLROnPlateau "
                    "the same metric everywhere.",
                )
        starts = [row.fresh_starts for row in rows]
        if len(set(starts) - {0}) > 1:  # A rank that has run out of batches has none.
            raise Error(
                "failed_precondition",
                f"rank {starts.index(max(starts))} threw away a gradient that the others kept, as "
                "when it skips a step alone. .grad is each rank's own, so share the decision to "
                "skip. For a gradient that is not for training, use torch.autograd.grad.",
            )
        if any(row.edits != rows[0].edits for row in rows):
            self._compare(parameters)  # An edit may have been undone, as after an EMA swap.

    def settle(self, parameters: Mapping[str, Tensor]) -> None:
        """Notes that ranks agree on the weights as they are now."""
        self._stamps.update((name, _stamp(parameter)) for name, parameter in parameters.items())

    def _compare(self, parameters: Mapping[str, Tensor]) -> None:
        mine = np.array([_checksum(parameter) for parameter in parameters.values()], np.int64)
        differing = np.flatnonzero(mine != self._store.broadcast(self._key, mine))
        first = differing[0] if differing.size else -1
        for rank, row in enumerate(self._gather(_Row(edits=first))):
            if row.edits >= 0:
                raise Error(
                    "failed_precondition",
                    f'"{list(parameters)[row.edits]}" differs between ranks 0 and {rank}. Edit '
                    "weights alike on every rank, load a checkpoint on every rank or before "
                    "wrapping the optimizer, and wrap every optimizer of the model.",
                )

    def _gather(self, row: _Row) -> list[_Row]:
        self._mine[self._store.rank] = row
        self._store.pushpull(self._key, self._mine, out=self._all)
        return [_Row(*values) for values in self._all.tolist()]


class EditWatch:
    """Takes the vote's place in async mode, where the servers' weights would undo any edit."""

    def __init__(self) -> None:
        self._stamps: dict[str, _Stamp] = {}

    def refuse(self, parameters: Mapping[str, Tensor]) -> None:
        """Raises if one of them has changed since `settle`."""
        for name, parameter in parameters.items():
            if self._stamps.get(name) != _stamp(parameter):
                raise Error(
                    "failed_precondition",
                    f'"{name}" was edited between steps, and in async mode the servers\' weights '
                    "would replace it. Load weights before wrapping the optimizer, or use sync "
                    "mode.",
                )

    def settle(self, parameters: Mapping[str, Tensor]) -> None:
        """Notes the weights as they are now."""
        self._stamps.update((name, _stamp(parameter)) for name, parameter in parameters.items())


def _stamp(parameter: Tensor) -> _Stamp:
    return id(parameter), parameter._version, parameter.data_ptr()


def _checksum(parameter: Tensor) -> int:
    flat = parameter.detach().cpu().contiguous().as_strided([parameter.numel()], [1])
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())
