"""Keeps buffers, such as BatchNorm's statistics, equal to rank 0's.

DistributedDataParallel broadcasts them before each forward pass that follows a training one.
Broadcasting at the end of `step` instead gives that pass the same values, and lets one rank
evaluate alone. Only a second training pass before `step` needs a broadcast of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradkv import _core
from gradkv._store import Store
from gradkv.torch import _gather, _layout
from gradkv.torch._vote import expecting_everyone


class BufferSync:
    """One for each model, shared by its optimizers. It lets go of the model when they all have."""

    def __init__(self, model: nn.Module, store: Store) -> None:
        self._model = model
        self._store = store
        self._due = False
        self._paused = False
        self._substitute: Callable[[], None] | None = None
        self._list_buffers()
        if self._buffers:
            handle = model.register_forward_pre_hook(_before_forward, prepend=True)
            weakref.finalize(self, handle.remove)

    @classmethod
    def of(cls, model: nn.Module, store: Store) -> BufferSync:
        sync = _syncs.get(id(model))
        if sync is None:
            sync = _syncs[id(model)] = cls(model, store)
        sync.broadcast(store)
        return sync

    def broadcast(self, store: Store, source: int = 0) -> None:
        """Collective. Forward passes go on with this store, which all ranks have just used."""
        if self._fingerprint != _core.fingerprint(self._containers, self._buffers):
            self._list_buffers()
        if source != 0:
            _gather.broadcast_from(store, source, "buffers", self._buffers)
        elif self._buffers:
            with self._staged.writable() as staged, expecting_everyone():
                store.broadcast(self._names, staged, out=staged)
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

    @contextmanager
    def redirected(self, broadcast: Callable[[], None]) -> Iterator[None]:
        """Forward passes in this context leave the broadcasts that are due to `broadcast`."""
        before, self._substitute = self._substitute, broadcast
        try:
            yield
        finally:
            self._substitute = before

    def before_training_pass(self) -> None:
        if self._due and self._substitute:
            self._substitute()
        elif self._due:
            self.broadcast(self._store)
        self._due = not self._paused

    def _list_buffers(self) -> None:
        named = dict(self._model.named_buffers())
        self._names = list(named)
        self._buffers: list[Tensor] = list(named.values())
        self._staged = _layout.Staged(self._buffers)
        self._modules = list(self._model.modules())  # Kept, so that no other takes an address.
        self._containers: list[Any] = [c for m in self._modules for c in (m._buffers, m._modules)]
        self._fingerprint = _core.fingerprint(self._containers, self._buffers)


# By the model's id. Kept off the model, so that copying or pickling that never reaches a store.
_syncs: weakref.WeakValueDictionary[int, BufferSync] = weakref.WeakValueDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: nn.Module, _: object) -> None:
    if model.training and torch.is_grad_enabled() and (sync := _syncs.get(id(model))):
        sync.before_training_pass()
