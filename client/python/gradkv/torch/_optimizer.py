"""DistributedOptimizer: torch.optim's interface to a Replica."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _checks, _entries, _placement, _rules, _saving, _state_view, _wrapped
from gradkv.torch._replica import Replica

_log = logging.getLogger("gradkv")


class DistributedOptimizer(torch.optim.Optimizer):
    """Averages gradients over the workers and runs `optimizer`'s update in the store.

    It takes the place of DistributedDataParallel, and needs no process group. After each step all
    ranks hold the same bits, equal within rounding to what that would give; what cannot be done so
    raises `gradkv.Error`. With several workers `.grad` stays this rank's own and is read-only,
    unless `average_grads` is set.

    Construction, `step`, `add_param_group`, `sync_weights` and `join` are collective.

    Args:
        optimizer: It keeps the hyperparameters, so a scheduler may be built on either optimizer.
            The store runs torch.optim's SGD, RMSprop, Adam, AdamW and Adagrad, and shards their
            state. Any other steps by itself, on the average. Rank 0's state is taken over.
        model: Holds all of the optimizer's parameters. It starts from rank 0's values.
        store: A backend's name, or a store, which other optimizers and keys may share.
            "device" uses the GPU that the parameters are on. With a store that was made in async
            mode, each step applies this rank's gradient alone, and ranks' weights differ.
        broadcast_buffers: Keeps the model's buffers equal to rank 0's.
        max_grad_norm: Each step clips the average as clip_grad_norm_ would, by its norm over this
            optimizer's parameters. `.grad` is left as it is.
        average_grads: Makes each `backward` outside `no_sync` collective, and leaves the average
            in `.grad`, so that clip_grad_norm_ and GradScaler work. It costs one more gather.
        master_weights: The store keeps fp32 copies of 16-bit parameters, so that small updates
            are not rounded away.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        store: str | Store = "auto",
        broadcast_buffers: bool = True,
        *,
        max_grad_norm: float | None = None,
        average_grads: bool = False,
        master_weights: bool = False,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise Error(
                "invalid_argument", "this optimizer wraps another already. Use it as it is."
            )
        _rules.check_optimizer(optimizer)
        _checks.check_arguments(model, store)
        _checks.check_max_norm(max_grad_norm)
        has_rule = _rules.has_rule(optimizer)
        no_rule = f"the store has no rule for {_rules.name_of(optimizer)}"
        if master_weights and not has_rule:
            raise Error(
                "unimplemented",
                f"master_weights=True keeps them in the store, and {no_rule}. Keep the parameters "
                "in float32, and use autocast.",
            )

        # Optimizer.__init__ would make groups and state of its own.
        self._optimizer = optimizer
        wrapped = _wrapped.Wrapped(optimizer, has_rule)
        vars(self).update({name: vars(optimizer)[name] for name in _wrapped.HOOKS})
        self._patch_step_function()

        kv = _placement.create_store(store, optimizer) if isinstance(store, str) else store
        self._replica = Replica(wrapped, model, kv, bool(average_grads), bool(master_weights))
        try:
            if isinstance(store, str):
                _checks.check_world_size(kv.num_workers)
            if average_grads or not has_rule:
                _checks.require_sync(kv, "average_grads=True" if has_rule else f"{no_rule}, so it")
            self.max_grad_norm = max_grad_norm
            self._replica.start(broadcast_buffers)
        except BaseException:
            # The traceback keeps this object alive, so drop its hooks and end the others' wait.
            self._replica.hooks.remove()
            if isinstance(store, str):
                kv.close()
            raise
        wrapped.retire(self)
        _saving.enrol(self._replica)
        if not has_rule and kv.rank == 0:
            _log.warning(
                "gradkv: %s, so it averages the gradients, and each worker takes the step and "
                "keeps all of the state.",
                no_rule,
            )

    @property
    def store(self) -> Store:
        """The store that holds the optimizer's state. Its `save` and `load` cover the model too."""
        return self._replica.store

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The wrapped optimizer's own. Each step reads them afresh."""
        return self._optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._optimizer.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:
        """The wrapped optimizer's own."""
        return self._optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self._optimizer.defaults = defaults

    @property
    def max_grad_norm(self) -> float | None:
        """It may be changed between steps, alike on every rank."""
        return self._replica.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self._replica.max_grad_norm = limit

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping. None if that had no `max_grad_norm`."""
        return self._replica.updater.grad_norm

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Updates the weights from the average of the workers' gradients.

        A step that one rank refuses raises on all, and changes nothing.
        """
        with torch.enable_grad():
            losses = [] if closure is None else [closure()]
        self._replica.step(losses)
        vars(self._optimizer)["_opt_called"] = True  # Or a scheduler built on it would warn.
        return losses[0] if losses else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch.optim. What `backward` has sent still travels, but is not used.

        To throw away gradients before a step, call it on every rank.
        """
        self._replica.release_sent()
        if (
            not set_to_none
            or type(self._optimizer).zero_grad is not torch.optim.Optimizer.zero_grad
        ):
            self._optimizer.zero_grad(set_to_none)
            return
        for group in self.param_groups:
            _core.drop_gradients(group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Adds parameters of the model, which start from rank 0's values."""
        self._replica.add_group(param_group)
        _saving.enrol(self._replica)  # It may have bound new tables.

    def no_sync(self) -> AbstractContextManager[None]:
        """As DistributedDataParallel's: passes in this context only accumulate, on this rank."""
        return self._replica.no_sync()

    def join(self) -> AbstractContextManager[None]:
        """Collective. A context for a loop in which ranks have different numbers of batches.

        A rank that has finished waits at its end, and takes the others' steps with no gradient and
        their hyperparameters. The average is still over all ranks. For several optimizers, nest
        their contexts.
        """
        return self._replica.join()

    def sync_weights(self) -> None:
        """Collective. Gives every rank rank 0's parameters and buffers."""
        self._replica.sync_weights()

    def close(self) -> None:
        """Removes its hooks from the model now, which dropping it does only once it is collected.

        Call it on every rank, before a new optimizer trains the model. It waits for nobody, and
        leaves the store open, so `state_dict` still works.
        """
        self._replica.close()

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """By parameter, as in torch.optim. What the store keeps comes as a read-only copy."""
        if not _rules.has_rule(self._optimizer):
            return self._optimizer.state
        return _state_view.StateView(self._replica.checkpoint)

    @state.setter
    def state(self, state: Any) -> None:
        if _rules.has_rule(self._optimizer):
            _state_view.refuse_write()
        self._optimizer.state = state

    def state_dict(self) -> dict[str, Any]:
        """All of the state, in torch.optim's format. Any one rank may call it alone.

        What the store keeps comes as float32 copies on the host.
        """
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self._replica.checkpoint.save()
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's or the wrapped one's `state_dict`, from any number of workers.

        Call it on every rank or on rank 0 alone. It waits for nobody: the state reaches the store,
        and with its hyperparameters the other ranks, at the next step.
        """
        if not isinstance(state_dict, Mapping):
            raise _entries.mismatch(f"it is a {type(state_dict).__name__}, not a dict")
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        self._replica.checkpoint.load(saved)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> NoReturn:
        _state_view.refuse_copy()
