"""Keeps buffers, such as BatchNorm's statistics, equal to rank 0's.

DistributedDataParallel broadcasts them before each forward pass that follows a training one. Here
only a training pass does, so that one rank may evaluate alone. For that rank's sake `step` ends
with a broadcast too.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradkv import _core
from gradkv._store import Store
from gradkv.torch import _gather, _layout
from gradkv.torch._vote import expecting_everyone

_LONE_PASS = (
    "A forward pass in training mode broadcasts the model's buffers, so run one that is for this "
    "rank alone after eval() or under no_grad()."
)


class BufferSync:
    """One for each model, shared by its optimizers. It lets go of the model when they all have."""

    def __init__(self, model: nn.Module, store: Store) -> None:
        self._model = model
        self._store = store
        self._due = True
        self._paused = False
        self._substitute: Callable[[], None] | None = None
        self._list_buffers()
        if self._buffers:
            handle = model.register_forward_pre_hook(_before_forward, prepend=True)
            hooks = model._forward_pre_hooks
            vars(hooks)["__reduce_ex__"] = partial(_reduce_without_ours, weakref.ref(hooks))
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
            with self._staged.writable() as staged, expecting_everyone(_LONE_PASS):
                store.broadcast(self._names, staged, out=staged)
        self._store = store
        self._due = True  # The loop may change them again before the next pass.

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


def _before_forward(model: nn.Module, _: object) -> None:
    if model.training and torch.is_grad_enabled():  # Otherwise a compiler can trace through it.
        _before_training_pass(model)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_training_pass(model: nn.Module) -> None:
    if sync := _syncs.get(id(model)):
        sync.before_training_pass()


def _reduce_without_ours(hooks: Callable[[], Any], _protocol: int) -> tuple[Any, ...]:
    """Leaves the hook out of copies and pickles of the model, which then need no gradkv."""
    others = [(key, hook) for key, hook in hooks().items() if hook is not _before_forward]
    return OrderedDict, (), None, None, iter(others)
