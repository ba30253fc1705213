"""Finds weights that were edited between steps. Unedited ones are not read."""

from __future__ import annotations

import weakref
import zlib

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _gather, _vote
from gradkv.torch._masks import Mask, pick, where

_by_model: weakref.WeakKeyDictionary[nn.Module, Edits] = weakref.WeakKeyDictionary()


class Edits:
    """Remembers how a list of tensors looked when it was last settled."""

    def __init__(self) -> None:
        self._stamps = _stamps([])

    @classmethod
    def of(cls, model: nn.Module) -> Edits:
        """Optimizers of one model share this, so that one's step is not an edit to the other."""
        return _by_model.setdefault(model, cls())

    def settle(self, tensors: list[Tensor]) -> None:
        self._stamps = _stamps(tensors)

    def find(self, tensors: list[Tensor]) -> Mask:
        edited, known = np.ones(len(tensors), np.bool_), min(len(tensors), len(self._stamps))
        edited[:known] = (_stamps(tensors)[:known] != self._stamps[:known]).any(axis=1)
        return edited

    def digest(self, tensors: list[Tensor]) -> int:
        """Of which tensors were edited, and to what."""
        edited = self.find(tensors)
        if not edited.any():
            return 0
        return _vote.digest((where(edited), list(map(checksum, pick(tensors, edited)))))


def compare(store: Store, weights: dict[str, Tensor], ranks: list[int]) -> None:
    """Collective. Raises on all ranks unless those in `ranks` have the same weights."""
    mine = np.array(list(map(checksum, weights.values())), np.uint32)
    gathered = _gather.gather(store, "weights", mine.tobytes())
    first, *others = (np.frombuffer(gathered[rank], np.uint32) for rank in ranks)
    for rank, theirs in zip(ranks[1:], others, strict=True):
        if len(theirs) != len(first):
            what = "the number of parameters"
        elif differing := where(theirs != first):
            what = f'"{list(weights)[differing[0]]}"' if len(mine) == len(first) else "a weight"
        else:
            continue
        raise Error(
            "failed_precondition",
            f"{what} differs between ranks {ranks[0]} and {rank}. Edit or load weights alike on "
            "every rank, or on rank 0 and then call sync_weights() on all; and wrap every "
            "optimizer of the model.",
        )


def async_refusal(name: str) -> Error:
    return Error(
        "failed_precondition",
        f'"{name}" was edited between steps, and in async mode the servers\' weights would '
        "replace it. Load weights before wrapping the optimizer, or use sync mode.",
    )


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(_gather.bytes_of(tensor))


def _stamps(tensors: list[Tensor]) -> NDArray[np.int64]:
    return np.frombuffer(_core.stamps(tensors), np.int64).reshape(-1, 3)
