"""Embedding: a lookup table that stays in the store."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import gradkv
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._embedding.placeholder import Weight
from gradkv.torch._embedding.table import Table

# Numbers the tables that were given each store, which gives each its own key.
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()


class Embedding(nn.Module):
    """Like `nn.Embedding`, but the table is in the store and a worker holds only its batch's rows.

    `DistributedOptimizer` trains it by its group's rule, lazily: a step changes only the rows that
    some worker looked up, and their state. A lookup is not collective.

    `weight` is an empty placeholder, for parameter groups, `.to()` and freezing. `state_dict()` has
    the whole table under that name, on the host. Once the table is in a store, `load_state_dict`
    is collective and rank 0's rows win.

    Args:
        rows: How many ids there are.
        width: The length of a row.
        store: A backend's name or a store, which makes construction collective. By default the
            table is made when the optimizer is wrapped: in its store, or in host memory if that
            is on GPUs.
        initializer: `gradkv.Normal`, `Uniform` or `Constant`. By default N(0, 1), with a seed that
            rank 0 draws from PyTorch's generator.
        dtype: float32, float16 or bfloat16.
        device: Where lookups put their rows.
        padding_idx: A row that starts as zeros and gets no gradient.
        sparse: Only True, since updates are always lazy.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        store: str | Store | None = None,
        initializer: gradkv.Normal | gradkv.Uniform | gradkv.Constant | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        padding_idx: int | None = None,
        sparse: bool = True,
    ) -> None:
        super().__init__()
        if not sparse:
            raise Error(
                "invalid_argument",
                "an Embedding's steps change only the rows that were looked up. Leave out "
                "sparse=False, or use nn.Embedding.",
            )
        rows, width = _integer("rows", rows, 1), _integer("width", width, 1)
        if padding_idx is not None:
            padding_idx = _integer("padding_idx", padding_idx, -rows, rows) % rows
        _check_types(store, initializer, dtype)
        self.weight = Weight(torch.empty(0, width, dtype=dtype, device=device))
        self._table = Table(self.weight, rows, initializer, padding_idx)
        if isinstance(store, str):
            # Left to itself, "device" would open every GPU, or the one with this rank.
            gpus = [self.weight.device] if self.weight.is_cuda else None
            store = gradkv.create(store, devices=gpus)
        if store is not None:
            number = next(_numbers.setdefault(store, itertools.count()))
            self._table.create(store, f"embedding{number}")

    @property
    def num_embeddings(self) -> int:
        """`rows`, by nn.Embedding's name."""
        return self._table.shape[0]

    @property
    def embedding_dim(self) -> int:
        """`width`, by nn.Embedding's name."""
        return self._table.shape[1]

    @property
    def padding_idx(self) -> int | None:
        """The row that gets no gradient."""
        return self._table.padding_idx

    @property
    def store(self) -> Store:
        """The store that holds the table."""
        return self._table.store

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: Tensor) -> Tensor:
        """The rows of `ids`, which are integers of any shape."""
        table = self._own_table()
        _check_id_type(ids)
        unique, places = torch.unique(ids.to(self.weight.device, torch.int64), return_inverse=True)
        _check_id_range(unique, self.num_embeddings)
        if torch.is_grad_enabled() and self.weight.requires_grad:
            table.check_dtype()
        rows = _Pull.apply(self.weight, table, unique)
        return nn.functional.embedding(places, rows)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

    def __getstate__(self) -> Any:
        self._table.weight.with_table = True
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def _own_table(self) -> Table:
        if self.weight is not self._table.weight:
            raise Error(
                "failed_precondition",
                "an Embedding's weight was replaced, but it only stands for the table. To set the "
                "rows, call load_state_dict. To share a table, share the module.",
            )
        return self._table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        table = self._own_table()
        with torch._C.DisableTorchFunctionSubclass():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.weight.__class__ = Weight  # Some conversions, as from "meta", make a plain Parameter.
        table.weight = self.weight
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._own_table().read()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing_keys, unexpected_keys, error_msgs = rest
        table, key = self._own_table(), f"{prefix}weight"

        # Module runs the hooks and loads what a subclass adds, but must not see the placeholder.
        self._parameters["weight"] = None
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._parameters["weight"] = table.weight
        if key in unexpected_keys:
            unexpected_keys.remove(key)

        whole = state_dict.get(key)
        if key not in state_dict:
            missing_keys.append(key)
        elif not isinstance(whole, Tensor) or whole.shape != table.shape:
            found = list(whole.shape) if isinstance(whole, Tensor) else type(whole).__name__
            error_msgs.append(
                f"size mismatch for {key}: the checkpoint has {found}, and the table is a tensor "
                f"of shape {list(table.shape)}."
            )
        else:
            table.write(whole)


class _Pull(torch.autograd.Function):
    """The placeholder is an input so that autograd comes here only if it wants its gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: Table, ids: Tensor) -> Tensor:
        ctx.table, ctx.ids = table, ids
        return table.pull(ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        if ctx.table.weight.requires_grad:  # It may have been frozen since.
            ctx.table.accumulate(ctx.ids, gradients[0].detach())
        return None, None, None


def _integer(name: str, value: Any, least: int, end: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (end is not None and number >= end):
        bounds = f"of at least {least}" if end is None else f"from {least} to {end - 1}"
        raise Error("invalid_argument", f"{name} must be an integer {bounds}, not {value!r}.")
    return number


def _check_types(store: object, initializer: object, dtype: object) -> None:
    if not isinstance(store, str | Store | None):
        problem = f"store must be a backend's name or a gradkv.Store, not {type(store).__name__}."
    elif not isinstance(initializer, gradkv.Normal | gradkv.Uniform | gradkv.Constant | None):
        problem = (
            "initializer must be a gradkv.Normal, Uniform or Constant, not "
            f"{type(initializer).__name__}. To start from given rows, call load_state_dict."
        )
    elif dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        problem = f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}."
    else:
        return
    raise Error("invalid_argument", problem)


def _check_id_type(ids: object) -> None:
    found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
    if isinstance(found, str) or found.is_floating_point or found.is_complex or found == torch.bool:
        message = f"an Embedding's ids must be a tensor of integers, not {found}."
        raise Error("invalid_argument", message)


def _check_id_range(sorted_ids: Tensor, rows: int) -> None:
    for end in sorted_ids[[0, -1]].tolist() if len(sorted_ids) else []:
        if not 0 <= end < rows:
            raise Error(
                "invalid_argument",
                f"id {end} is outside an Embedding of {rows} rows. Use ids from 0 to {rows - 1}.",
            )
