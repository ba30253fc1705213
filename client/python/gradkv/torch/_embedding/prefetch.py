"""Rows that are pulled ahead of their lookup, on another thread.

A step may change some of them meanwhile. Ranks then tell each other which rows it changes, and the
lookup pulls those again.
"""

import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradkv._store import Store
from gradkv.torch._embedding.batch import Batch
from gradkv.torch._sync import collectives

if TYPE_CHECKING:
    from gradkv.torch._embedding.table import Table

MOST_PENDING = 4  # For each table. One that is never looked up is dropped after so many steps too.

_threads: weakref.WeakKeyDictionary[Store, ThreadPoolExecutor] = weakref.WeakKeyDictionary()


class Prefetch:
    def __init__(self, table: "Table", ids: Tensor) -> None:
        self.ids = ids.clone()
        self.version = table.version
        self.first_update = table.updates
        self.changed: dict[int, NDArray[np.int64]] = {}  # By the number of the update.
        if (store := table.store) not in _threads:
            _threads[store] = ThreadPoolExecutor(1, "gradkv-prefetch")
        self.result: Future[tuple[Batch, Tensor]] = _threads[store].submit(self._pull, table)

    def _pull(self, table: "Table") -> tuple[Batch, Tensor]:
        batch = Batch.of(table, self.ids)
        rows = table.room_for(batch.distinct)
        table.store._native.pull_tables([table.key], [batch.distinct], [rows])
        return batch, rows

    def is_usable(self, table: "Table") -> bool:
        """Another thread may have made it during a step, too late to be told of that."""
        updates = range(self.first_update, table.updates)
        return self.version == table.version and all(each in self.changed for each in updates)

    def stale(self, batch: Batch) -> Tensor:
        """The places of the rows that steps have changed since."""
        # np.isin is slower, since it hashes both. The last number is beyond every id.
        changed = np.sort(np.concatenate([*self.changed.values(), [np.iinfo(np.int64).max]]))
        ids = batch.distinct.numpy()
        return torch.from_numpy(np.flatnonzero(changed[changed.searchsorted(ids)] == ids))


def tell_of_step(store: Store, tables: list["Table"]) -> None:
    """Collective. For tables that are about to be updated, and that some rank has prefetched."""
    gradients = [table.gradient() for table in tables]
    ids = [each[0].numpy() if each else np.zeros(0, np.int64) for each in gradients]
    mine = np.concatenate([np.cumsum(list(map(len, ids)), dtype=np.int64), *ids])
    heard = [
        np.frombuffer(each, np.int64) for each in collectives.gather(store, "rows", mine.tobytes())
    ]
    by_rank = [np.split(each[len(tables) :], each[: len(tables) - 1]) for each in heard]
    for table, *changed in zip(tables, *by_rank, strict=True):
        for prefetch in table.prefetches:
            prefetch.changed[table.updates] = np.concatenate(changed)
        table.prefetches = [each for each in table.prefetches if len(each.changed) <= MOST_PENDING]
