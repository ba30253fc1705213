"""What `clip_grad_norm_` and `GradScaler` do to tables' gradients. The owners take the norms."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkv.torch._sync import collectives

if TYPE_CHECKING:
    from gradkv.torch._embedding.table import Table

_ORDERS = (1, 2, math.inf)


def norms_of(tables: list["Table"]) -> NDArray[np.float64]:
    """Collective. By table, the 1-norm, 2-norm and infinity norm of its average gradient."""
    norms = np.zeros((len(tables), 3))
    for table in tables:
        table.measure()
    for store in dict.fromkeys(table.store for table in tables):
        there = [at for at, table in enumerate(tables) if table.store is store]
        keys, none = (
            [tables[at].key for at in there],
            torch.empty(0, dtype=torch.int64, device="cpu"),
        )
        with collectives.expecting_everyone():
            store._native.pull_tables(
                keys, [none] * len(keys), [tables[at].room_for(none) for at in there]
            )
            shares = store._average_norms(keys)[None]
            if not store._elastic and store.mode == "sync":
                heard = collectives.gather(store, "norm", shares.tobytes())
                shares = np.stack([np.frombuffer(each).reshape(-1, 3) for each in heard])
        magnitudes, squares, _ = shares.sum(0).T
        largest = np.where(np.isnan(squares), squares, shares.max(0)[:, 2])
        scales = [abs(tables[at].held_scale()) / store.num_workers for at in there]
        norms[there] = (np.array([magnitudes, np.sqrt(squares), largest]) * scales).T
    return norms


def _norm(tables: list["Table"], ord: Any = 2, dim: Any = None, **more: Any) -> list[Tensor] | None:
    order, dtype = more.pop("p", ord), more.pop("dtype", None)
    if (
        (order := 2 if order == "fro" else order) not in _ORDERS
        or dim is not None
        or any(more.values())
    ):
        return None
    found = norms_of(tables)[:, _ORDERS.index(order)].tolist()
    homes = [table.home() for table in tables]
    return [
        torch.tensor(n, device=on, dtype=dtype or own)
        for n, (on, own) in zip(found, homes, strict=True)
    ]


def _scale(tables: list["Table"], factor: Any, inverts: bool = False) -> list[Any] | None:
    if not (isinstance(factor, int | float) or (type(factor) is Tensor and factor.numel() == 1)):
        return None
    for table in tables:
        table.scale(1 / float(factor) if inverts else float(factor))
    return [table.weight.grad for table in tables]


def _unscale(tables: list["Table"], found: Tensor, inverse: Tensor) -> list[Any] | None:
    if not np.isfinite(norms_of(tables)[:, 2]).all():
        found.fill_(1)
    return _scale(tables, inverse)


ON_TABLES: dict[str, Callable[..., list[Any] | None]] = {
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "mul_": _scale,
    "__imul__": _scale,
    "div_": lambda tables, divisor: _scale(tables, divisor, inverts=True),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
"""Each takes the tables and the call's other arguments. It gives None for those it cannot serve."""
