"""The benchmark's worker processes. They connect to a socket, as mpirun keeps their streams."""

import contextlib
import re
import socket
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from support.processes import Child, WorkerFailed, gather_replies

TIMEOUT_S = 600
# Or torch.optim's temporaries would be mapped anew, and fault page by page, in every step.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": 0,
    "MALLOC_TRIM_THRESHOLD_": 2**36,
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Unavailable(Exception):
    """Says why a way cannot run here."""


class BenchWorkers:
    """`commands` are pairs of a command line and its variables, which start `count` workers.

    Each command line is given one more argument: the folder of the socket.
    """

    def __init__(self, count, commands):
        self._folder = tempfile.TemporaryDirectory(prefix="gradkv-bench-")
        self._log = Path(self._folder.name, "log")
        self._processes, self._connections = [], []
        try:
            with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
                listener.bind(f"{self._folder.name}/socket")
                listener.listen()
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                for command, variables in commands:
                    env = {name: str(value) for name, value in (ALLOCATOR | variables).items()}
                    child = Child(*command, self._folder.name, env=env, **streams)
                    self._processes.append(child.process)
                self._accept(listener, count)
        except BaseException:
            self.close()
            raise

    def _accept(self, listener, count):
        deadline = time.monotonic() + TIMEOUT_S
        while len(self._connections) < count:
            if wait([listener], 0.1):
                self._connections.append(Connection(listener.accept()[0].detach()))
            elif time.monotonic() > deadline or any(p.poll() is not None for p in self._processes):
                raise Unavailable(f"it did not start: {' '.join(self._last_words().split())}")

    def _last_words(self):
        return self._log.read_text(errors="replace")[-600:]

    def call(self, *command):
        """Every worker's answer, in no order."""
        for connection in self._connections:
            connection.send(command)
        try:
            return gather_replies(self._connections, TIMEOUT_S)
        except WorkerFailed as error:
            failure = str(error)
        except (EOFError, ConnectionError):
            failure = f"A worker died. Its output ends:\n{self._last_words()}"
        raise RuntimeError(f"{command[:2]} failed.\n{failure}")

    def _family(self):
        parents = [psutil.Process(p.pid) for p in self._processes if p.poll() is None]
        return parents + [child for parent in parents for child in parent.children(recursive=True)]

    def resident_bytes(self):
        """Of all its processes, servers included. A page that two share counts half for each."""
        self.call("trim")
        text = "".join(Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in self._family())
        return sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", text, re.M))) << 10

    def close(self):
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            process.wait()
        for connection in self._connections:
            connection.close()
        self._folder.cleanup()
