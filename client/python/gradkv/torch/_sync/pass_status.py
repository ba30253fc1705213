"""What the ranks tell each other when a round of a backward pass ends."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradkv._errors import Error
from gradkv.torch._params.masks import Mask, where
from gradkv.torch._params.plan import Plan
from gradkv.torch._sync.collectives import Words


@dataclass
class PassStatus:
    """Each member has an entry for every rank."""

    given: Mask  # By slot: it gave a gradient in this round,
    unsent: Mask  # it has one that is new, or fits no bucket, or grew after its bucket had left,
    discarded: Mask  # it has thrown away the one that it gave,
    held: Mask  # and it keeps the rows of a table that the servers hold from earlier passes.
    norms: list[Words]
    arrivals: list[Words]
    buffers: list[Words]
    parts: list[list[Any]] = field(default_factory=list)  # Of the late gradients, if they travel.

    @classmethod
    def read(cls, plan: Plan, flags: list[Words], *rest: list[Words]) -> "PassStatus":
        masks = np.stack(flags).reshape(len(flags), 4, len(plan.slots)).swapaxes(0, 1) != 0
        status = cls(*masks, *rest)
        given, discarded = status.given, status.discarded
        for index in where(_on_any(discarded) & _on_any(given & ~discarded)):
            raise Error(
                "failed_precondition",
                f"rank {discarded[:, index].argmax()} threw away a backward pass that had failed, "
                "part of which was already in the average. Every rank gets this error: call "
                "zero_grad() and repeat the batch on all.",
            )
        return status

    def late(self, ranks: Any = slice(None)) -> Mask:
        """The slots that need another round."""
        return _on_any((self.unsent | self.discarded)[ranks])

    def renewed(self, ranks: Any = slice(None)) -> Mask:
        """The slots whose owners now hold this pass's average."""
        return _on_any(self.given[ranks]) & ~_on_any(self.discarded[ranks])

    def adding_rows(self) -> Mask:
        return _on_any(self.held)


def _on_any(by_rank: Mask) -> Mask:
    return np.asarray(by_rank.any(0))
