"""Starts workers as real processes, drives them, and makes sure that none outlives its test."""

import json
import os
import select
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

PUPPET = str(Path(__file__).with_name("puppet.py"))
PATIENCE_S = 30  # For any one reply. Only a failing test waits this long.
NOTICE_S = 2  # The promise: a fault is reported on the other ranks within this time.


class Worker:
    """A process that runs the commands of puppet.py."""

    def __init__(self, wrapper, variables, program=PUPPET):
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables,
        )
        self.unanswered = 1  # It says when it is ready.

    def send(self, command, **arguments):
        self.unanswered += 1
        self.process.stdin.write(f"{json.dumps([command, arguments])}\n".encode())

    def has_replied(self, within_s=0):
        return bool(select.select([self.process.stdout], [], [], within_s)[0])

    def reply(self):
        assert self.has_replied(PATIENCE_S), "the worker hangs"
        line = self.process.stdout.readline()
        assert line, f"the worker ended with status {self.process.wait(PATIENCE_S)}"
        self.unanswered -= 1
        return json.loads(line)

    def result(self):
        reply = self.reply()
        assert "value" in reply, reply
        return reply["value"]

    def call(self, command, **arguments):
        self.send(command, **arguments)
        return self.result()

    def expect_error(self, code, *phrases, by=None):
        """`by` is a deadline on the monotonic clock, which processes share."""
        reply = self.reply()
        assert reply.get("code") == code, reply
        for phrase in phrases:
            assert phrase in reply["message"], reply
        assert by is None or reply["time"] <= by, f"{reply['time'] - by:.1f} s late"
        return reply

    def expect_blocked(self):
        assert not self.has_replied(0.2), self.reply()

    def signal(self, number):
        """Returns the time by which others must have noticed. A killed worker stays a zombie."""
        deadline = time.monotonic() + NOTICE_S
        os.kill(self.process.pid, number)
        if number in (signal.SIGKILL, signal.SIGSTOP):
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        return deadline

    def kill(self):
        return self.signal(signal.SIGKILL)

    def thaw(self):
        """For a worker that has said that it is about to freeze itself."""
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        self.signal(signal.SIGCONT)

    def exit(self):
        """Lets the program end without a call to `close`, and returns its status."""
        self.process.stdin.close()
        return self.process.wait(PATIENCE_S)


def call_all(workers, command, **arguments):
    for worker in workers:
        worker.send(command, **arguments)
    return [worker.result() for worker in workers]


def inject(workers, fault):
    """Arms an `injection.Fault`. Returns its worker, which says "struck" when it strikes."""
    victim = workers[fault.rank]
    victim.call("arm", **fault._asdict())
    return victim


class Crew:
    """All the workers of one test. `options` are the defaults of each one's `create`."""

    def __init__(self, **options):
        self.options = options
        self.job = f"faults-{uuid.uuid4().hex}"
        self._workers = []

    def spawn(self, count, wrapper=(), variables=None):
        """Workers that have no store yet. `wrapper` is a command that ends by running another."""
        workers = [Worker(wrapper, variables or {}) for _ in range(count)]
        self._workers += workers
        assert [worker.result() for worker in workers] == ["ready"] * count
        return workers

    def send_create(self, worker, rank, world_size, **options):
        options = {"job": self.job, "name": "store", "timeout": 60, **self.options, **options}
        worker.send("create", rank=rank, world_size=world_size, **options)

    def join(self, workers, **options):
        for rank, worker in enumerate(workers):
            self.send_create(worker, rank, len(workers), **options)
        for worker in workers:
            worker.result()
        return workers

    def start(self, count, wrapper=(), variables=None, **options):
        """Workers of one store that have finished one round."""
        workers = self.join(self.spawn(count, wrapper, variables), **options)
        call_all(workers, "init")
        assert call_all(workers, "step") == [[count]] * count
        return workers

    def stop(self):
        for worker in self._workers:
            with worker.process:
                worker.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
