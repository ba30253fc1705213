"""Faults that a worker brings on itself, at a chosen step and a named point in it.

The product has no hooks for them. The points inside a round are reached by protecting one page of
the worker's own tensors: the fault strikes when the store touches that page.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

LIBC = ctypes.CDLL(None, use_errno=True)
HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)
SMALL_DISK = 64 << 20

# A float32 key that two or three workers share evenly, also in whole chunks on two servers.
EVEN_LENGTH = 18 * 32768


class Fault(NamedTuple):
    """`kind` is one of the functions in KINDS. Steps count from 1, and `point` is one of:

    start           Before the step's call.
    pushed          After the push, and before the pull.
    mid_pass        Halfway through the worker's share of the key.
    before_publish  As it writes the end of its share of the result. Both need EVEN_LENGTH.
    """

    kind: str
    rank: int
    step: int
    point: str = "start"
    folder: str | None = None  # For full_disk.


def kill(_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(_):
    """Until the test sends SIGCONT."""
    signal.raise_signal(signal.SIGSTOP)


def exit_early(_):
    """As a program with too few steps does."""
    sys.exit()


def partition(_):
    """Its connections stay open, and fall silent. It must be on a host of namespaces.py."""
    own, parents = (os.readlink(f"/proc/{pid}/ns/net") for pid in ("self", os.getppid()))
    assert own != parents, "the worker has no network of its own"
    subprocess.run(["ip", "link", "set", "dev", "eth0", "down"], check=True)


def full_disk(fault):
    """The folder must be on a small file system that the test has mounted."""
    disk = os.statvfs(fault.folder)
    assert disk.f_blocks * disk.f_frsize <= SMALL_DISK, "that is not a disk to fill"
    try:
        Path(fault.folder, "filler").write_bytes(bytes(SMALL_DISK + 1))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def short_memory(_):
    limit_memory(16 << 20)


KINDS = {f.__name__: f for f in (kill, freeze, exit_early, partition, full_disk, short_memory)}


def limit_memory(spare_bytes):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, resource.RLIM_INFINITY))


def protect(page, access):
    done = LIBC.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), access)
    assert done == 0, os.strerror(ctypes.get_errno())


class Injector:
    """Takes the step in which `fault` strikes. It calls `announce` just before that."""

    def __init__(self, fault, announce):
        self.fault = fault
        self._announce = announce

    def step(self, kv, key, gradient, out):
        point = self.fault.point
        if point == "pushed":
            kv.push(key, gradient)
            time.sleep(0.05)  # The store's own thread sends it.
            self._strike()
            kv.pull(key, out=out)
            return
        with contextlib.ExitStack() as stack:
            if point == "start":
                self._strike()
            else:
                # On its way to a server only the kernel reads a gradient, which raises no signal.
                read = out if kv.type == "distributed" else gradient
                tensor, part = {"mid_pass": (read, 0.5), "before_publish": (out, 0.99)}[point]
                offset = int(tensor.nbytes * (kv.rank + part) / kv.num_workers)
                stack.enter_context(self._trap(tensor.ctypes.data + offset))
            kv.pushpull(key, gradient, out=out)

    def _strike(self):
        self._announce()
        KINDS[self.fault.kind](self.fault)

    @contextlib.contextmanager
    def _trap(self, address):
        page = address - address % mmap.PAGESIZE
        touched = []

        @HANDLER  # Python's own handlers would run only after the call. This one runs in it.
        def on_touch(_):
            touched.append(True)
            protect(page, mmap.PROT_READ | mmap.PROT_WRITE)
            LIBC.signal(signal.SIGSEGV, None)  # Any other is a real crash.
            self._strike()

        LIBC.signal(signal.SIGSEGV, on_touch)
        protect(page, 0)
        yield
        assert touched, f"the round never reached {self.fault.point}"
