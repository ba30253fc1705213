"""What a step needs to know of the parameters, worked out once and kept while nothing changes."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gradkv.torch import _layout, _samples
from gradkv.torch._masks import Mask, pick
from gradkv.torch._table import Table


@dataclass
class Slot:
    """One parameter. It gets keys once it is trainable, so a frozen one costs nothing."""

    index: int
    parameter: Tensor
    name: str
    key: str
    sparse: bool
    table: Table | None
    listed: bool = False
    """In a group. Others are followed only to average them, as DistributedDataParallel would."""
    admitted_as: tuple[torch.dtype, torch.Size] | None = None
    order: _layout.Order = None
    keyed: bool = False
    """The store has a key for its weights."""
    decoupled: bool | None = None
    """Which kind of weight decay its key's rule has. None until the store has that rule."""

    @property
    def shape(self) -> torch.Size:
        return self.table.shape if self.table else self.parameter.shape


class Plan:
    """The masks have one entry for each slot. A slot that takes no part is in none of them."""

    def __init__(
        self,
        weights: dict[str, Tensor],
        slots: list[Slot],
        group_of: list[int],
        active: list[bool],
        num_groups: int,
        has_rule: bool,
    ) -> None:
        self.weights = weights
        """All of the model's parameters by name, apart from tables' stand-ins."""
        self.slots = list(slots)
        self.parameters = [slot.parameter for slot in slots]
        self.keys = [slot.key for slot in slots]
        self.group_of = np.array(group_of, np.intp)
        self._num_groups = num_groups

        self.active = _mask(active)
        self.listed = self.active & (self.group_of >= 0)
        self.frozen = ~self.active & (self.group_of >= 0)
        self.tables = self.active & _mask(slot.table is not None for slot in slots)
        self.sparse = self.active & _mask(slot.sparse for slot in slots)
        self.dense = self.active & ~self.tables & ~self.sparse
        self.stored = self.dense & self.listed & has_rule
        """Updated by a training step of the store."""
        self.delegated = self.listed & ~self.stored & ~self.tables
        """Updated by the wrapped optimizer."""

        self.unadmitted = self.active & _mask(slot.admitted_as is None for slot in slots)
        self.keyed = _mask(slot.keyed for slot in slots)
        self.ruled = _mask(slot.decoupled is not None for slot in slots)
        self.decoupled = _mask(bool(slot.decoupled) for slot in slots)
        self.unruled = (self.stored | self.tables) & ~self.ruled
        self.digest = zlib.crc32(self.group_of.tobytes() + self.active.tobytes())

    def gradients(self, slots: Mask) -> list[Tensor]:
        return list(map(attrgetter("grad"), pick(self.parameters, slots)))

    @cached_property
    def stored_keys(self) -> list[list[str]]:
        """By group."""
        return [pick(self.keys, self.stored & group) for group in self._groups()]

    @cached_property
    def delegated_parameters(self) -> list[list[Tensor]]:
        """By group."""
        return [pick(self.parameters, self.delegated & group) for group in self._groups()]

    @cached_property
    def staged(self) -> _layout.Staged:
        """The weights as the store takes them, by slot."""
        nothing = torch.empty(0)
        pairs = zip(self.slots, self.stored, strict=True)
        return _layout.Staged(
            [_layout.arrange(s.parameter, s.order) if stored else nothing for s, stored in pairs]
        )

    @cached_property
    def places(self) -> list[Tensor]:
        """By slot: the elements that stand for a weight or its gradient in a checksum."""
        return list(map(_samples.places_in, self.parameters))

    def _groups(self) -> Iterable[Mask]:
        return (self.group_of == number for number in range(self._num_groups))


def _mask(values: Iterable[bool]) -> Mask:
    return np.fromiter(values, np.bool_)
