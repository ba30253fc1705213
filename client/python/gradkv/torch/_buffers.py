"""Keeps buffers, such as BatchNorm's statistics, equal to rank 0's.

DistributedDataParallel broadcasts them before each forward pass that follows a training one.
Broadcasting at the end of `step` instead gives that pass the same values, and lets one rank
evaluate alone. Only a second training pass before `step` needs a broadcast of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradkv._store import Store
from gradkv.torch import _layout


class BufferSync:
    """One for each model, shared by its optimizers. It lets go of the model when they all have."""

    def __init__(self, model: nn.Module, store: Store) -> None:
        self._model = model
        self._store = store
        self._due = False
        self._paused = False
        if next(model.buffers(), None) is not None:
            handle = model.register_forward_pre_hook(_before_forward, prepend=True)
            weakref.finalize(self, handle.remove)

    @classmethod
    def of(cls, model: nn.Module, store: Store) -> BufferSync:
        sync = _syncs.get(id(model))
        if sync is None:
            sync = _syncs[id(model)] = cls(model, store)
        sync.broadcast(store)
        return sync

    def broadcast(self, store: Store) -> None:
        """Collective. Forward passes go on with this store, which all ranks have just used."""
        _layout.broadcast(store, dict(self._model.named_buffers()))
        self._store = store
        self._due = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Forward passes in this context make no broadcast due."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def before_training_pass(self) -> None:
        if self._due:
            self.broadcast(self._store)
        self._due = not self._paused


# By the model's id. Kept off the model, so that copying or pickling that never reaches a store.
_syncs: weakref.WeakValueDictionary[int, BufferSync] = weakref.WeakValueDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: nn.Module, _: object) -> None:
    if model.training and torch.is_grad_enabled() and (sync := _syncs.get(id(model))):
        sync.before_training_pass()
