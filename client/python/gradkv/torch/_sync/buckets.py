"""Counts gradients into buckets while `backward` runs, and says when the next may leave.

Buckets leave in one order on every rank, each once in a pass, as DistributedDataParallel's do.
Otherwise their collectives could cross those of SyncBatchNorm, and NCCL would deadlock. At first
the order is the parameters' in reverse, and then the one in which rank 0's gradients came.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradkv import _core
from gradkv.torch._params.masks import Mask, where
from gradkv.torch._params.plan import Plan, Slot
from gradkv.torch._sync.collectives import Words

# The rows of the table that the hook, which is C++, shares. It has a column for each slot.
_OWNED = 0  # The hook does nothing for the others.
_BUCKET = 1  # Or -1.
_ARRIVAL = 2  # From 1 up as gradients come in this pass, or -1 for one that will not come.
_FRESH = 3  # Autograd has added to it since it was last sent.


class Buckets:
    def __init__(self, on_task: Callable[[], None], on_progress: Callable[[int], None]) -> None:
        self._streams: set[Any] = set()
        self.hook = _core.GradientHook(on_task, on_progress, self._streams)
        self._table = np.zeros((4, 0), np.int64)
        self._missing = np.zeros(0, np.int64)
        self._stream_getters: list[Callable[[], Any] | None] = []
        self._handles: dict[int, RemovableHandle] = {}
        self.remove = weakref.finalize(self, _remove, self._handles)

        self._members: list[list[int]] = []
        self._laid_out_for: weakref.ref[Plan] | None = None
        self._places = np.zeros(0, np.int64)  # By slot, in the order of arrival.
        self._learnt_for = b""

    def follow(self, slot: Slot) -> None:
        """Call it whenever `slot.owned` changes."""
        if slot.index >= (size := self._table.shape[1]):
            more = slot.index + 1  # Doubling keeps many small additions cheap.
            self._table = np.pad(self._table, ((0, 0), (0, more)))
            self._table[_BUCKET, size:] = -1
            self._stream_getters += [None] * more
            self.hook.watch(self._table, self._missing, self._stream_getters)
        parameter: Any = slot.parameter
        self._table[_OWNED, slot.index] = slot.owned
        if slot.owned and slot.index not in self._handles:
            # A frozen parameter refuses new hooks but keeps old ones, and may be unfrozen later.
            requires_grad = parameter.requires_grad
            hook = unserializable_hook(partial(self.hook.after_accumulation, slot.index))  # type: ignore[no-untyped-call]
            handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
            self._handles[slot.index] = handle
            parameter.requires_grad_(requires_grad)

    def fresh(self, plan: Plan) -> Mask:
        return _fitted(self._table[_FRESH], plan).astype(np.bool_)

    def mark_sent(self, indices: list[int]) -> None:
        self._table[_FRESH, indices] = 0

    def arrivals(self, plan: Plan) -> Words:
        return _fitted(self._table[_ARRIVAL], plan).clip(0)

    def learn(self, plan: Plan, arrivals: Words) -> None:
        """Takes the order from one rank's arrivals, once for each set of slots."""
        if self._learnt_for != plan.bucketed.tobytes() and arrivals.any():
            self._learnt_for, self._laid_out_for = plan.bucketed.tobytes(), None
            self._places = np.where(arrivals > 0, arrivals, arrivals.max() + 1)

    def in_forward_order(self, plan: Plan, slots: Mask) -> list[int]:
        """A forward pass needs first the weights whose gradients come last."""
        order = np.argsort(-_fitted(self._places, plan), kind="stable")
        indices: list[int] = order[slots[order]].tolist()
        return indices

    def start(self, plan: Plan, bucket_bytes: int) -> None:
        if self._laid_out_for is None or self._laid_out_for() is not plan:
            self._lay_out(plan, bucket_bytes)
        expected = np.flatnonzero(plan.bucketed & plan.trainable())
        self._table[_ARRIVAL] = 0
        self._table[_ARRIVAL, where(~plan.trainable() & plan.bucketed)] = -1
        self._missing[:] = np.bincount(self._table[_BUCKET, expected], minlength=len(self._members))
        self.hook.buckets_sent = 0
        self._streams.clear()

    def _lay_out(self, plan: Plan, bucket_bytes: int) -> None:
        places = _fitted(self._places, plan)
        self._table[_BUCKET], self._members, filled = -1, [], bucket_bytes
        on_gpu = plan.queues_on is not None
        most = 1.2 * bucket_bytes if on_gpu else math.inf  # There a bucket must fit one block.
        for index in sorted(where(plan.bucketed), key=lambda each: (places[each], -each)):
            size = plan.parameters[index].nbytes
            if on_gpu and plan.parameters[index].itemsize == 2:
                size *= 3  # The block holds its 32-bit sum too.
            if filled >= bucket_bytes or filled + size > most:
                self._members.append([])
                filled = 0
            filled += size
            self._members[-1].append(index)
            self._table[_BUCKET, index] = len(self._members) - 1
        for index in where(plan.owned):
            self._stream_getters[index] = _stream_getter(plan.parameters[index])
        self._missing = np.zeros(len(self._members), np.int64)
        self.hook.watch(self._table, self._missing, self._stream_getters)
        self._laid_out_for = weakref.ref(plan)

    def skip_unused(self, plan: Plan, before: int | None = None) -> None:
        """Stops waiting for gradients that this pass will not make, in front of that slot's."""
        end = None if before is None else self._table[_BUCKET, before]
        for bucket, members in list(enumerate(self._members))[self.hook.buckets_sent : end]:
            for index in members if self._missing[bucket] else ():
                if not self._table[_ARRIVAL, index] and not _will_get(plan.parameters[index]):
                    self._table[_ARRIVAL, index] = -1
                    self._missing[bucket] -= 1
            if before is not None and self._missing[bucket]:
                return

    def is_held_up(self, index: int) -> bool:
        """Whether that slot's gradient came while an earlier bucket still lacks one."""
        sent = self.hook.buckets_sent
        return bool(self._table[_BUCKET, index] > sent and self._missing[sent])

    def has_later_hook(self, index: int) -> bool:
        """A hook that the user registered after ours may still edit that gradient."""
        handle = self._handles[index]
        return bool(next(reversed(handle.hooks_dict_ref() or ())) != handle.id)

    def ready(self, at_end: bool) -> Iterator[list[int]]:
        """The buckets that leave now, for each of which the current stream has all gradients."""
        while (next_one := self.hook.buckets_sent) < len(self._members):
            if self._missing[next_one] and not at_end:
                return
            self.hook.buckets_sent += 1
            for stream in self._streams:  # A model may run a branch on a stream of its own.
                if (current := torch._C._accelerator_getStream(stream.device_index)) != stream:
                    current.wait_stream(stream)
            yield self._members[next_one]


def _stream_getter(parameter: Tensor) -> Callable[[], Any] | None:
    """A partial of a builtin runs no Python."""
    if not parameter.is_cuda:
        return None
    return partial(torch._C._accelerator_getStream, parameter.device.index)


def _will_get(parameter: Tensor) -> bool:
    """A reentrant checkpoint hides its parameters from this, and they then go again at the end."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    return bool(torch._C._will_engine_execute_node(node))


def _fitted(row: Words, plan: Plan) -> Words:
    fitted = np.zeros(len(plan.slots), np.int64)
    fitted[: len(row)] = row[: len(fitted)]
    return fitted


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
