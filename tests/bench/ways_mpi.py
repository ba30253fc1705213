"""Open MPI's all-reduce over shared memory, alone and followed by torch.optim."""

import ctypes
import os

import pattern
import torch
import ways_torch
from way import Way

MPI = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
IN_PLACE = ctypes.c_void_p(1)
FLOAT, SUM, WORLD = (  # As Open MPI's mpi.h defines them.
    ctypes.byref(ctypes.c_char.in_dll(MPI, f"ompi_mpi_{name}"))
    for name in ("float", "op_sum", "comm_world")
)


def join(rank, workers, folder):
    cores = sorted(os.sched_getaffinity(0))  # Ranks wait by spinning, so each needs its own.
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    MPI.MPI_Init(None, None)  # By default, a call that fails ends the job.
    return ways_torch.join(rank, workers, folder)


def _all_reduce(pieces):
    for piece in pieces:
        MPI.MPI_Allreduce(
            IN_PLACE, ctypes.c_void_p(piece.data_ptr()), len(piece), FLOAT, SUM, WORLD
        )


def with_optimizer(task, piece, optimizer):
    return ways_torch.Flat(
        task,
        lambda weights: ways_torch.make_optimizer(task, weights, optimizer),
        piece,
        _all_reduce,
    )


class Alone(Way):
    def __init__(self, task, piece):
        self._task, self._flat = task, torch.empty(sum(task.sizes))
        self._pieces = ways_torch.cut(self._flat, piece)

    def prepare(self):
        pattern.fill([self._flat], pattern.gradient(self._task.rank) / self._task.workers)

    def step(self):
        _all_reduce(self._pieces)

    def check(self, _steps):
        pattern.require([self._flat], pattern.average(self._task.workers))
