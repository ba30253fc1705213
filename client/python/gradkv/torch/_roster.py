"""Gives each parameter a slot, and plans anew when the model or the groups have changed.

Whether they have is a fingerprint that C++ takes, so a steady step walks nothing in Python.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _checks, _hooks, _layout, _placement, _rules
from gradkv.torch._plan import Plan, Slot
from gradkv.torch._table import tables_of
from gradkv.torch._wrapped import Wrapped


class Roster:
    """Nothing here waits for other workers."""

    def __init__(
        self,
        model: nn.Module,
        wrapped: Wrapped,
        store: Store,
        namespace: str,
        hooks: _hooks.Hooks,
        average_grads: bool,
        master_weights: bool,
    ) -> None:
        self.slots: list[Slot] = []
        self._by_id: dict[int, Slot] = {}
        self._model = model
        self._wrapped = wrapped
        self._store = store
        self._namespace = namespace
        self._uses: Counter[str] = Counter()
        self._hooks = hooks
        self._average_grads = average_grads
        self._master_weights = master_weights
        self._wrappers = _checks.WrapperWatch()

        self._plan: Plan | None = None
        self._modules: list[nn.Module] = []  # Kept, so that no other takes an address.
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        self._fingerprint = b""

    def slot_of(self, parameter: object) -> Slot | None:
        return self._by_id.get(id(parameter))

    def new_key(self, name: str) -> str:
        """Checkpoints know a key by its name, so only a name that is reused gets a number."""
        self._uses[name] += 1
        return f"{self._namespace}/{name}" + f"#{self._uses[name]}" * (self._uses[name] > 1)

    def adopt(self) -> None:
        """Gives a slot to each of the model's parameters that is new to the groups."""
        _checks.check_model(self._model, self._store.num_workers)
        listed = {id(p) for group in self._wrapped.groups for p in group["params"]}
        named = dict(self._model.named_parameters())
        _checks.check_disjoint({name: p for name, p in named.items() if id(p) in listed})
        _layout.align(self._model)
        tables, sparse = tables_of(self._model), _sparse_weights(self._model)
        averages_all = self._average_grads and self._store.num_workers > 1
        for name, parameter in named.items():
            identity, table = id(parameter), tables.get(id(parameter))
            followed = averages_all and parameter.is_floating_point() and not table
            if identity not in self._by_id and (identity in listed or followed):
                index, key = len(self.slots), self.new_key(f"weight/{name}")
                slot = Slot(index, parameter, name, key, identity in sparse, table)
                self.slots.append(self._by_id.setdefault(identity, slot))
                self._hooks.add(None if table else parameter, name, slot.sparse)
            if identity in listed and not self._by_id[identity].listed:
                self._by_id[identity].listed = True
                self._hooks.claim(parameter)
        self.forget_plan()

    def forget_plan(self) -> None:
        self._plan = None

    def plan(self) -> Plan:
        """Checks the model and the groups as they are now."""
        self._wrappers.check(self._tensors)
        if self._plan is None or self._fingerprint != self._take_fingerprint():
            self._plan = None
            plan = self._make_plan()
            self._modules = list(self._model.modules())
            self._containers = [c for m in self._modules for c in (m._parameters, m._modules)]
            self._tensors = list(self._model.parameters())
            self._plan, self._fingerprint = plan, self._take_fingerprint()
        return self._plan

    def _take_fingerprint(self) -> bytes:
        groups = map(itemgetter("params"), self._wrapped.groups)
        return _core.fingerprint([*self._containers, *groups], self._tensors)

    def _make_plan(self) -> Plan:
        _checks.check_model(self._model, self._store.num_workers)
        named = dict(self._model.named_parameters())
        held = set(map(id, named.values()))
        group_of = [-1] * len(self.slots)
        for number, group in enumerate(self._wrapped.groups):
            for parameter in group["params"]:
                slot = self.slot_of(parameter)
                if (
                    not (slot and slot.listed and id(parameter) in held)
                    or group_of[slot.index] >= 0
                ):
                    raise _misplaced(parameter, slot, named)
                group_of[slot.index] = number

        tables = tables_of(self._model)
        plan = Plan(
            weights={name: p for name, p in named.items() if id(p) not in tables},
            slots=self.slots,
            group_of=group_of,
            active=[self._takes_part(slot, group_of[slot.index] >= 0) for slot in self.slots],
            num_groups=len(self._wrapped.groups),
            has_rule=self._wrapped.has_rule,
        )
        device = _placement.required_device(self._store)
        for slot in self.slots:
            if plan.dense[slot.index]:
                _placement.check_device(slot.name, slot.parameter, device)
            if plan.active[slot.index]:
                self._check(slot, plan)
        return plan

    def _takes_part(self, slot: Slot, in_group: bool) -> bool:
        parameter = slot.parameter
        if not in_group and (not self._average_grads or _hooks.is_claimed(parameter)):
            return False
        return bool(slot.admitted_as) or parameter.requires_grad or parameter.grad is not None

    def _check(self, slot: Slot, plan: Plan) -> None:
        parameter, optimizer = slot.parameter, self._wrapped.optimizer
        if slot.admitted_as not in (None, (parameter.dtype, parameter.shape)):
            raise Error(
                "failed_precondition",
                f'"{slot.name}" has changed its dtype or shape. Convert the model before wrapping '
                "the optimizer.",
            )
        _checks.check_trainable(slot.name, parameter, in_store=plan.stored[slot.index])
        if slot.table:
            slot.table.check_dtype()
        if slot.table and self._average_grads:
            raise Error(
                "unimplemented",
                f'"{slot.name}" is a gradkv.torch.Embedding, whose gradient average_grads=True '
                "cannot put in .grad. Clip with max_grad_norm=, or use nn.Embedding(sparse=True).",
            )
        if slot.table and not self._wrapped.has_rule:
            raise Error(
                "unimplemented",
                f'"{slot.name}" is a gradkv.torch.Embedding, and the store has no rule for '
                f"{_rules.name_of(optimizer)}. Use torch.optim's SGD, RMSprop, Adagrad, AdamW or "
                "Adam, which all update only the rows in use.",
            )
        if slot.sparse and plan.listed[slot.index]:
            _checks.require_sync(self._store, f'the sparse gradient of "{slot.name}"')
            if self._master_weights and parameter.element_size() == 2:
                raise Error(
                    "unimplemented",
                    f'"{slot.name}" has sparse gradients, so it is updated outside the store, '
                    "which has the master weights. Keep it in float32, or use "
                    "gradkv.torch.Embedding.",
                )
            if not _rules.takes_sparse_gradients(optimizer):
                raise Error(
                    "unimplemented",
                    f'"{slot.name}" has sparse gradients, which {_rules.name_of(optimizer)} does '
                    "not take. Make its embedding with sparse=False, or use "
                    "gradkv.torch.Embedding, which updates only the rows in use.",
                )


def _sparse_weights(model: nn.Module) -> set[int]:
    """One that is tied to another kind of layer gets a dense gradient."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for name, parameter in module.named_parameters(recurse=False):
            (sparse if is_sparse and name == "weight" else dense).add(id(parameter))
    return sparse - dense


def _misplaced(parameter: Tensor, slot: Slot | None, parameters: Mapping[str, Tensor]) -> Error:
    name = next((name for name, held in parameters.items() if held is parameter), None)
    if name is None and slot is None:
        problem = (
            f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in the "
            "model. Pass a module that holds them all, such as an nn.ModuleList."
        )
    elif slot is None or not slot.listed:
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
