"""DistributedOptimizer: torch.optim's interface to a Replica."""

from __future__ import annotations

import contextlib
import logging
import operator
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any

import torch
from torch import nn

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._checkpoint import entries, saving
from gradkv.torch._params import checks, placement
from gradkv.torch._params.masks import set_each
from gradkv.torch._replica import Replica
from gradkv.torch._sync import gather
from gradkv.torch._sync.admission import Admission
from gradkv.torch._sync.reducer import Reducer
from gradkv.torch._wrapped import HOOKS, Wrapped

_UNSCALES = "_step_supports_amp_scaling"
_log = logging.getLogger("gradkv")


class DistributedOptimizer(torch.optim.Optimizer):
    """Averages gradients over the workers and runs `optimizer`'s update in the store.

    It takes the place of DistributedDataParallel, and needs no process group. After `backward`,
    `.grad` is the average. After each step all ranks hold the same bits, equal within rounding to
    what that would give. Attributes that it does not have are the wrapped optimizer's.

    Construction, `backward`, `step`, `add_param_group`, `sync_weights` and `join` are collective.

    Args:
        optimizer: It keeps the hyperparameters, so a scheduler may be built on either optimizer.
            The store runs torch.optim's SGD, RMSprop, Adam, AdamW and Adagrad, and shards their
            state. For others see `shard_optimizer`. Rank 0's state is taken over.
        model: Holds all of the optimizer's parameters. It starts from rank 0's values.
        store: A backend's name, or a store, which other optimizers and keys may share.
            "device" uses the GPU that the parameters are on. With a store that was made in async
            mode, each step applies this rank's gradient alone, and ranks' weights differ.
        broadcast_buffers: Keeps the model's buffers equal to rank 0's.
        max_grad_norm: Each step first clips as clip_grad_norm_ would, by the norm over this
            optimizer's parameters.
        average_grads: Fetches every `.grad` at the end of `backward`, and not when it is first
            used. It is for code that takes raw pointers, or that reads them all in every step.
        master_weights: The store keeps fp32 copies of 16-bit parameters, so that small updates
            are not rounded away.
        overlap_forward: On GPUs the next forward pass starts while the new weights are still
            being gathered. Nothing may then read a weight by its address, as from an earlier
            `data_ptr()`, until that pass has used it.
        state_dtype: With "bf16" or "8bit" the store keeps its five optimizers' state in 2 or 1.03
            bytes a number. The weights then differ from DistributedDataParallel's.
        shard_optimizer: True says that `optimizer` treats each parameter by itself, so that one
            rank may step it. By default that is done for torch.optim's classes, such as Muon.
            With False every rank takes the whole step, and keeps all of the state.
    """

    no_sync: _NoSync
    _optimizer: torch.optim.Optimizer
    _replica: Replica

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
        overlap_forward: bool = False,
        state_dtype: str = "fp32",
        shard_optimizer: bool | None = None,
    ) -> None:
        checks.check_arguments(optimizer, model, store)
        if wrapper_of(optimizer):
            raise Error(
                "invalid_argument",
                "this optimizer wraps another, or has been wrapped before. Use it as it is, or "
                "wrap a new optimizer and load this one's state_dict() into it.",
            )
        shard = None if shard_optimizer is None else bool(shard_optimizer)
        wrapped = Wrapped(optimizer, bool(master_weights), state_dtype, shard)
        no_rule = (
            "shard_optimizer is False"
            if shard is False
            else f"the store has no rule for {wrapped.name}"
        )
        checks.check_options(wrapped, no_rule)

        kv = placement.create_store(store, optimizer) if isinstance(store, str) else store
        obstacle = checks.obstacle_to_assigning(kv, wrapped)
        is_replicated = not wrapped.is_taken_over or (wrapped.assigns and obstacle)
        wrapped.assigns &= kv.num_workers > 1 and not obstacle
        replica = Replica(wrapped, model, kv, bool(broadcast_buffers), bool(average_grads))
        replica.overlap_forward = bool(overlap_forward)
        self._attach(optimizer, replica)  # Optimizer.__init__ would make groups of its own.
        try:
            kv._require_whole_group()
            if average_grads or not wrapped.has_rule:
                what = "average_grads=True" if wrapped.has_rule else f"{no_rule}, so it"
                checks.require_sync(kv, what)
            if shard and obstacle and not wrapped.has_rule:
                raise Error(
                    "invalid_argument",
                    f"shard_optimizer=True does not go with {obstacle}. Leave one out.",
                )
            self.max_grad_norm = max_grad_norm
            replica.start()
        except BaseException:
            # The traceback keeps this object alive, so drop its hooks and end the others' wait.
            replica.close()
            if isinstance(store, str):
                kv.close()
            raise
        self._redirect(optimizer)
        saving.enrol(replica)
        if is_replicated and shard is None and kv.rank == 0:
            _log.warning(
                "gradkv: %s, so it averages the gradients, and each worker takes the step and "
                "keeps all of the state. %s",
                no_rule,
                f"With {obstacle} it cannot share them out."
                if obstacle
                else "If it treats each parameter by itself, pass shard_optimizer=True.",
            )

    def _attach(self, optimizer: torch.optim.Optimizer, replica: Replica) -> None:
        vars(self).update({name: getattr(optimizer, name) for name in HOOKS})
        vars(self).update(_optimizer=optimizer, _replica=replica, _zero_grad_profile_name="")
        vars(self)["no_sync"] = _NoSync(replica.reducer)
        vars(self)[_UNSCALES] = _LeavesUnscaling(replica.admission)
        self._patch_step_function()

    def _redirect(self, optimizer: torch.optim.Optimizer) -> None:
        """A script or a framework may go on calling the wrapped optimizer, and drop this one."""
        twin = object.__new__(DistributedOptimizer)
        twin._attach(weakref.proxy(optimizer), self._replica)

        def step(*args: Any, **kwargs: Any) -> Any:
            return twin.step(*args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True  # It sets the mark that a scheduler looks for.
        if self._replica.wrapped.is_taken_over:  # Any other's own step is right as it is.
            vars(optimizer).update(step=step, state_dict=twin.state_dict)
            vars(optimizer)[_UNSCALES] = vars(self)[_UNSCALES]
        for name in ("load_state_dict", "add_param_group"):
            vars(optimizer)[name] = getattr(twin, name)
        vars(optimizer)["_wrapper"] = twin

    def __getattr__(self, name: str) -> Any:
        if name == "state":
            checks.require_sync(self.store, "the optimizer's state")
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name) or "_optimizer" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self._optimizer, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._optimizer.__setstate__(state)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the wrapped optimizer, with all of its state."""
        checks.require_sync(self.store, "the optimizer's state")
        return operator.getitem, ([self._replica.wrapped.optimizer], 0)

    @property
    def store(self) -> Store:
        """The store that holds the optimizer's state. Its `save` and `load` cover the model too."""
        return self._replica.store

    @property
    def max_grad_norm(self) -> float | None:
        """It may be changed between steps, alike on every rank."""
        return self._replica.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        if (limit := checks.check_max_norm(limit)) is not None:
            checks.require_sync(self.store, "max_grad_norm=")
        self._replica.max_grad_norm = limit

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping. None if that had no `max_grad_norm`."""
        return self._replica.grad_norm

    @property
    def step_number(self) -> int:
        """How many steps have been taken. Set it after loading a checkpoint.

        A worker that joins an elastic job waits here, or in its first forward pass, to be admitted.
        """
        if self._replica.admission:
            self._replica.admission.catch_up()
        return self._replica.step_number

    @step_number.setter
    def step_number(self, number: int) -> None:
        self._replica.step_number = operator.index(number)

    def share_with_joiners(self, *objects: Any) -> None:
        """A worker that joins an elastic job gets their `state_dict()` from a member.

        It is for schedulers and GradScaler. Call it before reading `step_number`.
        """
        for each in objects:
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise Error(
                    "invalid_argument",
                    f"a {type(each).__name__} cannot be shared. Give it state_dict() and "
                    "load_state_dict().",
                )
        self._replica.shared += objects

    @property
    def contributors(self) -> list[int]:
        """The ranks whose gradients are in the last average: all, unless the store is elastic."""
        return list(self.store._contributors)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. Takes what the wrapped optimizer's takes, such as a closure.

        A step that one rank refuses raises on all, and changes nothing.
        """
        result = self._replica.step(*args, **kwargs)
        self._opt_called = True  # Or a scheduler that was built on the wrapped one would warn.
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """As the wrapped optimizer's."""
        zero_grad: Any = self._optimizer.zero_grad
        is_plain = getattr(zero_grad, "__func__", None) is torch.optim.Optimizer.zero_grad
        if not (is_plain and all([*args, *kwargs.values()])):
            return zero_grad(*args, **kwargs)  # type: ignore[no-any-return]
        with torch._C.DisableTorchFunctionSubclass():
            for group in self.param_groups:
                set_each(gather.leaves_of(group["params"]), "grad", repeat(None))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Adds parameters of the model, which start from rank 0's values."""
        if self._replica.add_group(param_group):
            saving.enrol(self._replica)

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
        """Stops the averaging of the model's gradients, which otherwise outlives this optimizer.

        Call it on every rank. It waits for nobody, and leaves the store open, so `state_dict`
        still works.
        """
        self._replica.close()

    def state_dict(self) -> dict[str, Any]:
        """All of the state, in torch.optim's format. Any one rank may call it alone.

        As there, its tensors are live. Those that the store keeps are fetched when they are used.
        """
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self._replica.state.save()
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's or the wrapped one's `state_dict`, from any number of workers.

        Call it on every rank or on one alone. It waits for nobody: the state reaches the store,
        and with its hyperparameters the other ranks, at the next step.
        """
        if not isinstance(state_dict, Mapping):
            raise entries.mismatch(f"it is a {type(state_dict).__name__}, not a dict")
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        self._replica.planner.plan()
        self._replica.state.load(saved)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)


def wrapper_of(optimizer: torch.optim.Optimizer) -> DistributedOptimizer | None:
    return (
        optimizer
        if isinstance(optimizer, DistributedOptimizer)
        else vars(optimizer).get("_wrapper")
    )


class _LeavesUnscaling:
    """False, or a fused optimizer's own kernel would unscale. Only a GradScaler asks."""

    def __init__(self, admission: Admission | None) -> None:
        self._admission = admission

    def __bool__(self) -> bool:
        if self._admission:
            self._admission.require_shared_scaler()
        return False


class _NoSync:
    """`no_sync()`, as DistributedDataParallel's: passes in it only accumulate, on this rank.

    It is an object, so that a model which has it as an attribute can be copied and freed.
    """

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def __call__(self) -> AbstractContextManager[None]:
        return self._reducer.paused()

    def __reduce__(self) -> Any:
        return operator.getitem, ([contextlib.nullcontext], 0)
