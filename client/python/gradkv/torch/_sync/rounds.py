"""The reduce rounds of one backward pass, and what `.grad` is after them.

Each rank gives its whole view of a gradient: the part that is dense on this rank, and a *carry*,
which says how much of the owners' last average the view holds. So passes accumulate as under
DistributedDataParallel, and nothing is gathered for it.
"""

import math
import weakref
from itertools import repeat
from operator import is_, is_not, methodcaller
from typing import Any

import torch
from torch import Tensor

from gradkv._store import Store
from gradkv.torch._params import checks
from gradkv.torch._params.masks import Mask, exist, get_each, mask, pick, put, set_each, take, where
from gradkv.torch._params.plan import Plan
from gradkv.torch._sync import streams
from gradkv.torch._sync.averages import Averages
from gradkv.torch._sync.gradient import UNEDITED, ZEROED, Gradient

_follow = methodcaller("__call__")  # A weak reference, with no Python.


class Rounds:
    """Its dicts go by slot."""

    def __init__(self, store: Store) -> None:
        self.averages = Averages(store)
        self._latest: dict[int, weakref.ref[Gradient]] = {}
        store._before_close.append(weakref.WeakMethod(self._fetch_all))
        self.restart()

    def restart(self) -> None:
        """Lets go of all that belongs to a pass."""
        self.given: list[int] = []  # The slots for which this rank gave a gradient in this round.
        self._absent: list[int] = []  # Those that had no `.grad` before it.
        self._sent: dict[int, Gradient] = {}
        self._outs: dict[int, Tensor] = {}
        self._memory: dict[int, weakref.ref[Any]] = {}  # Of the dense gradients that were given.
        self._views: dict[int, tuple[Any, ...]] = {}  # Those gradients, and their place in it.
        self.averages.in_flight.clear()

    def send(self, plan: Plan, indices: list[int], eager: Mask) -> None:
        """Starts a round of those slots. The `eager` ones get the average with it."""
        averages, parameters = self.averages, take(plan.parameters, indices)
        dense, carries = get_each(parameters, "grad"), [0.0] * len(indices)
        latest = list(map(_follow, map(self._latest.get, indices, repeat(type(None)))))
        for kept in pick(latest, exist(latest) & mask(map(is_not, latest, dense))):
            kept._open()  # The script still has it, and the round replaces its average.
        absent, replaced = ~exist(dense), ~mask(map(isinstance, dense, repeat(Gradient)))
        for at in where(~replaced):
            dense[at], carries[at], replaced[at] = self._split(dense[at])

        given = exist(dense)
        gradients, givers = pick(dense, given), pick(indices, given)
        checks.check_layouts(plan, gradients, givers)
        self._remember(pick(dense, given & replaced), pick(indices, given & replaced))
        put(dense, where(given), flat := plan.flatten(gradients, givers))
        stream = streams.current(plan.gpu)
        if stream is not None:  # They are freed before they are read.
            any(map(Tensor.record_stream, flat, repeat(stream)))
        outs = self._make_outs(plan, pick(indices, (eager & ~plan.away)[indices]))
        keys = take(plan.keys, indices)
        for index in averages.copies.keys() & indices if averages.copies else ():
            del averages.copies[index]
        averages.start(keys, dense, list(map(outs.get, indices)), carries, plan.on_stream)

        made = Gradient.each_of(take(plan.forms, new := pick(indices, replaced)))
        set_each(made, "_home", repeat(averages))
        set_each(made, "_place", take(plan.places, new))
        set_each(pick(parameters, replaced), "grad", made)
        set_each(sent := get_each(parameters, "grad"), "_own", repeat(None))
        set_each(pick(sent, given), "_terms", repeat(UNEDITED))
        set_each(pick(sent, absent), "_terms", repeat(ZEROED))
        self._latest.update(zip(new, map(weakref.ref, made), strict=True))
        self._sent.update(zip(indices, sent, strict=True))
        self.given += givers
        self._absent += pick(indices, absent)
        averages.in_flight.update(indices)

    def _split(self, gradient: Gradient) -> tuple[Tensor | None, float, bool]:
        """Its dense part, its carry, and whether that dense part is all of it."""
        scale, zeroed = gradient._terms[0], gradient._terms == ZEROED
        carries = zeroed or (0 < abs(scale) < math.inf and not gradient._is_clamped())
        if gradient._home is not self.averages or gradient._dense is not None or not carries:
            return gradient._open(), 0.0, True
        return gradient._own, 0.0 if zeroed else scale, False

    def _remember(self, gradients: list[Tensor], indices: list[int]) -> None:
        """Weakly, so that afterwards only those are left whose memory the script has kept."""
        memory = map(weakref.ref, map(Tensor.untyped_storage, gradients))
        self._memory.update(zip(indices, memory, strict=True))
        places = map(Tensor.storage_offset, gradients), map(Tensor.stride, gradients)
        views = zip(map(weakref.ref, gradients), *places, strict=True)
        self._views.update(zip(indices, views, strict=True))
        for at in where(mask(get_each(gradients, "requires_grad"))):  # Its graph must live on.
            self._views[indices[at]] += (gradients[at],)

    def _make_outs(self, plan: Plan, indices: list[int]) -> dict[int, Tensor]:
        """Those whose strides are not their keys' are read afterwards."""
        tensors = list(map(torch.empty_like, take(plan.parameters, indices)))
        fits = mask(map(Tensor.is_contiguous, arranged := plan.arrange(tensors, indices)))
        self._outs.update(zip(pick(indices, fits), pick(tensors, fits), strict=True))
        return dict(zip(pick(indices, fits), pick(arranged, fits), strict=True))

    def _in_place(self, plan: Plan) -> Mask:
        """The slots whose `.grad` is the one that was sent."""
        sent = list(map(self._sent.get, range(len(plan.slots))))
        return exist(sent) & mask(map(is_, plan.gradients(), sent))

    def discarded(self, plan: Plan) -> Mask:
        """Given, and then thrown away, as after a pass that failed."""
        zeroed = mask(map(ZEROED.__eq__, get_each(take(self._sent, self.given), "_terms")))
        replaced = plan.mask_of(self.given) & ~self._in_place(plan)
        return replaced | plan.mask_of(pick(self.given, zeroed))

    def settle(self, plan: Plan, renewed: Mask) -> None:
        """Ends a round. `renewed` has the slots whose owners now hold this pass's average."""
        in_place = self._in_place(plan)
        set_each(take(self._sent, where(in_place & renewed)), "_terms", repeat(UNEDITED))
        unused = where(in_place & ~renewed & plan.mask_of(self._absent))
        unused = pick(unused, ~exist(get_each(take(self._sent, unused), "_own")))
        set_each(take(plan.parameters, unused), "grad", repeat(None))
        for index in self._outs.keys() & self.averages.in_flight - set(where(renewed)):
            del self._outs[index]
        self.given, self._absent = [], []
        self.averages.in_flight.clear()

    def deliver(self, plan: Plan, eager: Mask) -> None:
        """Makes `.grad` dense where that is wanted, or where the script has kept its memory."""
        for index in where(plan.mask_of(list(self._outs)) & ~eager) if self._outs else ():
            self.averages.copies[index] = self._outs.pop(index)
        memory = dict(zip(self._memory, map(_follow, self._memory.values()), strict=True))
        if not (eager.any() or exist(memory.values()).any()):
            return
        in_place = self._in_place(plan)
        arrived = where(in_place & plan.mask_of(list(self._outs)))
        set_each(take(self._sent, arrived), "_dense", take(self._outs, arrived))
        set_each(take(plan.parameters, arrived), "grad", take(self._outs, arrived))
        for gradient in take(self._sent, where(in_place & eager & ~plan.mask_of(arrived))):
            gradient._open()
        for index in where(in_place & plan.mask_of(pick(list(memory), exist(memory.values())))):
            (view, offset, strides, *_), gradient = self._views[index], self._sent[index]
            if (target := view()) is None:  # The script has another view of that memory.
                target = plan.parameters[index].new_empty(0)
                target.set_(memory[index], offset, gradient.shape, strides)
            target.data.copy_(gradient._open())
            plan.parameters[index].grad = gradient._dense = target

    def _fetch_all(self) -> None:
        for index, reference in self._latest.items():
            if (gradient := reference()) is not None and index not in self.averages.in_flight:
                gradient._open()
