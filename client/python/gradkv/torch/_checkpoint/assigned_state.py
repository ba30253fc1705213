"""The optimizer's state for the slots that are assigned to one rank.

Between steps each of its arrays is a key, sharded as any other. So one rank can read all of it, and
none holds more than another. The wrapped optimizer's `state` has a StateTensor for each, and
every rank has the scalars. Anything else that is found there is taken by the next step.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

import gradkv
from gradkv._store import Store
from gradkv.torch import _lazy
from gradkv.torch._checkpoint import tree
from gradkv.torch._checkpoint.state import StateTensor
from gradkv.torch._checkpoint.tree import Leaf
from gradkv.torch._params import layout
from gradkv.torch._params.plan import Registry, Slot
from gradkv.torch._sync import collectives
from gradkv.torch._wrapped import Wrapped

Outlined = tuple[Any, list[Tensor]]  # A tree, and its tensors.


class _KeyTensor(StateTensor):
    def _read(self, out: Tensor) -> Tensor:
        store, key, *_ = self._source
        store._read(key, "value", layout.summable(out))
        return out


class AssignedState:
    def __init__(self, store: Store, wrapped: Wrapped, registry: Registry) -> None:
        self.opened: dict[int, StateTensor] = {}  # Those that have a copy, by id.
        self._store = store
        self._wrapped = wrapped
        self._registry = registry
        self._tensors: dict[str, weakref.ref[StateTensor]] = {}  # By key.
        self._heard: dict[int, Outlined] = {}  # By slot: what all ranks last agreed on.
        store._before_close.append(weakref.WeakMethod(self._let_go))

    def current(self, slot: Slot) -> Outlined:
        tensors: list[Tensor] = []
        return tree.outline(self._wrapped.state.get(slot.parameter, {}), tensors), tensors

    def has_changed(self) -> bool:
        """Whether the script has edited or replaced any since the last call."""
        opened = list(self.opened.values())
        digests = collectives.digests(list(map(_lazy.opened, opened))).tolist()
        changed: bool = digests != [each._digest for each in opened]
        for tensor, digest in zip(opened, digests, strict=True):
            tensor._digest = digest
        for index, before in self._heard.items():
            now = self._heard[index] = self.current(self._registry.slots[index])
            changed |= _identity(now) != _identity(before)
        return changed

    def fetch(self, slots: list[Slot]) -> dict[Tensor, Any]:
        """By parameter: its state in ordinary tensors. Not collective."""
        keys, outs, states = [], [], {}
        for slot in slots:
            outlined, tensors = self.current(slot)
            for number, tensor in enumerate(tensors):
                if self._is_unopened(tensor):
                    tensors[number] = _lazy.blank(tensor)  # type: ignore[arg-type]
                    keys.append(tensor._source[1])  # type: ignore[attr-defined]
                    outs.append(layout.summable(tensors[number]))
                elif isinstance(tensor, _lazy.Lazy):
                    tensors[number] = tensor._value().clone()
            states[slot.parameter] = tree.rebuild(outlined, lambda at, of=tensors: of[at["number"]])  # type: ignore[misc]
        unique = dict(zip(keys, outs, strict=True))  # The script may have put one in two places.
        if unique:
            self._store.pull(list(unique), list(unique.values()))
        for key, out in zip(keys, outs, strict=True):
            out.copy_(unique[key])
        return states

    def _is_unopened(self, tensor: Tensor) -> bool:
        return isinstance(tensor, _KeyTensor) and tensor._state() is self and tensor._dense is None

    def publish(self, trees: dict[int, Any], mine: dict[int, list[Tensor]]) -> None:
        """Collective. The new state of those slots, each of which has its tensors on one rank."""
        slots, gpu = self._registry.slots, self._registry.gpu
        values: dict[str, Tensor | None] = {}
        new: dict[str, Tensor] = {}
        olds = {index: self._take_old(slots[index]) for index in trees}
        for index, outlined in trees.items():
            for leaf in tree.arrays_in(outlined):
                key, value = (
                    self._key(index, leaf),
                    mine.get(index, {leaf["number"]: None})[leaf["number"]],
                )
                values[key] = None if value is None else layout.summable(value.to(gpu).contiguous())
                if key not in self._tensors:
                    new[key] = layout.summable(
                        torch.zeros(**tree.form_of(leaf, slots[index].parameter)).to(gpu)
                    )
                elif (kept := self._tensors[key]()) is not None and kept is not olds[index].get(
                    leaf["number"]
                ):
                    self._detach(kept)
        if new:
            self._store._native.init(list(new), list(new.values()), is_state=True)
            self._store.set_optimizer(gradkv.Sum(), keys=list(new), reset=True)
        if values:
            self._store._training_step(list(values), list(values.values()), None)
        for index, outlined in trees.items():
            self._show(slots[index], outlined, olds[index])

    def _take_old(self, slot: Slot) -> dict[int, Tensor]:
        """After it, a tensor that was shown and replaced lives only if the script has kept it."""
        self._heard.pop(slot.index, None)
        return dict(enumerate(self.current(slot)[1]))

    def _key(self, index: int, leaf: Leaf) -> str:
        return f"{self._registry.namespace}/state/{index}/" + "{number}/{dtype}{shape}".format(
            **leaf
        )

    def _detach(self, tensor: StateTensor) -> None:
        tensor._dense = tensor._value()
        self.opened.pop(id(tensor), None)
        self._tensors[tensor._source[1]] = type(None)  # type: ignore[assignment]

    def _show(self, slot: Slot, outlined: Any, old: dict[int, Tensor]) -> None:
        """Each tensor that is there already stays, so what the script has kept is live."""

        def make(leaf: Leaf) -> Tensor:
            form, before = tree.form_of(leaf, slot.parameter), old.get(leaf["number"])
            if "value" not in leaf:
                return self._tensor(self._key(slot.index, leaf), form)
            fits = type(before) is Tensor and before.dim() == 0 and before.dtype == form["dtype"]
            return (before if fits else torch.empty(**form)).fill_(leaf["value"])  # type: ignore[union-attr]

        shown, state = (
            tree.rebuild(outlined, make),
            self._wrapped.state.setdefault(slot.parameter, {}),
        )
        state.clear()
        state.update(shown)
        self._heard[slot.index] = self.current(slot)

    def _tensor(self, key: str, form: dict[str, Any]) -> Tensor:
        if (tensor := self._tensors.get(key, type(None))()) is None:
            like = torch.empty(form["size"], device="meta")
            (tensor,) = _KeyTensor.each_of([layout.form_of(like, form["dtype"], form["device"])])
            tensor._source, tensor._state = (self._store, key, "value", None), weakref.ref(self)
            self._tensors[key] = weakref.ref(tensor)
        elif self.opened.pop(id(tensor), None) is not None:
            tensor._refresh()
        return tensor

    def _let_go(self) -> None:
        """Before the store closes. The optimizer is left with tensors that raise when read."""
        slots = [self._registry.slots[index] for index in self._heard if self._wrapped.optimizer]
        trees = [self.current(slot)[0] for slot in slots]
        self._heard.clear()
        self.opened.clear()
        for slot in slots:
            self._wrapped.state.pop(slot.parameter, None)
        for reference in list(self._tensors.values()):
            if (kept := reference()) is not None:
                self._detach(kept)
        for slot, outlined in zip(slots, trees, strict=True):
            self._show(slot, outlined, {})


def _identity(outlined: Outlined) -> object:
    return repr(outlined[0]), list(map(id, outlined[1]))  # A NaN equals itself there.
