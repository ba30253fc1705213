"""Makes sure that all ranks are about to do the same thing, and tells them who has what.

Each rank fills its own row of a small table that the store sums, so all see every row and reach
the same verdict. Behind the rows come the flags of each slot, which the sum turns into counts.
"""

from __future__ import annotations

import enum
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import gradkv
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._masks import Mask

Counts: TypeAlias = NDArray[np.int32]

_URGENT = 1 << 20  # Ahead of the gradients that are still on their way.

_OLD_OPTIMIZER = (
    "With average_grads=True, backward() must reach the same optimizers on every rank: wrap "
    "modules that only some ranks use in one, and call close() on one that has been replaced."
)


class Event(enum.IntEnum):
    """What ranks meet for."""

    STEP = 0
    BACKWARD = 1
    FORWARD = 2


class Ballot(NamedTuple):
    """One rank's row. The last four are digests, and 0 for nothing."""

    event: int
    refuses: int = 0
    starts: int = 0
    dropped_all: int = 0
    plan: int = 0
    edits: int = 0
    loaded: int = 0
    averages: int = 0


class Flags(NamedTuple):
    """The rows of GradientTracker's survey."""

    present: Mask
    fresh: Mask
    sent: Mask
    stale: Mask
    kept: Mask
    dropped: Mask


class Tally(NamedTuple):
    ballots: list[Ballot]
    mine: Flags
    anyones: Flags
    holders: Counts
    """How many ranks have a gradient for each slot."""


class Vote:
    """All of it is collective, unless nobody is to be waited for."""

    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = namespace
        self._alone = store.num_workers == 1 or store.mode == "async"
        self._rows, self._row = (1, 0) if self._alone else (store.num_workers, store.rank)
        self._size = 0
        self._key = ""
        self._totals_key = ""

    def resize(self, slots: int) -> None:
        if self._key != (key := f"{self._namespace}/vote of {slots}"):
            self._size = self._rows * len(Ballot._fields) + slots * len(Flags._fields)
            self._key = self._create(key, np.zeros(self._size, np.int32))
        if not self._totals_key:
            self._totals_key = self._create(f"{self._namespace}/totals", np.zeros(self._rows))

    def cast(self, ballot: Ballot, flags: Counts | None = None) -> Tally:
        sums, split = np.zeros(self._size, np.int32), self._rows * len(Ballot._fields)
        rows = sums[:split].reshape(self._rows, -1)
        counts = sums[split:].reshape(len(Flags._fields), -1)
        rows[self._row] = ballot
        if flags is not None:
            counts[:] = flags
        mine = Flags(*(counts > 0))
        self._sum(self._key, sums, _OLD_OPTIMIZER if ballot.event == Event.BACKWARD else "")
        return Tally(list(map(Ballot._make, rows.tolist())), mine, Flags(*(counts > 0)), counts[0])

    def total(self, share: float) -> float:
        """The sum of the ranks' shares, with the same bits on all."""
        shares = np.zeros(self._rows)
        shares[self._row] = share
        self._sum(self._totals_key, shares)
        return float(shares.sum())

    def _create(self, key: str, zeros: NDArray[np.generic]) -> str:
        if not self._alone:
            self._store.init(key, zeros)
            self._store.set_optimizer(gradkv.Sum(), keys=key)
        return key

    def _sum(self, key: str, values: NDArray[np.generic], advice: str = "") -> None:
        if not self._alone:
            with expecting_everyone(advice):
                self._store.pushpull(key, values, priority=_URGENT)


@contextmanager
def expecting_everyone(advice: str = "") -> Iterator[None]:
    """A rank that has run out of batches leaves or goes to a barrier, and the store says so."""
    try:
        yield
    except Error as error:
        if error.code not in ("aborted", "deadline_exceeded"):
            raise
        uneven = (
            "If ranks have different numbers of batches, train inside `with optimizer.join():`."
        )
        raise Error(error.code, " ".join(filter(None, [error.message, advice, uneven]))) from None


def digest(value: object) -> int:
    """Fits a ballot, and is never 0."""
    return zlib.crc32(repr(value).encode()) >> 1 or 1


def check_intent(ballots: list[Ballot]) -> None:
    for rank, ballot in enumerate(ballots):
        if ballot.refuses:
            raise Error("aborted", f"rank {rank} refused this step. Its error names the fix.")
    events = [ballot.event for ballot in ballots]
    if len(set(events)) > 1:
        raise Error(
            "failed_precondition",
            f"rank {events.index(Event.STEP)} is in step() and rank {events.index(Event.BACKWARD)} "
            "in backward(), which average_grads=True makes collective. Put extra passes under "
            "no_sync(), share the decision to skip a step, and use join() for uneven inputs.",
        )


def check_agreement(tally: Tally) -> None:
    ballots = tally.ballots
    for rank, ballot in enumerate(ballots):
        if ballot.plan != ballots[0].plan:
            raise Error(
                "failed_precondition",
                f"ranks 0 and {rank} have different hyperparameters or trainable parameters. "
                "Change them alike on every rank; give a scheduler such as ReduceLROnPlateau "
                "the same metric everywhere, and the steps that a rank missed under join().",
            )
    starts = [ballot.starts for ballot in ballots]
    if len(set(starts) - {0}) > 1:  # A rank that has run out of batches has none.
        raise Error(
            "failed_precondition",
            f"rank {starts.index(max(starts))} threw away a gradient that the others kept, as "
            "when it skips a step or repeats a failed pass alone. .grad is each rank's own, so "
            "share the decision to skip or repeat; with average_grads=True one rank may repeat a "
            "pass that failed. For a gradient that is not for training, use torch.autograd.grad.",
        )
    kept, dropped = tally.anyones.kept, tally.anyones.dropped
    if (kept & dropped).any() or (kept.any() and any(ballot.dropped_all for ballot in ballots)):
        raise Error(
            "failed_precondition",
            "some ranks zeroed or removed a gradient before this step, and others kept theirs. "
            ".grad is each rank's own, so a test of it, as for NaN, differs between ranks: share "
            "the decision, or pass average_grads=True.",
        )


def check_averages(ballots: list[Ballot], active: list[int], exactly: bool) -> None:
    """A clipping factor's last bits depend on a rank's threads. That matters only if each steps."""
    allowed = 0 if exactly else 1000
    for rank in active:
        if abs(ballots[rank].averages - ballots[active[0]].averages) > allowed:
            raise Error(
                "failed_precondition",
                f".grad differs between ranks {active[0]} and {rank}. With average_grads=True, "
                "change gradients alike on every rank. Under join() a finished rank's GradScaler "
                "misses updates, so afterwards load the same scaler state on every rank.",
            )
