"""`state_dict` and `load_state_dict`, and how a load or an edit reaches the other ranks.

Neither call waits for anybody. The change shows in the next rank status, and all ranks take it.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _lazy
from gradkv.torch._checkpoint import entries, settings, tree
from gradkv.torch._checkpoint.assigned_state import AssignedState
from gradkv.torch._checkpoint.entries import Entry, mismatch
from gradkv.torch._checkpoint.state import StateTensor, StoredState
from gradkv.torch._checkpoint.tree import Leaf
from gradkv.torch._params import checks
from gradkv.torch._params.masks import pick
from gradkv.torch._params.plan import Plan, Registry, Slot
from gradkv.torch._sync import collectives
from gradkv.torch._wrapped import Rule, Wrapped

_MASTERS = "master_weights"  # Beside "state", where torch.optim neither rounds nor keeps them.


class StateDict:
    """The registry must be up to date for each of its calls."""

    def __init__(self, store: Store, wrapped: Wrapped, registry: Registry) -> None:
        self.stored = StoredState(store, wrapped, registry)
        self.assigned = AssignedState(store, wrapped, registry)
        self._store = store
        self._wrapped = wrapped
        self._registry = registry
        self._loaded = False  # And the other ranks have not heard of it.

    def save(self) -> dict[str, Any]:
        checks.require_sync(self._store, "the optimizer's state")
        masters, saved = self.stored.masters, self._wrapped.pack()
        mine = {n: masters[s.index] for n, s in self._numbered() if s and s.index in masters}
        return saved | {_MASTERS: mine} if mine else saved

    def load(self, saved: dict[str, Any]) -> None:
        """Changes nothing unless all of it fits."""
        checks.require_sync(self._store, "the optimizer's state")
        if self._wrapped.has_rule:
            self._check_groups(saved)
            self._load_with_rule(saved)
        elif self._wrapped.assigns:  # Steps leave the given arrays alone, so the scalars too.
            self._wrapped.load(tree_map_only(Tensor, lambda t: t if t.dim() else t.clone(), saved))
        else:
            self._wrapped.load(saved)
        self._loaded = True

    def _load_with_rule(self, saved: dict[str, Any]) -> None:
        """The store's state stays in float32 on the host, where torch.optim would cast it."""
        rest, states, masters = dict(saved["state"]), {}, {}
        for group, theirs in zip(self._wrapped.groups, saved["param_groups"], strict=True):
            rule = self._wrapped.rule_for(theirs)
            for parameter, number in zip(group["params"], theirs["params"], strict=True):
                if not ((slot := self._registry.by_id.get(id(parameter))) and slot.stored):
                    continue
                entries.from_torch(rule, slot, state := rest.pop(number, {}))
                if state:
                    states[parameter] = {name: _copy(each) for name, each in state.items()}
                master = saved.get(_MASTERS, {}).get(number)
                if master is not None and rule.master_weights and parameter.element_size() == 2:
                    entries.check_array(f'the master of "{slot.name}"', slot.shape, master)
                    masters[slot.index] = entries.on_host(master)
        self._wrapped.load({"state": rest, "param_groups": saved["param_groups"]})
        self._wrapped.state.update(states)
        self.stored.masters = masters

    def _check_groups(self, saved: Mapping[str, Any]) -> None:
        groups = saved.get("param_groups")
        if not isinstance(saved.get("state"), Mapping) or not isinstance(groups, list | tuple):
            raise mismatch('it is not a dict with "state" and "param_groups"')
        if not all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups):
            raise mismatch('one of its groups is not a dict with a list of "params"')
        theirs, ours = ([len(g["params"]) for g in each] for each in (groups, self._wrapped.groups))
        if theirs != ours:
            raise mismatch(f"its groups have {theirs} parameters, and the optimizer's have {ours}")
        for group in groups:
            for missing in self._wrapped.missing_options(group):
                raise mismatch(f'one of its groups has no "{missing}"')

    def adopt(self, rules: list[Rule]) -> None:
        """Collective. Takes over any state that the wrapped optimizer has already, from rank 0."""
        states = self._wrapped.state.values()
        used = any(each and not (rules and entries.is_initial(rules[0], each)) for each in states)
        if any(collectives.gather_json(self._store, "state", used)) and not self._store._sits_out:
            checks.require_sync(self._store, "taking over an optimizer's state")
            self._loaded = self._store.rank == 0
            self.spread([1] + [0] * (self._store.num_workers - 1), {})

    def status(self, plan: Plan, rules: list[Rule]) -> tuple[int, dict[int, Entry]]:
        """A digest of what the other ranks have not heard of, or 0, and the entries in that."""
        changes = self.stored.changes(plan, rules) if rules else {}
        self._loaded |= self._wrapped.assigns and self.assigned.has_changed()
        if not (changes or self._loaded) or self._store.num_workers == 1:
            return int(bool(changes or self._loaded)), changes
        unheard = [changes, self._loaded and self._outside_store()]
        return collectives.digest(_outline(unheard)), changes

    def spread(self, digests: list[int], changes: dict[int, Entry]) -> None:
        """Collective. Gives all ranks the change that some have made."""
        source = next(rank for rank, digest in enumerate(digests) if digest)
        for rank, digest in enumerate(digests):
            if digest not in (0, digests[source]):
                raise Error(
                    "failed_precondition",
                    f"ranks {source} and {rank} have loaded or edited the optimizer's state "
                    "differently. Give it the same state on every rank, or on one alone.",
                )
        if not all(digests):
            sources = [rank for rank, digest in enumerate(digests) if digest] + self._store.members
            loaded, theirs = collectives.from_first(
                self._store, sources, lambda: self._describe(changes)
            )
            if not digests[self._store.rank]:
                changes = {index: Entry(*entry) for index, entry in theirs.items()}
                if loaded:
                    self._follow(*loaded)
        self._loaded = False
        self.assigned.has_changed()  # All have heard of it now.
        if changes:
            self.stored.write(changes)

    def restore(self, trees: dict[Slot, Any], read: Callable[[Slot, Leaf, Tensor], object]) -> None:
        """Collective. Replaces the state of all slots that have no rule. `read` fills an array."""
        plan, states = self._registry.plan, self._wrapped.state
        for slot in pick(plan.slots, plan.listed & ~plan.stateful):
            states.pop(slot.parameter, None)
            if slot in trees:
                states[slot.parameter] = tree.rebuild(trees[slot], partial(_made, read, slot))
            if slot in trees and plan.assigned[slot.index]:
                outlined, tensors = self.assigned.current(slot)
                self.assigned.publish(
                    {slot.index: outlined}, {slot.index: tensors} if self._store._leads else {}
                )
        self.assigned.has_changed()

    def for_joiner(self) -> Any:
        """All that a worker cannot read from the servers."""
        return settings.read(self._wrapped.groups), self._outside_store(), self.stored.progress()

    def take_over(self, groups: settings.Settings, saved: dict[str, Any], progress: Any) -> None:
        """From a member's `for_joiner`. Whatever this worker has loaded is older, and goes."""
        self._follow(groups, saved)
        self.stored.follow(progress)
        self._loaded = False

    def _describe(self, changes: dict[int, Entry]) -> object:
        """The store takes the arrays from rank 0, which therefore need not send them."""
        brief = self._store._leads
        theirs = {i: (s, dict.fromkeys(a) if brief else a) for i, (s, a) in changes.items()}
        groups = settings.read(self._wrapped.groups)
        return (groups, self._outside_store()) if self._loaded else None, theirs

    def _follow(self, groups: settings.Settings, saved: dict[str, Any]) -> None:
        mine = self._wrapped.pack()
        unshared = {number for number, slot in self._numbered() if not slot}
        own = {number: each for number, each in mine["state"].items() if number in unshared}
        self.load(saved | {"state": saved["state"] | own, "param_groups": mine["param_groups"]})
        settings.assign(self._wrapped.groups, groups)

    def _outside_store(self) -> dict[str, Any]:
        """The state_dict without the groups, the keys' state, and what is each rank's own."""
        saved = {key: each for key, each in self.save().items() if key != "param_groups"}
        left_out = {number for number, slot in self._numbered() if not slot or slot.rule}
        for part in saved.keys() & {"state", _MASTERS}:
            saved[part] = {n: each for n, each in saved[part].items() if n not in left_out}
        return saved

    def _numbered(self) -> Iterator[tuple[int, Slot | None]]:
        listed = (parameter for group in self._wrapped.groups for parameter in group["params"])
        return enumerate(map(self._registry.by_id.get, map(id, listed)))


def _made(read: Callable[[Slot, Leaf, Tensor], object], slot: Slot, leaf: Leaf) -> Tensor:
    tensor = tree.blank(leaf, tree.device_of(leaf, slot.parameter))
    tensor.fill_(leaf["value"]) if "value" in leaf else read(slot, leaf, tensor)
    return tensor


def _copy(value: Any) -> Any:
    is_array = isinstance(value, Tensor) and value.is_floating_point()
    return entries.on_host(value) if is_array else value


def _outline(value: object) -> object:
    """Has the same repr on all ranks that have the same."""
    if isinstance(value, StateTensor) and value._dense is None:
        return value._source[1:]
    if isinstance(value, Tensor):
        return collectives.digests([_lazy.opened(value).detach().to_dense()]).item()
    if isinstance(value, Mapping):
        return sorted((str(key), _outline(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    return value if isinstance(value, int | float | str) else type(value).__name__
