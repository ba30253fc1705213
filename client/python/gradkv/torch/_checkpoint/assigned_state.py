"""The optimizer's state for the slots that are assigned to one rank.

Between steps each of its arrays is a key, sharded as any other. So one rank can read all of it, and
none holds more than another. The wrapped optimizer's `state` has a StateTensor for each, and
every rank has the scalars. Anything else that is found there is taken by the next step.
"""

import weakref
from functools import partial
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
        store._read(key, "value", layout.summable(staged := out.contiguous()))
        return out.copy_(staged)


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
        """By parameter: a copy of its state, in ordinary tensors. Not collective."""
        currents = {slot.parameter: self.current(slot) for slot in slots}
        lazy: list[Any] = [t for _, each in currents.values() for t in each if self._is_unopened(t)]
        pulled = {t._source[1]: torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in lazy}
        if pulled:
            self._store.pull(list(pulled), list(map(layout.summable, pulled.values())))

        def copy(tensors: list[Any], leaf: Leaf) -> Any:
            if not self._is_unopened(tensor := tensors[leaf["number"]]):
                return tensor.clone()  # It may be the script's, which one rank alone would step.
            if (key := tensor._source[1]) not in pulled:  # The script has put it in two places.
                return tensor._value()
            return (
                _lazy.blank(tensor).copy_(pulled.pop(key)) if "strides" in leaf else pulled.pop(key)
            )

        return {p: tree.rebuild(each, partial(copy, its)) for p, (each, its) in currents.items()}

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
                key, number = self._key(index, leaf), leaf["number"]
                values[key] = _as_value(mine[index][number].to(gpu)) if index in mine else None
                if key not in self._tensors:
                    new[key] = _as_value(tree.blank(leaf, gpu or slots[index].parameter.device))
                elif (kept := self._tensors[key]()) is not None and kept is not olds[index].get(
                    number
                ):
                    self._detach(kept)
        if new:
            self._store._native.init(list(new), list(new.values()), is_state=True)
            self._store.set_optimizer(gradkv.Sum(), keys=list(new), reset=True)
        if values and (
            handle := self._store._training_step(
                list(values), list(values.values()), None, wait=False
            )
        ):
            handle.wait()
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
            device, before = tree.device_of(leaf, slot.parameter), old.get(leaf["number"])
            if "value" not in leaf:
                return self._tensor(self._key(slot.index, leaf), leaf, device)
            if (
                type(before) is Tensor
                and not before.dim()
                and str(before.dtype).endswith(f".{leaf['dtype']}")
            ):
                return before.fill_(leaf["value"])
            return tree.blank(leaf, device).fill_(leaf["value"])

        shown, state = (
            tree.rebuild(outlined, make),
            self._wrapped.state.setdefault(slot.parameter, {}),
        )
        state.clear()
        state.update(shown)
        self._heard[slot.index] = self.current(slot)

    def _tensor(self, key: str, leaf: Leaf, device: torch.device) -> Tensor:
        if (tensor := self._tensors.get(key, type(None))()) is None:
            like = tree.blank(leaf, "meta")
            (tensor,) = _KeyTensor.each_of([layout.form_of(like, like.dtype, device)])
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


def _as_value(tensor: Tensor) -> Tensor:
    return layout.summable(tensor.contiguous())


def _identity(outlined: Outlined) -> object:
    return repr(outlined[0]), list(map(id, outlined[1]))  # A NaN equals itself there.
