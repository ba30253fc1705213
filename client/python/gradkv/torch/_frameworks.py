"""What Lightning, Accelerate and Trainer get in place of DistributedDataParallel.

They keep the script's own model and optimizer objects, since a wrapped optimizer's methods lead to
gradkv. So their checks of types, their schedulers and their checkpoints need not know of it.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradkv._store import Store
from gradkv.torch._optimizer import DistributedOptimizer, wrapper_of
from gradkv.torch._sync.reducer import Reducer, paused, reducers_of
from gradkv.torch._wrapped import has_rule

_suspended: weakref.WeakKeyDictionary[Reducer, ExitStack] = weakref.WeakKeyDictionary()


class Prepared:
    """What a script has handed to a framework, in order. Only the script keeps it alive."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def add(self, new: Iterable[Any]) -> None:
        self._references = list(map(weakref.ref, dict.fromkeys([*self.of(object), *new])))

    def of(self, kind: type) -> list[Any]:
        alive = [each for reference in self._references if (each := reference()) is not None]
        return [each for each in alive if isinstance(each, kind)]


def distribute(
    models: list[nn.Module], optimizers: Iterable[Optimizer], store: str | Store, **options: Any
) -> list[Optimizer]:
    """Collective. Wraps and returns the optimizers that are new and train any of the models."""
    wrapped, covered = [], set()
    for model in models:
        resume(model)
    new = [each for each in optimizers if not wrapper_of(each)]
    # Beside AdamW, Muon does without the options that only a rule has.
    others = {k: v for k, v in options.items() if k not in ("state_dtype", "master_weights")}
    beside = [each for each in new if not has_rule(each)] if any(map(has_rule, new)) else []
    for optimizer in new:
        if own := _trained_by(optimizer, models):
            root = own[0] if len(own) == 1 else nn.ModuleList(own)
            DistributedOptimizer(
                optimizer, root, store, **others if optimizer in beside else options
            )
            wrapped.append(optimizer)
            covered.update(own)
    for model in [each for each in models if each not in covered and _needs_averaging(each)]:
        # Its optimizer may come later, or never. The averaging outlives this one.
        nothing = torch.optim.SGD([{"params": []}])
        DistributedOptimizer(nothing, model, "auto", options.get("broadcast_buffers", True))
    return wrapped


def _trained_by(optimizer: Optimizer, models: list[nn.Module]) -> list[nn.Module]:
    listed = {id(each) for group in optimizer.param_groups for each in group["params"]}
    return [model for model in models if not listed.isdisjoint(map(id, model.parameters()))]


def _needs_averaging(model: nn.Module) -> bool:
    has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    return has_peers and any(p.requires_grad for p in model.parameters()) and not reducers_of(model)


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    return paused(reducers_of(model))


@contextmanager
def join(models: list[nn.Module], optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Collective. For those of the optimizers that train any of the models."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            if _trained_by(optimizer, models) and (wrapper := wrapper_of(optimizer)):
                stack.enter_context(wrapper.join())
        yield


def suspend(model: nn.Module) -> None:
    """After training the script has its bare model back, and may run it on one rank alone."""
    for reducer in reducers_of(model) - set(_suspended):
        _suspended.setdefault(reducer, ExitStack()).enter_context(reducer.no_sync.entered())


def resume(model: nn.Module) -> None:
    for reducer in reducers_of(model) & set(_suspended):
        _suspended.pop(reducer).close()
