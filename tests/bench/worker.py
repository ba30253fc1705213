"""A worker process. It holds ways and runs one when told. Otherwise it sleeps on its socket."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
import time
import traceback
from multiprocessing.connection import Client
from types import SimpleNamespace


class Worker:
    def __init__(self, runtime, rank, workers, folder):
        self._rank, self._ways, self._steps = rank, {}, {}
        self._barrier = importlib.import_module(runtime).join(rank, workers, folder)

    def build(self, name, maker, task, settings):
        module, function = maker.split(".")
        make = getattr(importlib.import_module(module), function)
        self._ways[name] = make(SimpleNamespace(**task, rank=self._rank, job=name), **settings)
        self._steps[name] = 0

    def take_turn(self, name, steps):
        way, seconds = self._ways[name], []
        for _ in range(steps):
            way.prepare()
            self._barrier()
            start = time.perf_counter()
            way.step()
            seconds.append(time.perf_counter() - start)
            self._barrier()
        self._steps[name] += steps
        return seconds

    def begin_step(self, name):
        self._ways[name].backward()

    def end_step(self, name):
        self._ways[name].update()
        self._steps[name] += 1

    def check(self, name):
        self._ways[name].check(self._steps[name])

    def drop(self, name):
        self._ways.pop(name).close()

    def trim(self):
        """Gives freed memory back, so that what stays resident is in use."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


def main(runtime, workers, folder):
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["BENCH_RANK"])
    worker = Worker(runtime, rank, int(workers), folder)
    gc.freeze()  # Or each collection would walk all that was imported.
    with Client(f"{folder}/socket") as driver, contextlib.suppress(EOFError):
        while True:
            method, *arguments = driver.recv()
            try:
                driver.send((None, getattr(worker, method)(*arguments)))
            except Exception:
                driver.send((traceback.format_exc(), None))


if __name__ == "__main__":
    main(*sys.argv[1:])
