"""One call's ids for one table: the distinct rows that they need, and pooling those.

All of it is on the host and in float32, so only the pooled rows go to a GPU.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradkv import _core
from gradkv._errors import Error

if TYPE_CHECKING:
    from gradkv.torch._embedding.table import Table


@dataclass(frozen=True)
class Batch:
    """Each id of a plain lookup is a bag of its own."""

    distinct: Tensor
    places: Tensor  # For each id: its row among those, or -1 for padding in a bag.
    edges: Tensor | None = None  # Bag i is places[edges[i] : edges[i + 1]].
    shape: tuple[int, ...] = ()  # Of the result, without the rows' width.
    mean: bool = False
    weights: Tensor | None = None

    @classmethod
    def of(cls, table: "Table", ids: Tensor) -> "Batch":
        """`ids` are as `flat_ids` gives them."""
        distinct, places = torch.empty_like(ids), torch.empty_like(ids)
        skipped = table.padding_idx if table.pools else None
        arrays = ids.numpy(), distinct.numpy(), places.numpy()
        count = _core.find_distinct(arrays[0], table.shape[0], table.hashed, skipped, *arrays[1:])
        return cls(distinct[:count], places)

    def in_bags(self, shape: tuple[int, ...], edges: Tensor | None = None, **terms: Any) -> "Batch":
        edges = torch.arange(len(self.places) + 1, device="cpu") if edges is None else edges
        return replace(self, edges=edges, shape=shape, **terms)

    def pool(self, rows: Tensor) -> Tensor:
        pooled = torch.empty(*self.shape, rows.shape[1], dtype=torch.float32, device="cpu")
        _core.pool_bags(*self._terms(), _floats(rows), pooled.view(-1, rows.shape[1]).numpy())
        return pooled

    def unpool(self, gradient: Tensor) -> Tensor:
        width = gradient.shape[-1]
        rows = torch.empty(len(self.distinct), width, dtype=torch.float32, device="cpu")
        _core.unpool_bags(*self._terms(), _floats(gradient).reshape(-1, width), rows.numpy())
        return rows

    def _terms(self) -> tuple[Any, Any, Any, bool]:
        assert self.edges is not None
        weights = None if self.weights is None else _floats(self.weights).reshape(-1)
        return self.places.numpy(), self.edges.numpy(), weights, self.mean


def _floats(tensor: Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


def flat_ids(ids: object, name: str = "ids") -> Tensor:
    found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
    if isinstance(found, str) or found.is_floating_point or found.is_complex or found == torch.bool:
        message = f"an Embedding's {name} must be a tensor of integers, not {found}."
        raise Error("invalid_argument", message)
    assert isinstance(ids, Tensor)
    return ids.to("cpu", torch.int64).contiguous().view(-1)


def hash_ids(ids: Tensor, rows: int) -> Tensor:
    """The rows that `hashed=True` takes ids to, in operations that `torch.export` can follow."""

    def mixed(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))

    # SplitMix64, on signed numbers that wrap.
    bits = mixed(ids.long() + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = mixed(mixed(bits, 27) * (0x94D049BB133111EB - 2**64), 31)
    return torch.remainder(bits % rows + (bits < 0) * (2**64 % rows), rows)


def edges_of(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """As nn.EmbeddingBag reads its arguments."""
    if ids.dim() == 2 and offsets is None:
        return torch.arange(len(ids) + 1, device="cpu") * ids.shape[1]
    if ids.dim() != 1 or not isinstance(offsets, Tensor) or offsets.dim() != 1:
        raise Error(
            "invalid_argument",
            "an EmbeddingBag takes ids of two dimensions, or ids and offsets of one each.",
        )
    edges = flat_ids(offsets, "offsets")
    edges = (
        edges.clone() if include_last_offset else torch.cat([edges, edges.new_tensor([len(ids)])])
    )
    values = edges.numpy()
    is_whole = len(values) > 0 and values[-1] <= len(ids) and (len(values) == 1 or values[0] == 0)
    if not is_whole or (values[1:] < values[:-1]).any():
        raise Error(
            "invalid_argument",
            f"an EmbeddingBag's offsets must start at 0, and rise to at most the {len(ids)} ids.",
        )
    return edges
