"""The closure that a wrapped optimizer gets, when it takes the step itself."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from gradkv import _core
from gradkv._errors import Error
from gradkv.torch import _samples
from gradkv.torch._masks import Mask, pick
from gradkv.torch._plan import Plan


def stand_in(loss: Any, plan: Plan, used: Mask) -> Callable[[], Any]:
    """The real one has run already. Its loss holds once, for these weights and gradients."""
    parameters = pick(plan.parameters, used)
    dense = used & plan.dense

    def look() -> object:
        sampled = _samples.checksum(pick(plan.parameters, dense), pick(plan.places, dense))
        gradients = list(map(id, map(attrgetter("grad"), parameters)))
        return _core.stamps(parameters), sampled, gradients

    unspent = [look()]

    def closure() -> Any:
        if not unspent or unspent.pop() != look():
            raise Error(
                "unimplemented",
                "the wrapped optimizer calls its closure twice, or after changing the weights or "
                "gradients, as SAM does, and its step is now half done. gradkv runs a closure "
                "once, before the step. Use DistributedDataParallel.",
            )
        return loss

    return closure
