"""DistributedOptimizer: one `step` is one round of the store."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from gradkv._errors import Error
from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Store
from gradkv.torch import _checks, _guard, _layout, _placement, _retire, _rules
from gradkv.torch._buffers import BufferSync
from gradkv.torch._vote import EditWatch, Vote


@dataclass
class _Slot:
    """One parameter. It enters the store once it is trainable, so a frozen one costs nothing."""

    parameter: Tensor
    name: str
    key: str
    guard: _guard.Guard | None
    order: _layout.Order = None
    stored_as: tuple[torch.dtype, torch.Size] | None = None
    first_rule: Rule | None = None


class _Group(NamedTuple):
    """One parameter group's part in a step."""

    rule: Rule
    slots: list[_Slot]


# Numbers the optimizers of each store, which gives each its own keys.
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()


class DistributedOptimizer(torch.optim.Optimizer):
    """Averages gradients over the workers and runs `optimizer`'s update in the store.

    It takes the place of DistributedDataParallel, and needs no process group. After each step all
    ranks hold the same bits, equal within rounding to what that would give; what cannot be done so
    raises `gradkv.Error`. With several workers `.grad` stays this rank's own, and is read-only.

    Construction, `step` and `add_param_group` are collective.

    Args:
        optimizer: A new SGD, RMSprop, Adam, AdamW or Adagrad from torch.optim. It keeps the
            hyperparameters, so a scheduler may be built on either optimizer.
        model: Holds all of the optimizer's parameters. It starts from rank 0's values.
        store: A backend's name, or a store, which other optimizers and keys may share.
            "device" uses the GPU that the parameters are on. With a store that was made in async
            mode, each step applies this rank's gradient alone, and ranks' weights differ.
        broadcast_buffers: Keeps the model's buffers equal to rank 0's.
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
    ) -> None:
        if max_grad_norm is not None or average_grads:
            raise Error(
                "unimplemented",
                f"{'average_grads' if average_grads else 'max_grad_norm'}= is not implemented. To "
                "clip or edit the averaged gradient, train with DistributedDataParallel.",
            )
        _checks.check_arguments(model, store)
        _rules.check_optimizer(optimizer)
        self._optimizer = optimizer
        self._model = model
        self._slots: dict[int, _Slot] = {}  # By the parameter's id.
        self._vote: Vote | None = None
        self._edits: EditWatch | None = None
        self._buffers: BufferSync | None = None
        self._device: torch.device | None = None

        # Optimizer.__init__ would make groups and state of its own. This only sets up the hooks.
        super().__setstate__({})
        self._optimizer_step_pre_hooks = optimizer._optimizer_step_pre_hooks
        self._optimizer_step_post_hooks = optimizer._optimizer_step_post_hooks

        self._store = _placement.create_store(store, optimizer) if isinstance(store, str) else store
        self._namespace = f"optimizer{next(_numbers.setdefault(self._store, itertools.count()))}"
        try:
            if isinstance(store, str):
                _checks.check_world_size(self._store.num_workers)
            self._start(broadcast_buffers)
        except BaseException:
            # The traceback keeps this object alive, so drop its hooks and end the others' wait.
            self._slots.clear()
            if isinstance(store, str):
                self._store.close()
            raise
        _retire.retire(optimizer)

    def _start(self, broadcast_buffers: bool) -> None:
        store = self._store
        _checks.check_model(self._model, store.num_workers)
        self._device = _placement.required_device(store)
        parameters = dict(self._model.named_parameters())
        self._adopt(parameters)
        groups = self._plan(parameters)
        _layout.broadcast(store, parameters)
        self._create_keys(groups)  # Before the vote's key, which would tell "auto" to use the host.
        if store.mode == "async":  # Workers may not wait for each other again.
            self._edits = EditWatch()
            self._edits.settle(self._stored())
            if broadcast_buffers:
                _layout.broadcast(store, dict(self._model.named_buffers()))
        elif store.num_workers > 1:
            self._vote = Vote(store, f"{self._namespace}/vote", self._model)
            if broadcast_buffers:
                self._buffers = BufferSync.of(self._model, store)

    @property
    def store(self) -> Store:
        """The store that holds the optimizer's state."""
        return self._store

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

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Updates the weights from the average of the workers' gradients.

        A step that one rank refuses raises on all, and changes nothing.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        parameters = dict(self._model.named_parameters())
        fresh_starts = self._take_fresh_starts()
        try:
            groups = self._plan(parameters)
        except Error:
            if self._vote:
                self._vote.refuse()
            raise
        if self._vote:
            plan = [(rule, [slot.key for slot in slots]) for rule, slots in groups]
            self._vote.confirm(plan, fresh_starts, parameters)
        if self._edits:
            self._edits.refuse(self._stored())

        self._create_keys(groups)
        self._update(groups)

        if self._vote:
            self._vote.settle(parameters)
        if self._edits:
            self._edits.settle(self._stored())
        if self._buffers:
            self._buffers.broadcast(self._store)
        vars(self._optimizer)["_opt_called"] = True  # Or a scheduler built on it would warn.
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Adds parameters of the model, which start from rank 0's values."""
        _checks.check_model(self._model, self._store.num_workers)
        parameters = dict(self._model.named_parameters())
        self._optimizer.add_param_group(param_group)
        try:
            self._adopt(parameters)
            self._plan(parameters)
            added = [self._slots[id(parameter)] for parameter in param_group["params"]]
            _layout.broadcast(self._store, {slot.key: slot.parameter for slot in added})
        except Error:
            self.param_groups.pop()
            raise

    def no_sync(self) -> AbstractContextManager[None]:
        """As DistributedDataParallel's. Gradients travel only in `step`, so it affects buffers."""
        return self._buffers.paused() if self._buffers else nullcontext()

    def join(self) -> NoReturn:
        """Not implemented, and refused."""
        raise Error(
            "unimplemented",
            "join() is not implemented. Give every rank as many batches, as DistributedSampler "
            "does, or let a rank that has run out keep calling zero_grad() and step().",
        )

    @property
    def state(self) -> NoReturn:
        """Not implemented, and refused."""
        _retire.refuse_state()

    @state.setter
    def state(self, state: object) -> NoReturn:
        _retire.refuse_state()

    def state_dict(self) -> NoReturn:
        """Not implemented, and refused."""
        _retire.refuse_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        """Not implemented, and refused."""
        _retire.refuse_state()

    def _adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Gives a slot to each of the model's parameters that is new to the groups."""
        listed = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        trained = {name: p for name, p in parameters.items() if id(p) in listed}
        _checks.check_disjoint(trained)
        for name, parameter in trained.items():
            if id(parameter) in self._slots:
                continue
            key = f"{self._namespace}/{len(self._slots)}/{name}"  # A name alone may be reused.
            guarded = self._store.num_workers > 1 and parameter.is_floating_point()
            guard = _guard.Guard.of(name, parameter) if guarded else None
            self._slots[id(parameter)] = _Slot(parameter, name, key, guard)

    def _stored(self) -> dict[str, Tensor]:
        return {slot.name: slot.parameter for slot in self._slots.values() if slot.stored_as}

    def _take_fresh_starts(self) -> int:
        most = 0
        for slot in self._slots.values():
            if slot.guard:
                most = max(most, slot.guard.fresh_starts)
                slot.guard.fresh_starts = 0
        return most

    def _plan(self, parameters: Mapping[str, Tensor]) -> list[_Group]:
        """Reads and checks the groups as they are now. It changes nothing and waits for nobody."""
        unlisted = {id(parameter) for parameter in parameters.values()}
        groups = []
        for group in self.param_groups:
            rule = _rules.rule_for(self._optimizer, group, self._store.num_workers)
            slots = []
            for parameter in group["params"]:
                slot = self._slots.get(id(parameter))
                if slot is None or id(parameter) not in unlisted:
                    raise _misplaced(parameter, slot, parameters)
                unlisted.remove(id(parameter))
                if slot.stored_as or parameter.requires_grad or parameter.grad is not None:
                    self._check_slot(slot, rule)
                    slots.append(slot)
            if slots:
                groups.append(_Group(rule, slots))
        return groups

    def _check_slot(self, slot: _Slot, rule: Rule) -> None:
        parameter, gradient = slot.parameter, slot.parameter.grad
        _placement.check_device(slot.name, parameter, self._device)
        _rules.check_same_rule(slot.name, slot.first_rule, rule)
        if slot.stored_as is None:
            _checks.check_trainable(slot.name, parameter)
        elif slot.stored_as != (parameter.dtype, parameter.shape):
            raise Error(
                "failed_precondition",
                f'"{slot.name}" has changed its dtype or shape. Convert the model before wrapping '
                "the optimizer.",
            )
        if type(gradient) is _guard.Gradient or gradient is None:
            return
        if gradient.layout != torch.strided:
            raise Error(
                "unimplemented",
                f'"{slot.name}" has a sparse gradient. Make its embedding with sparse=False.',
            )
        if self._store.num_workers > 1:
            _guard.check_gradient(slot.name, gradient)

    def _create_keys(self, groups: list[_Group]) -> None:
        """One `init` for all groups, because "auto" chooses from what its first one holds."""
        new = [slot for group in groups for slot in group.slots if slot.stored_as is None]
        if not new:
            return
        orders = _layout.agree_on_orders(self._store, new[0].key, [s.parameter for s in new])
        for slot, order in zip(new, orders, strict=True):
            slot.order = order
        values = [_layout.arrange(slot.parameter, slot.order).contiguous() for slot in new]
        self._store.init([slot.key for slot in new], values)
        self._device = _placement.required_device(self._store)
        for rule, slots in groups:
            if added := [slot for slot in slots if slot.stored_as is None]:
                # A shared store may have given the new keys its default rule.
                self._store.set_optimizer(rule, keys=[slot.key for slot in added], reset=True)
            for slot in added:
                slot.stored_as = (slot.parameter.dtype, slot.parameter.shape)
                slot.first_rule = rule

    def _update(self, groups: list[_Group]) -> None:
        for rule, slots in groups:
            self._store.set_optimizer(rule, keys=[slot.key for slot in slots])
        slots = [slot for group in groups for slot in group.slots]
        if not slots:
            return
        with torch._C.DisableTorchFunctionSubclass():  # The guard is not meant for the store.
            gradients = [
                None
                if (g := s.parameter.grad) is None
                else _layout.arrange(g, s.order).contiguous()
                for s in slots
            ]
            with _layout.writable(
                [_layout.arrange(s.parameter, s.order) for s in slots]
            ) as weights:
                self._store._training_step([slot.key for slot in slots], gradients, weights)
        # The store writes behind autograd's back, and a retained graph must notice.
        for slot, gradient in zip(slots, gradients, strict=True):
            if gradient is not None or slot.parameter.requires_grad:
                torch.autograd.graph.increment_version(slot.parameter)


def _misplaced(parameter: Tensor, slot: _Slot | None, parameters: Mapping[str, Tensor]) -> Error:
    name = next((name for name, held in parameters.items() if held is parameter), None)
    if name is None and slot is None:
        problem = (
            f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in the "
            "model. Pass a module that holds them all, such as an nn.ModuleList."
        )
    elif slot is None:
        problem = (
            f'"{name}" was added to the wrapped optimizer directly. Call add_param_group on the '
            "DistributedOptimizer."
        )
    elif name is None:
        problem = (
            f'the model no longer holds the optimizer\'s "{slot.name}". Load weights without '
            "assign=True, or wrap a new optimizer."
        )
    else:
        problem = f'"{name}" is in the optimizer twice. List a tied weight once.'
    return Error("invalid_argument", problem)
