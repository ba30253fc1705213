"""Keeps ways alive in their processes, and times their turns."""

import itertools
import os
import statistics
import time

WARM_UP = 2
SLOW_S = 0.8  # A peer with a longer step warms up once.
BRIEF_S = 0.1  # Only a shorter step is repeated within a turn.


class Stage:
    """Owns the processes. Ways share them where they can, since PyTorch is slow to import."""

    def __init__(self):
        self._pools, self._numbers = {}, itertools.count()

    def enter(self, work, rule, entry, settings):
        name = f"{entry.name}-{os.getpid()}-{next(self._numbers)}"
        settings = dict(settings)
        arguments = [settings.pop(entry.start_knob)] if entry.start_knob else []
        key = name if entry.own_processes else (entry.start, work.workers, *arguments)
        if key not in self._pools:
            self._pools[key] = entry.start(work.workers, *arguments)
        return Contestant(self._pools[key], name, work, rule, entry, settings)

    def leave(self, contestant):
        if contestant.entry.own_processes:
            self._pools.pop(contestant.name).close()
        else:
            contestant.workers.call("drop", contestant.name)
            contestant.workers.call("trim")

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


class Contestant:
    """A way that has been built in its processes."""

    def __init__(self, workers, name, work, rule, entry, settings):
        self.workers, self.name, self.entry, self._work = workers, name, entry, work
        self.turn_seconds = 0  # Of the latest, with its untimed parts.
        self._steps, self._bytes_before = work.steps, workers.resident_bytes()
        task = {"workers": work.workers, "rule": rule, "sizes": work.sizes, "model": work.model}
        workers.call("build", name, entry.maker, task, settings)

    def warm_up(self):
        """Also measures its memory, so call it before the next way enters."""
        for _ in range(WARM_UP):
            is_slow = self.take_turn() > SLOW_S
            if is_slow and self.entry.role == "peer" and not self._work.model:
                break
        if self._work.model:
            self.workers.call("begin_step", self.name)
        added = self.workers.resident_bytes() - self._bytes_before
        if self._work.model:
            self.workers.call("end_step", self.name)
        self.bytes_per_worker = max(0, added) // self._work.workers
        return self

    def take_turn(self):
        """The seconds of a step, which lasts until the slowest worker is done."""
        start = time.monotonic()
        by_worker = self.workers.call("take_turn", self.name, self._steps)
        self.turn_seconds = time.monotonic() - start
        seconds = statistics.median(map(max, zip(*by_worker, strict=True)))
        self._steps = self._work.steps if seconds < BRIEF_S else 1
        return seconds / self._work.batched

    def check(self):
        self.workers.call("check", self.name)
