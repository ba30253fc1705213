"""One job on any backend, as real processes that may be replaced, and what each of them holds."""

import contextlib
import ctypes
import os
import re
import sys
import time
import uuid
from pathlib import Path

from crew import Worker

sys.path.append(str(Path(__file__).parents[1] / "servers"))

from fleet import DIE_WITH_PARENT, Server

BACKENDS = ("local", "device", "distributed")
TOKEN = {"GRADKV_TOKEN": uuid.uuid4().hex}  # Or a server would keep one in the home folder.
PATIENCE_S = 240  # One command may be thousands of rounds.


class Member(Worker):
    """Runs another program than puppet.py, with the same protocol."""

    def __init__(self, program, home):
        variables = {
            "PYTHONPATH": str(Path(__file__).parent),
            "HOME": home,
            "TMPDIR": home,
            **TOKEN,
        }
        wrapper = (*DIE_WITH_PARENT, "setsid", "env", "--chdir", home)
        super().__init__(wrapper, variables | {"GRADKV_LOG": "error"}, program)

    def reply(self):
        assert self.has_replied(PATIENCE_S), "the worker hangs"
        return super().reply()

    def stop(self):
        with self.process:
            self.process.kill()


class Team:
    """Workers that run `program` in the folder `home`, and servers if the backend needs them.

    Each has a process group of its own, which shows any child that outlives it.
    """

    def __init__(self, backend, program, home, workers, servers=2):
        self.backend = backend
        self._job = f"team-{uuid.uuid4().hex}"
        self._program, self._home = str(program), str(home)
        with contextlib.ExitStack() as self._stack:
            self.workers = [self._new_worker() for _ in range(workers)]
            self.servers = [self._new_server() for _ in range(servers * (backend == "distributed"))]
            assert [worker.result() for worker in self.workers] == ["ready"] * workers
            self._stack = self._stack.pop_all()

    def _new_worker(self):
        worker = Member(self._program, self._home)
        self._stack.callback(worker.stop)
        return worker

    def _new_server(self):
        variables = {"HOME": self._home, "TMPDIR": self._home, **TOKEN}
        return self._stack.enter_context(Server(env=variables, prefix=["setsid"]))

    def join(self, **options):
        """Makes a store. Every attempt has the same name, as under torchrun."""
        options = {"job": self._job, "name": "store", "timeout": 600, **options}
        if self.servers:
            options["servers"] = [server.address for server in self.servers]
        for rank, worker in enumerate(self.workers):
            devices = [f"emu:{rank}"] if self.backend == "device" else None
            identity = {"rank": rank, "world_size": len(self.workers), "devices": devices}
            worker.send("create", type=self.backend, **identity, **options)
        for worker in self.workers:
            worker.result()

    def replace(self, dead):
        if dead in self.servers:
            dead.kill()
            self.servers[self.servers.index(dead)] = self._new_server()
        else:
            dead.stop()
            worker = self.workers[self.workers.index(dead)] = self._new_worker()
            assert worker.result() == "ready"

    def await_empty_servers(self):
        for server in self.servers:
            server.wait_for(lambda status: not status["jobs"] and status["memory"]["total"] == 0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def descriptors(member):
    """What a worker or a server has open, apart from the standard streams."""
    targets = []
    for entry in Path(f"/proc/{member.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            targets += [os.readlink(entry)] * (int(entry.name) > 2)
    return targets


def shared_mappings(member):
    rows = [row.split() for row in Path(f"/proc/{member.process.pid}/maps").read_text().split("\n")]
    return [row[5] for row in rows if row[1:2] == ["rw-s"]]


def status_field(member, name):
    text = Path(f"/proc/{member.process.pid}/status").read_text()
    return int(re.search(rf"^{name}:\s+(\d+)", text, re.MULTILINE)[1])


def cpu_seconds(member):
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(member.process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)
