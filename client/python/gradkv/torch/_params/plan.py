"""The parameter registry, and what a pass or a step needs of it as masks and lists."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from gradkv._store import Store
from gradkv.torch._embedding.table import Table
from gradkv.torch._params import assignment, layout
from gradkv.torch._params.masks import Mask, exist, get_each, mask, pick, take

_NARROW = (torch.float32, torch.float16, torch.bfloat16)

Admitted = tuple[str, dict[int, str]]
"""Keys that were made together: their registry's namespace, and each by its slot's index."""


@dataclass(eq=False)
class Slot:
    """One parameter. It gets a key once it is trainable, so a frozen one costs nothing."""

    index: int
    parameter: Tensor
    name: str
    sparse: bool = False
    table: Table | None = None
    group: int = -1
    listed: bool = False  # It has been in one of the optimizer's groups.
    stored: bool = False  # The store updates it, and not the wrapped optimizer.
    cost: int = 0  # Of its step, if it is assigned: the wrapped optimizer steps it on one rank.
    owned: bool = False  # This optimizer averages its gradient. Of several that know it, one does.
    key: str = ""
    admitted_as: tuple[torch.dtype, torch.Size] | None = None
    order: layout.Order = None
    lent_at: int = 0  # The address of the memory that the store has lent for it.
    rule: str = ""  # The name of the rule that its key has.

    def home(self, optimizers_store: Store) -> tuple[Store, str]:
        return (self.table.store, self.table.key) if self.table else (optimizers_store, self.key)

    @property
    def shape(self) -> torch.Size:
        return self.table.shape if self.table else self.parameter.shape


class Registry:
    """It holds no module, so that the modules can hold it."""

    def __init__(self, namespace: str, ranks: int) -> None:
        self.ranks = ranks
        self.namespace = namespace
        self.slots: list[Slot] = []
        self.by_id: dict[int, Slot] = {}
        self.admitted: list[Admitted] = []  # All of an elastic store's registries share it.
        self.has_sync_batch_norm = False
        self.queues = False  # A round has no server to wait for, so a GPU can queue all of it.
        self.gpu: torch.device | None = None  # The store sums there. An emulated one is "cpu".

    def add(self, parameter: Tensor, name: str) -> Slot:
        self.slots.append(Slot(len(self.slots), parameter, name))
        return self.by_id.setdefault(id(parameter), self.slots[-1])

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.slots, self.gpu, self.queues, self.ranks)

    def changed(self) -> None:
        """Call it after a slot has changed."""
        vars(self).pop("plan", None)


class Plan:
    """Its masks and lists have one entry for each slot."""

    def __init__(
        self, slots: list[Slot], gpu: torch.device | None, queues: bool, ranks: int
    ) -> None:
        self.gpu = gpu
        self.queues_on = gpu if queues else None
        self.slots = list(slots)
        self.parameters: list[Tensor] = get_each(slots, "parameter")
        self.keys: list[str] = get_each(slots, "key")
        self.group_of = np.array(get_each(slots, "group"), np.intp)
        self.rules = np.array(get_each(slots, "rule"), np.str_)
        self.lent_at = np.array(get_each(slots, "lent_at"), np.int64)
        self.on_cpu = mask(get_each(self.parameters, "is_cpu"))
        self.away = mask(gpu not in (None, each.device) for each in self.parameters)

        self.listed = self.group_of >= 0
        self.owned = mask(get_each(slots, "owned"))
        self.keyed = exist(get_each(slots, "admitted_as"))
        self.tables = exist(get_each(slots, "table"))
        self.sparse = mask(get_each(slots, "sparse"))
        dense = ~self.tables & ~self.sparse
        self.narrow = dense & mask(map(is_narrow, self.parameters))
        self.wide = dense & ~self.narrow
        self.bucketed = self.owned & self.keyed & self.narrow
        self.bucketed_bytes = sum(get_each(pick(self.parameters, self.bucketed), "nbytes"))
        self.stateful = self.listed & mask(get_each(slots, "stored"))
        self.stored = self.stateful & ~self.tables
        self.assigned = self.listed & mask(get_each(slots, "cost"))
        self.fallback = self.listed & ~self.stateful & ~self.assigned
        self.lazy = self.stored | self.assigned  # No rank needs `.grad`, and rounds write them.

        dealt = pick(slots, self.assigned & self.keyed)
        sizes = {slot.index: slot.parameter.nbytes for slot in dealt}
        self.waves = assignment.deal({slot.index: slot.cost for slot in dealt}, sizes, ranks)
        self.steppers = np.full(len(slots), -1)
        for wave in self.waves:
            self.steppers[list(wave)] = list(wave.values())

        facts = (self.group_of, self.owned, self.keyed, self.stateful, self.assigned)
        self.digest = zlib.crc32(b"".join(each.tobytes() for each in facts))
        self._orders = [slot.order or tuple(range(slot.parameter.dim())) for slot in slots]
        self._permutes = any(get_each(slots, "order"))

    def mask_of(self, indices: list[int]) -> Mask:
        return np.bincount(indices, minlength=len(self.slots)) > 0

    def gradients(self) -> list[Tensor]:
        """Any of them may be None."""
        return get_each(self.parameters, "grad")

    def trainable(self) -> Mask:
        return mask(get_each(self.parameters, "requires_grad"))

    def arrange(self, tensors: list[Tensor], indices: list[int]) -> list[Tensor]:
        """Views with their dimensions in the order of those slots' keys."""
        if not self._permutes:
            return tensors
        return list(map(Tensor.permute, tensors, take(self._orders, indices)))

    def flatten(self, tensors: list[Tensor], indices: list[int]) -> list[Tensor]:
        """As the store takes them, which for other strides or another device is a copy."""
        if self.away.any():
            tensors = list(map(Tensor.to, tensors, repeat(self.gpu)))
        return list(map(Tensor.contiguous, self.arrange(tensors, indices)))

    @cached_property
    def staged(self) -> layout.Staged:
        """The weights as the store takes them."""
        nothing = torch.empty(0, device=self.gpu)
        pairs = zip(self.slots, self.stored & self.keyed, strict=True)
        weights = [layout.arrange(s.parameter, s.order) if used else nothing for s, used in pairs]
        # Through .data, since a view would count twice among the users of the memory.
        weights = [
            each.data if s.order else each for s, each in zip(self.slots, weights, strict=True)
        ]
        return layout.Staged(weights, device=self.gpu)

    @cached_property
    def on_stream(self) -> Tensor | None:
        """To the store a tensor stands for the current stream of its GPU."""
        return None if self.gpu is None else torch.empty(1, device=self.gpu)

    @cached_property
    def places(self) -> list[tuple[int, str, layout.Order, weakref.ref[Tensor]]]:
        """What a gradient knows of its slot. A strong reference would be a cycle through C++."""
        return [(s.index, s.key, s.order, weakref.ref(s.parameter)) for s in self.slots]

    @cached_property
    def forms(self) -> list[tuple[object, ...]]:
        """The arguments that make a lazy tensor in the form of each gradient."""
        return [layout.form_of(each, each.dtype, each.device) for each in self.parameters]


def is_narrow(parameter: Tensor) -> bool:
    """Whether the store's rules, which work in float32, can update it."""
    return parameter.dtype in _NARROW
