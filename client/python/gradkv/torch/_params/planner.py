"""Keeps the registry up to date with the model and the optimizer's groups.

Whether they have changed is a fingerprint that C++ takes, so a steady step walks nothing in Python.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._embedding.table import tables_of
from gradkv.torch._params import checks, layout, placement
from gradkv.torch._params.masks import set_each
from gradkv.torch._params.plan import Plan, Slot, is_narrow
from gradkv.torch._sync import gather
from gradkv.torch._sync.reducer import Reducer, weakly
from gradkv.torch._wrapped import Wrapped


class Planner:
    """Nothing here waits for other workers."""

    def __init__(self, model: nn.Module, wrapped: Wrapped, store: Store, reducer: Reducer) -> None:
        self.weights: dict[str, Tensor] = {}
        """The parameters that all ranks share, by name, apart from tables' placeholders."""
        self.fallback: list[list[Tensor]] = []
        """By group: the parameters that the wrapped optimizer updates on every rank."""
        self.unshared: list[Tensor] = []
        """Those of them of which each rank has its own."""
        self.outsiders: dict[int, Tensor] = {}
        """Those of them that are not in the model, by id."""
        self.uses: Counter[str] = Counter()
        """How many keys have had each name."""
        self._model = model
        self._wrapped = wrapped
        self._store = store
        self._reducer = reducer
        self._registry = reducer.registry
        self._wrappers = checks.WrapperWatch()

        self.modules: list[nn.Module] = []  # Kept, so that no other takes an address.
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        self._fingerprint: bytes | None = None

    def plan(self) -> Plan:
        """Checks the model and the groups as they are now."""
        gather.release_all()
        self._wrappers.check(self._tensors)
        if self._fingerprint != self._take_fingerprint():
            self._fingerprint = None
            self._survey()
            self.modules = list(self._model.modules())
            self._containers = [c for m in self.modules for c in (m._parameters, m._modules)]
            self._tensors = list(filter(checks.is_dense, self._model.parameters()))
            self._fingerprint = self._take_fingerprint()
        return self._registry.plan

    def add(self, parameters: list[Tensor]) -> list[Slot]:
        """Starts to follow a new group, at a cost that does not grow with the model."""
        missing = {id(p): p for p in parameters if id(p) not in self._registry.by_id}
        found, ignored = [], checks.ignored_names(self._model)
        for name, module, parameter in _newest_first(self._model) if missing else ():
            is_new = missing.pop(id(parameter), None) is not None
            if is_new and not checks.is_ignored(name, parameter, ignored):
                checks.check_parameter(name, parameter)
                found.append((name, module, parameter))
            if not missing:
                break
        for parameter in missing.values():
            self._check_outsider(parameter)
        for name, module, parameter in reversed(found):
            self._registry.add(parameter, name).table = tables_of(module).get(id(parameter))
            self._reducer.anchor(module)
        slots = [slot for p in parameters if (slot := self._registry.by_id.get(id(p)))]
        for slot in slots:
            self._list(slot)
        return slots

    def new_key(self, name: str) -> str:
        """Checkpoints know a key by its name, so only a name that is reused gets a number."""
        self.uses[name] += 1
        number = f"#{self.uses[name]}" * (self.uses[name] > 1)
        return f"{self._registry.namespace}/{name}{number}"

    def _take_fingerprint(self) -> bytes:
        groups = map(itemgetter("params"), self._wrapped.groups)
        return _core.fingerprint([*self._containers, *groups], self._tensors)

    def _survey(self) -> None:
        model, registry = self._model, self._registry
        checks.check_model(model, self._store.num_workers)
        layout.align(model)
        named, ignored = dict(model.named_parameters()), checks.ignored_names(model)
        shared = {name: p for name, p in named.items() if not checks.is_ignored(name, p, ignored)}
        listed = [p for group in self._wrapped.groups for p in group["params"]]
        held, counts = set(map(id, named.values())), Counter(map(id, listed))
        for parameter in listed:
            if id(parameter) not in held:
                self._check_outsider(parameter)
        for name, parameter in shared.items():
            checks.check_parameter(name, parameter)
        aliased = layout.overlapping(listed) | {each for each in counts if counts[each] > 1}

        registry.changed()
        tables, sparse = tables_of(model), _sparse_weights(model)
        for name, parameter in shared.items():
            if not (slot := registry.by_id.get(id(parameter))):
                slot = registry.add(parameter, name)
            slot.name, slot.table = name, tables.get(id(parameter))
            slot.sparse = id(parameter) in sparse
            if id(parameter) in counts:
                self._list(slot)
            elif not slot.key:
                self._reducer.follow(slot)
            slot.key = slot.key or self.new_key(f"{'weight' if slot.listed else 'gradient'}/{name}")
        for module in model.modules():
            self._reducer.anchor(module)
        self._reducer.buffers.follow(model)
        registry.has_sync_batch_norm = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())
        self.weights = {name: p for name, p in shared.items() if id(p) not in tables}
        self.unshared = [p for p in listed if id(p) not in registry.by_id]
        self._assign_groups(aliased)

        device = placement.required_device(self._store)
        for slot in registry.slots:
            checks.check_unconverted(slot, device)

    def _assign_groups(self, aliased: set[int]) -> None:
        set_each(self._registry.slots, "group", repeat(-1))
        self.fallback = [[] for _ in self._wrapped.groups]
        for number, group in enumerate(self._wrapped.groups):
            for parameter in group["params"]:
                if slot := self._registry.by_id.get(id(parameter)):
                    slot.group = number
                    fits = is_narrow(parameter) and not slot.sparse and id(parameter) not in aliased
                    fits &= bool(slot.table) or not self._wrapped.is_for_tables
                    checks.check_route(slot, self._wrapped, self._store, fits)
                    slot.stored = fits and self._wrapped.has_rule
                    slot.cost = self._wrapped.cost_of(parameter) if fits and not slot.table else 0
                if not (slot and (slot.stored or slot.cost)):
                    self.fallback[number].append(parameter)

    def _list(self, slot: Slot) -> None:
        if not slot.listed:  # A key that only averaged has no place in a checkpoint.
            slot.listed, slot.key, slot.admitted_as = True, "", None
            self._reducer.follow(slot)

    def _check_outsider(self, parameter: Any) -> None:
        """It may be a master copy, whose gradient the script makes from the averages."""
        if slot := self._registry.by_id.get(id(parameter)):
            raise Error(
                "invalid_argument",
                f'the model no longer holds the optimizer\'s "{slot.name}". Load weights without '
                "assign=True, or wrap a new optimizer.",
            )
        if parameter.requires_grad and id(parameter) not in self.outsiders:
            parameter.register_post_accumulate_grad_hook(weakly(self._refuse_outsider))
        self.outsiders[id(parameter)] = parameter

    def _refuse_outsider(self, parameter: Tensor) -> None:
        """Each rank would train its own copy, as under DistributedDataParallel."""
        if self._store.num_workers > 1 and id(parameter) not in self._registry.by_id:
            raise Error(
                "invalid_argument",
                f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in "
                "the model. Pass a module that holds them all, such as an nn.ModuleList.",
            )


def _newest_first(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Tensor]]:
    for name, parameter in reversed(module._parameters.items()):
        if parameter is not None:
            yield prefix + name, module, parameter
    for name, child in reversed(module._modules.items()):
        if child is not None:
            yield from _newest_first(child, f"{prefix}{name}.")


def _sparse_weights(model: nn.Module) -> set[int]:
    """One that is tied to another kind of layer gets a dense gradient."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for name, parameter in module.named_parameters(recurse=False):
            (sparse if is_sparse and name == "weight" else dense).add(id(parameter))
    return sparse - dense
