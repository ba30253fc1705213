"""One worker, which makes the calls that a test sends it as lines of JSON.

It ends with its input, with the test's process, or after two minutes, whichever comes first.
"""

import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import select
import signal
import sys
import threading
import time

import numpy as np

import gradkv
from support.injection import Fault, Injector, limit_memory

LIFETIME_S = 120
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4


def reply(**fields):
    line = json.dumps({"time": time.monotonic(), **fields}) + "\n"
    os.write(sys.stdout.fileno(), line.encode())  # In one piece, as two threads may reply at once.


def noise(seed, length):
    """Values whose float32 sum depends on the order of its terms."""
    return np.random.default_rng(seed).standard_normal(length, "float32")


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


class Commands:
    injector = None
    steps_done = 0
    changed = False  # The process is no longer as it started.

    def create(self, type="local", **options):
        self.kv = gradkv.create(type, **options)

    def init(self, length=100_000, shared=True):
        """Makes "w" from zeros. Each round then adds the number of workers to every element."""
        make = self.kv.empty if shared else np.empty
        self.gradient, self.weights = make(length, "float32"), make(length, "float32")
        self.gradient.fill(-1)
        self.weights.fill(0)
        self.kv.init("w", self.weights)
        self.kv.set_optimizer(gradkv.SGD(lr=1))
        self.steps_done = 0

    def arm(self, **fault):
        self.injector = Injector(Fault(**fault), lambda: reply(value="struck"))
        self.changed = True

    def step(self, wait=True):
        if self.injector and self.injector.fault.step == self.steps_done + 1:
            self.injector.step(self.kv, "w", self.gradient, self.weights)
        elif handle := self.kv.pushpull("w", self.gradient, out=self.weights, wait=wait):
            handle.wait()
        self.steps_done += 1
        return self.read()

    def step_to(self, last):
        """Steps until it has done so many, and checks each result."""
        while self.steps_done < last:
            assert self.step() == [self.steps_done * self.kv.num_workers], "a wrong result"

    def count_steps(self):
        return self.steps_done

    def store(self, method, arguments=(), **keywords):
        """Any call of the store that takes and gives plain values."""
        return getattr(self.kv, method)(*arguments, **keywords)

    def reset(self):
        with contextlib.suppress(AttributeError, gradkv.Error):
            self.kv.close()
        if self.changed:
            return "changed"
        vars(self).clear()
        signal.alarm(LIFETIME_S)
        return "as new"

    def train(self):
        """Steps until the store fails. Its first reply says that it is under way."""
        for step in itertools.count(1):
            assert self.step() == [step * self.kv.num_workers], "a wrong result was returned"
            if step == 3:
                reply(value="training")

    def sum_noise(self, key, length):
        """Makes a key, and gives the digest of each rank's noise, summed."""
        values = noise(self.kv.rank, length)
        self.kv.init(key, values)
        self.kv.pushpull(key, values)
        return digest(values)

    def init_counters(self, keys):
        """Keys to which each round adds the number of workers."""
        self.kv.init(keys, [np.zeros(4, "float32") for _ in keys])
        self.kv.set_optimizer(gradkv.SGD(lr=1))
        self.calls = {key: [] for key in keys}

    def _queue(self, key):
        value = np.full(4, -1, "float32")
        self.calls[key].append((self.kv.pushpull(key, value, wait=False), value))

    def queue_calls(self, keys, rounds):
        """Waits for nothing. Returns how many were accepted, and each distinct refusal."""
        refusals = set()
        for key in keys * rounds:
            try:
                self._queue(key)
            except gradkv.Error as error:
                refusals.add((error.code, error.message))
        return sum(map(len, self.calls.values())), sorted(refusals)

    def finish_calls(self, keys, rounds):
        """Makes those that have yet to be made, a round at a time. Returns how many were right."""
        right = 0
        for index in range(rounds):
            for key in keys:
                if len(self.calls[key]) == index:
                    self._queue(key)
            for key in keys:
                handle, value = self.calls[key][index]
                handle.wait()
                right += value.tolist() == [(index + 1) * self.kv.num_workers] * 4
        return right

    def push(self):
        self.kv.push("w", self.gradient)

    def pull(self):
        self.kv.pull("w", out=self.weights)
        return self.read()

    def read(self):
        """The least and the greatest weight, or the one value of them all."""
        return sorted({float(self.weights.min()), float(self.weights.max())})

    def fill(self, value):
        self.weights.fill(value)

    def barrier(self):
        self.kv.barrier()

    def close(self):
        self.kv.close()

    def in_thread(self, name, after_s=0):
        """Runs another command, which replies for itself, in a daemon thread."""
        self.changed = True
        timer = threading.Timer(after_s, self.run, (name, {}))
        timer.daemon = True
        timer.start()

    def close_on_sigterm(self):
        self.changed = True
        signal.signal(signal.SIGTERM, lambda *_: self.run("close", {}))

    def set_lr(self, lr):
        self.kv.set_optimizer(gradkv.SGD(lr=lr))

    def leave_no_room_for_a_thread(self):
        self.changed = True
        limit_memory(2**20)

    def become_user(self, uid):
        self.changed = True
        os.setresuid(uid, uid, uid)
        libc = ctypes.CDLL(None)  # A change of user undoes both of these.
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        libc.prctl(PR_SET_DUMPABLE, 1)

    def crash(self):
        raise ValueError("a bug in the training loop")

    def exit(self, status):
        sys.exit(status)

    def drop_store(self):
        del self.kv

    def fork_sleeper(self):
        """Forks a child, as a DataLoader does, that lives until the test closes the input."""
        self.changed = True
        if pid := os.fork():
            return pid
        hangup = select.poll()
        hangup.register(sys.stdin, select.POLLHUP)
        hangup.poll(LIFETIME_S * 1000)
        os._exit(0)

    def in_child(self, name, arguments=None):
        """A forked child replies to `name`, then drops its tensors and exits in the usual way."""
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        signal.alarm(LIFETIME_S)
        self.run(name, arguments or {})
        del self.gradient, self.weights, self.kv
        sys.exit()

    def shm_bytes(self):
        stats = os.statvfs("/dev/shm")
        return stats.f_blocks * stats.f_frsize

    def run(self, name, arguments):
        try:
            reply(value=getattr(self, name)(**arguments))
        except gradkv.Error as error:
            reply(code=error.code, message=error.message)
        except KeyboardInterrupt:
            reply(code="KeyboardInterrupt", message="")


def serve(commands):
    reply(value="ready")
    for line in sys.stdin:
        commands.run(*json.loads(line))


if __name__ == "__main__":
    signal.alarm(LIFETIME_S)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    serve(Commands())
