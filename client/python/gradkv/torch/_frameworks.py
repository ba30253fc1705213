"""What Lightning, Accelerate and Trainer get in place of DistributedDataParallel.

They keep the script's own model and optimizer objects, since a wrapped optimizer's methods lead to
gradkv. So their checks of types, their schedulers and their checkpoints need not know of it.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradkv._store import Store
from gradkv.torch._optimizer import DistributedOptimizer, is_wrapped
from gradkv.torch._sync.reducer import Reducer, reducers_of

_suspended: weakref.WeakKeyDictionary[Reducer, ExitStack] = weakref.WeakKeyDictionary()


def distribute(
    models: list[nn.Module], optimizers: Iterable[Optimizer], store: str | Store, **options: Any
) -> list[Optimizer]:
    """Collective. Wraps and returns the optimizers that are new and train any of the models."""
    wrapped, covered = [], set()
    for optimizer in [each for each in optimizers if not is_wrapped(each)]:
        listed = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if own := [model for model in models if not listed.isdisjoint(map(id, model.parameters()))]:
            root = own[0] if len(own) == 1 else nn.ModuleList(own)
            DistributedOptimizer(optimizer, root, store, **options)
            wrapped.append(optimizer)
            covered.update(own)
    for model in [each for each in models if each not in covered and _needs_averaging(each)]:
        # Its optimizer may come later, or never. The averaging outlives this one.
        nothing = torch.optim.SGD([{"params": []}])
        DistributedOptimizer(nothing, model, "auto", options.get("broadcast_buffers", True))
    return wrapped


def _needs_averaging(model: nn.Module) -> bool:
    has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    return has_peers and any(p.requires_grad for p in model.parameters()) and not reducers_of(model)


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for reducer in reducers_of(model):
            stack.enter_context(reducer.no_sync.entered())
        yield


def suspend(model: nn.Module) -> None:
    """After training the script has its bare model back, and may run it on one rank alone."""
    for reducer in reducers_of(model) - set(_suspended):
        _suspended.setdefault(reducer, ExitStack()).enter_context(reducer.no_sync.entered())


def resume(model: nn.Module) -> None:
    for reducer in reducers_of(model) & set(_suspended):
        _suspended.pop(reducer).close()
