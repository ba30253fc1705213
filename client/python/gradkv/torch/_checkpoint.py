"""`state_dict` and `load_state_dict`: the store's state and the wrapped optimizer's, as one.

Neither waits for other ranks. A load shows in the next vote, and then all ranks take rank 0's.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradkv._errors import Error
from gradkv._optimizers import Optimizer as Rule
from gradkv._store import Store
from gradkv.torch import _checks, _edits, _entries, _gather, _rules, _settings, _state_view, _vote
from gradkv.torch._entries import Entry, mismatch
from gradkv.torch._plan import Slot
from gradkv.torch._roster import Roster
from gradkv.torch._state import StoredState, needs_master
from gradkv.torch._wrapped import Wrapped

_MASTERS = "master_weights"  # Beside "state", where torch.optim neither rounds nor keeps them.


class Checkpoint:
    def __init__(
        self,
        store: Store,
        wrapped: Wrapped,
        roster: Roster,
        stored: StoredState,
        rule_for: Callable[[dict[str, Any]], Rule],
    ) -> None:
        self.loaded = 0
        """The digest of a load that the other ranks have not heard of, or 0."""
        self._store = store
        self._wrapped = wrapped
        self._roster = roster
        self._stored = stored
        self._rule_for = rule_for
        self._prefilled: set[int] = set()  # Slots that have Adagrad's state from before any step.

    def save(self) -> dict[str, Any]:
        _checks.require_sync(self._store, "the optimizer's state")
        if not self._wrapped.has_rule:
            return self._wrapped.pack()
        state, masters = {}, {}
        for number, (parameter, group) in enumerate(self._listed()):
            if (slot := self._stored_slot(parameter)) is None:
                if parameter in self._wrapped.state:
                    state[parameter] = self._wrapped.state[parameter]
                continue
            entry = self._entry(slot)
            if mine := _entries.to_torch(self._rule_for(group), entry):
                state[parameter] = mine
            if "master" in entry.arrays:
                masters[number] = entry.arrays["master"]
        return self._wrapped.pack(state) | ({_MASTERS: masters} if masters else {})

    def holders(self) -> list[Tensor]:
        return [parameter for parameter, _ in self._listed() if self.has_state(parameter)]

    def has_state(self, parameter: object) -> bool:
        _checks.require_sync(self._store, "the optimizer's state")
        if (slot := self._stored_slot(parameter)) is None:
            return parameter in self._wrapped.state
        return self._stored.has_moments(slot) or slot.index in self._prefilled

    def state_of(self, parameter: Tensor) -> Any:
        _checks.require_sync(self._store, "the optimizer's state")
        if parameter in self._wrapped.state:
            return self._wrapped.state[parameter]
        if (slot := self._stored_slot(parameter)) is None:
            return _state_view.read_only({})
        rule = self._rule_for(self._wrapped.groups[0])  # Only its kind matters.
        return _state_view.read_only(_entries.to_torch(rule, self._entry(slot)))

    def load(self, saved: dict[str, Any]) -> None:
        """Changes nothing unless all of it fits."""
        _checks.require_sync(self._store, "the optimizer's state")
        self._roster.plan()
        self._check_groups(saved)
        if self._wrapped.has_rule:
            self._load_with_rule(saved)
        else:
            self._wrapped.load(saved)
        alone = self._store.num_workers == 1
        self.loaded = 1 if alone else _vote.digest(_outline([self._stored.waiting, self._own()]))

    def adopt(self) -> None:
        """Collective. Takes over the state that rank 0's wrapped optimizer has already."""
        optimizer, state = self._wrapped.optimizer, self._wrapped.state
        used = any(each and not _entries.is_initial(optimizer, each) for each in state.values())
        leads = self._store.rank == 0
        if _gather.gather(self._store, "state", bytes([used]))[0][0]:
            _checks.require_sync(self._store, "taking over an optimizer's state")
            if leads:
                self.load(self._wrapped.pack())
            self.spread([1] + [0] * (self._store.num_workers - 1))
            return
        saved = self._wrapped.pack()
        if used:
            saved["state"] = {}
        if self._wrapped.has_rule and state:
            self._load_with_rule(saved)
        elif used:
            self._wrapped.load(saved)

    def spread(self, loaded: list[int]) -> None:
        """Collective. Gives rank 0's load to the ranks that made none; `loaded` has each digest."""
        for rank, theirs in enumerate(loaded):
            if theirs not in (0, loaded[0]):
                what = "another state than rank 0" if loaded[0] else "a state, and rank 0 did not"
                raise Error(
                    "failed_precondition",
                    f"rank {rank} loaded {what}. Call load_state_dict() with the same state on "
                    "every rank, or on rank 0 alone.",
                )
        if not all(loaded):
            mine = self._describe_load() if self._store.rank == 0 else b""
            self._follow(_read_description(_gather.gather(self._store, "state", mine)[0]), loaded)
        self.loaded = 0
        for slot in self._roster.slots:
            slot.decoupled = None  # So its key starts again.
        self._roster.forget_plan()

    def _describe_load(self) -> bytes:
        """Without the arrays that are about to be written, which the store takes from rank 0."""
        slots = self._roster.slots
        waiting = {
            index: (steps, dict.fromkeys(arrays) if slots[index].keyed else arrays)
            for index, (steps, arrays) in self._stored.waiting.items()
        }
        settings = _settings.read(self._wrapped.groups)
        file = io.BytesIO()
        torch.save((settings, waiting, sorted(self._prefilled), self._own()), file)
        return file.getvalue()

    def _follow(self, description: tuple[Any, ...], loaded: list[int]) -> None:
        settings, waiting, prefilled, own = description
        if not loaded[self._store.rank]:
            self._wrapped.load(own | {"param_groups": self._wrapped.pack()["param_groups"]})
            _settings.assign(self._wrapped.groups, settings)
            self._stored.replace({index: Entry(*entry) for index, entry in waiting.items()})
            self._prefilled = set(prefilled)

    def _load_with_rule(self, saved: dict[str, Any]) -> None:
        own: dict[Any, Any] = {}
        entries, prefilled = {}, set()
        unclaimed, masters = dict(saved["state"]), saved.get(_MASTERS, {})
        for group, theirs in zip(self._wrapped.groups, saved["param_groups"], strict=True):
            rule = self._rule_for(theirs)
            for parameter, number in zip(group["params"], theirs["params"], strict=True):
                slot, state = self._roster.slot_of(parameter), unclaimed.pop(number, {})
                assert slot is not None  # The plan has one for each.
                _entries.check(rule, slot.name, _shape_in(state, slot), state)
                if slot.sparse:
                    own |= {number: state} if state else {}
                    continue
                if _entries.is_initial(self._wrapped.optimizer, state):
                    prefilled.add(slot.index)
                    continue
                entry = _entries.from_torch(rule, state)
                if number in masters and vars(rule)["master_weights"] and needs_master(slot):
                    _entries.check_array(
                        f'the master of "{slot.name}"', slot.shape, masters[number]
                    )
                    entry.arrays["master"] = _entries.on_host(masters[number])
                if entry.arrays:
                    entries[slot.index] = entry
        if unclaimed:
            raise mismatch(f"it has state for {next(iter(unclaimed))!r}, which is in no group")
        self._wrapped.load({"state": own, "param_groups": saved["param_groups"]})
        self._stored.replace(entries)
        self._prefilled = prefilled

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
            _rules.check_group(group)
            if not self._wrapped.has_rule:
                continue
            if missing := _rules.missing_options(self._wrapped.optimizer, group):
                raise mismatch(f'one of its groups has no "{missing[0]}"')

    def _listed(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        return ((p, group) for group in self._wrapped.groups for p in group["params"])

    def _stored_slot(self, parameter: object) -> Slot | None:
        slot = self._roster.slot_of(parameter)
        return None if slot is None or slot.sparse else slot

    def _entry(self, slot: Slot) -> Entry:
        entry = self._stored.read(slot)
        if not entry.arrays and slot.index in self._prefilled:
            initial = self._wrapped.optimizer.defaults["initial_accumulator_value"]
            like = slot.parameter if not slot.table else torch.empty(slot.shape, device="meta")
            sums = torch.full_like(like, initial, dtype=torch.float32, device="cpu")
            entry.arrays["squares"] = sums
        return entry

    def _own(self) -> dict[str, Any]:
        """The wrapped optimizer's own state_dict, without the groups."""
        return {key: each for key, each in self._wrapped.pack().items() if key != "param_groups"}


def _shape_in(state: Any, slot: Slot) -> torch.Size:
    """Before its first step, Adagrad has a state in the shape of a table's empty stand-in."""
    sums = state.get("sum") if isinstance(state, Mapping) else None
    unused = isinstance(sums, Tensor) and not sums.numel() and state.get("step") == 0
    return slot.parameter.shape if unused else slot.shape


def _read_description(data: bytearray) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Error(
            "unimplemented",
            "the optimizer's state holds objects other than tensors and numbers, which are not "
            "sent between ranks. Call load_state_dict() on every rank, after wrapping.",
        ) from None


def _outline(value: object) -> object:
    """Has the same repr on all ranks that loaded the same."""
    if isinstance(value, Tensor):
        return _edits.checksum(value.to_dense())
    if isinstance(value, Mapping):
        return sorted((str(key), _outline(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    return value if isinstance(value, int | float | str) else type(value).__name__
