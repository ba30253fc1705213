"""The floors: a bare loop over the store's kind of memory, and plain TCP."""

import bisect
import ctypes
import json
import mmap
import os
import sys
from pathlib import Path

import machine
import network_peers
import numpy as np
import pattern
import torch.distributed as dist
from way import Way
from ways_gradkv import create, shared_tensors
from ways_torch import Exchange, gather

from support.processes import Child


def _places_in_file(tensors):
    """For each `kv.empty` tensor, the inode of the file behind it and its offset there."""
    mappings = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        mappings.append((int(span.split("-")[0], 16), int(offset, 16), int(inode)))
    places = []
    for address in (tensor.data_ptr() for tensor in tensors):
        start, offset, inode = mappings[bisect.bisect(mappings, address, key=lambda m: m[0]) - 1]
        places.append((inode, offset + address - start))
    return places


def _map_store_file(inode):
    """The store maps another worker's memory only once it needs it, so this maps all of it."""
    for entry in os.scandir("/proc/self/fd"):
        if "memfd:" in os.readlink(entry) and entry.stat().st_ino == inode:
            return np.frombuffer(mmap.mmap(int(entry.name), 0), np.uint8)
    raise AssertionError("kv.empty's memory is not a memfd that this process holds")


class BareLoop(Exchange):
    """Each worker updates its half of the one copy of the weights. `_slices` are C++'s Slice."""

    def __init__(self, task, prefetch):
        self._kv, self._steps = create(task), 0
        weights = shared_tensors(self._kv, task.sizes * (task.rank == 0), pattern.WEIGHTS)
        self._gradients = shared_tensors(self._kv, task.sizes, pattern.gradient(task.rank))
        places = np.array(
            gather(_places_in_file(self._gradients)) + gather(_places_in_file(weights))[:1]
        )
        (inode,) = np.unique(places[..., 0])
        self._memory, self._kept = _map_store_file(inode), weights
        pairs = zip(places[-1, :, 1], task.sizes, strict=True)
        super().__init__(task, [self._memory[at : at + 4 * n].view(np.float32) for at, n in pairs])

        sizes = np.array(task.sizes)
        middles = sizes // 32 * 16  # On a cache line's edge.
        begins, lengths = (0 * sizes, middles) if task.rank == 0 else (middles, sizes - middles)
        spans = -(-lengths // 16) * 16
        first = np.zeros(spans.sum() + 16, np.float32)
        self._state = [first, first.copy() if task.rule == "AdamW" else first]
        private = [-(-s.ctypes.data // 64) * 64 + 4 * (spans.cumsum() - spans) for s in self._state]
        shared = self._memory.ctypes.data + places[..., 1] + 4 * begins
        self._slices = np.vstack([shared, private, lengths, 0 * sizes + prefetch // 4]).T.copy()

        self._sweep = getattr(ctypes.CDLL(str(machine.BARE_LOOP)), f"Bare{task.rule}")
        self._sweep.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_float, ctypes.c_int]
        self._sweep.restype = None

    def prepare(self):
        pattern.fill(self._gradients, pattern.gradient(self.task.rank))

    def step(self):
        self._steps += 1
        self._sweep(self._slices.ctypes.data, len(self._slices), pattern.LR, self._steps)

    def close(self):
        self._kv.close()


class Tcp(Way):
    """Each worker's gradient goes to one other process and comes back, with no sum or update."""

    def __init__(self, task, overlapped):
        self._overlapped, self._echo = overlapped, None
        if task.rank == 0:
            command = [sys.executable, network_peers.__file__, "echo", '{"ip": "127.0.0.1"}']
            self._echo = Child(*command)
        address = gather(self._echo and json.loads(self._echo.read_line()))[0]
        gradient = np.empty(sum(task.sizes), np.float32)
        pattern.fill([gradient], pattern.gradient(task.rank))
        self._tcp = network_peers.Tcp([address], gradient)

    def step(self):
        self._tcp.exchange(self._overlapped)

    def check(self, _steps):
        self._tcp.finish()

    def close(self):
        dist.barrier()
        if self._echo:
            self._echo.close()
