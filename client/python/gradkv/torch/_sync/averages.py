"""What the owners hold for one optimizer's slots: the rounds that make it, and its norms."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkv._store import Handle, Store
from gradkv.torch._params.masks import Mask
from gradkv.torch._sync import streams

ZEROS = -1  # In the place of a slot: an average whose norms are 0.


class Averages:
    """`on_stream` is None unless GPUs sum. Then their stream waits, if it can, and not the host."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.in_flight: set[int] = set()  # The slots that the round under way has sent.
        self.copies: dict[int, Tensor] = {}  # By slot: whole averages that came with their rounds.
        self._handles: list[Handle] = []
        self._unreleased: tuple[Handle, Tensor, Any] | None = None
        self.set_norms(np.zeros(0, np.bool_), torch.from_numpy(np.zeros((1, 0, 3))))

    def start(
        self, keys: list[str], gradients: Any, outs: Any, carries: Any, on_stream: Tensor | None
    ) -> None:
        self._handles.append(handle := self.store._reduce(keys, gradients, outs, carries))
        self._release()
        if on_stream is not None:
            self._unreleased = handle, on_stream, streams.current(on_stream.device)
        while self._handles and self._handles[0].done():  # That frees its gradients.
            self._handles.pop(0)

    def wait(self, on_stream: Tensor | None = None) -> None:
        self._release()
        while self._handles:
            handle = self._handles.pop(0)
            handle.wait() if on_stream is None else handle._order(on_stream)

    def _release(self) -> None:
        """Frees a bucket's gradients, for which their stream must wait until they are packed.

        It comes a bucket late, or `backward` would stand still whenever the bus was busy.
        """
        if self._unreleased:
            (handle, on_stream, stream), self._unreleased = self._unreleased, None
            with streams.using(stream):
                handle._native.release_gradients(on_stream)

    def set_norms(self, slots: Mask, shares: Tensor) -> None:
        """`shares` has what `Store._average_norms` gives for those slots, for each rank."""
        self._shares = shares
        self._rows = np.append(np.where(slots, slots.cumsum() - 1, ZEROS), ZEROS)
        for name in ("_norms", "norms"):
            vars(self).pop(name, None)

    @cached_property
    def _norms(self) -> Tensor:
        magnitudes, squares, _ = self._shares.sum(0).unbind(1)
        largest = torch.where(squares.isnan(), squares, self._shares.amax(0)[:, 2])
        table = torch.stack([magnitudes, squares.sqrt(), largest], 1)
        return torch.cat([table, table.new_zeros(1, 3)])

    @cached_property
    def norms(self) -> NDArray[np.float64]:
        """By slot: the 1-norm, 2-norm and infinity norm. It waits for a GPU."""
        return np.take(self._norms.tolist(), self._rows, axis=0)

    def scaled_norms(self, slots: list[int], scales: list[float], which: int) -> Tensor:
        """One of those for each slot, in a new tensor. It waits for no GPU."""
        terms = torch.from_numpy(np.array([self._rows[slots], scales], np.float64))
        rows, factors = terms.to(self._shares.device, non_blocking=True).unbind()
        return self._norms[:, which][rows.long()] * factors
