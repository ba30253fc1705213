"""Runs one scenario on several backends. The marks set the `crew` fixture's."""

import contextlib
import json
import time
from pathlib import Path

import pytest
from crew import Crew

# An emulated device belongs to its process, so each worker's "emu:0" is another.
BACKENDS = {
    "local": {"type": "local"},
    "device": {"type": "device", "devices": ["emu:0"]},
    "distributed": {"type": "distributed", "host_sum": False},
    "host_sum": {"type": "distributed", "host_sum": True},
}


def on(*backends):
    return pytest.mark.parametrize("crew", backends, indirect=True)


on_one_host = on("local", "device")
on_each_backend = on("local", "device", "distributed")
on_each_route = on(*BACKENDS)  # Workers that sum on a host have both shared memory and servers.


def options_of(backend, servers):
    """For a Crew. `servers()` is called only if the backend needs some."""
    options = BACKENDS[backend]
    if options["type"] != "distributed":
        return options
    return options | {"servers": [server.address for server in servers()]}


def state_of(pid):
    """As in ps: T is stopped, and Z is dead."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


class ThriftyCrew(Crew):
    """Takes workers from `idle`, and puts back those that it leaves as good as new.

    Starting Python is most of a test's time.
    """

    MOST_IDLE_S = 60  # Well within a puppet's lifetime.
    RESET_S = 2

    def __init__(self, idle, **options):
        super().__init__(**options)
        self._idle = idle
        self._plain = []

    def spawn(self, count, wrapper=(), variables=None):
        if wrapper or variables:
            return super().spawn(count, wrapper, variables)
        workers = []
        while self._idle and len(workers) < count:
            worker, since = self._idle.pop()
            self._workers.append(worker)
            if time.monotonic() - since < self.MOST_IDLE_S:
                workers.append(worker)
        workers += super().spawn(count - len(workers))
        self._plain += workers
        return workers

    def stop(self):
        asked = [worker for worker in self._plain if self._is_listening(worker)]
        others = [worker for worker in self._workers if worker not in asked]
        for worker in others:
            worker.process.kill()  # First, so that nobody waits for it.
        for worker in asked:
            with contextlib.suppress(BrokenPipeError):
                worker.send("reset")
        for worker in asked:
            line = worker.process.stdout.readline() if worker.has_replied(self.RESET_S) else b""
            if line and json.loads(line).get("value") == "as new":
                self._workers.remove(worker)
                self._idle.append((worker, time.monotonic()))
        super().stop()

    @staticmethod
    def _is_listening(worker):
        process = worker.process
        alive = process.poll() is None and state_of(process.pid) not in "TZ"
        return alive and not process.stdin.closed and worker.unanswered <= 0
