"""Whole training steps on a large embedding table, under gradkv and under DDP over gloo."""

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from way import Way
from ways_gradkv import create

import gradkv
import gradkv.torch
from support.shapes import TABLE_STEPS, TABLE_WIDTH

BATCH = 8192  # Rows that each worker looks up in a step.
LR = 0.1
CHECKED = 61  # The reference follows one row in so many.


def _batches(rows, rank, turn):
    return np.random.default_rng([rank, turn]).integers(rows, size=(TABLE_STEPS, BATCH))


def _gradient(rank):
    values = np.random.default_rng(rank).integers(-64, 65, (BATCH, TABLE_WIDTH))
    return values.astype(np.float32) / 64


def _reference(rows, workers, turns):
    weights = np.ones((len(range(0, rows, CHECKED)), TABLE_WIDTH))
    squares = np.zeros_like(weights)
    gradients = np.concatenate([_gradient(rank) for rank in range(workers)]) / workers
    for turn in range(turns):
        for ids in np.hstack([_batches(rows, rank, turn) for rank in range(workers)]):
            followed = ids % CHECKED == 0
            touched, places = np.unique(ids[followed] // CHECKED, return_inverse=True)
            sums = np.zeros((len(touched), TABLE_WIDTH))
            np.add.at(sums, places, gradients[followed])
            squares[touched] += sums * sums
            weights[touched] -= LR * sums / (np.sqrt(squares[touched]) + 1e-10)
    return weights


class Table(Way):
    """Several steps are timed as one, since gradkv's may end before its rows are updated."""

    def __init__(self, task, rows, table, forward, optimizer):
        self._task, self._rows, self._turns = task, rows, 0
        self._table, self._forward, self._optimizer = table, forward, optimizer
        self._gradient = torch.from_numpy(_gradient(task.rank))

    def prepare(self):
        self._ids = torch.from_numpy(_batches(self._rows, self._task.rank, self._turns))
        self._turns += 1

    def step(self):
        for ids in self._ids:
            self._optimizer.zero_grad()
            (self._forward(ids) * self._gradient).sum().backward()
            self._optimizer.step()
        with torch.no_grad():
            self._table(self._ids[-1, :1])

    @torch.no_grad()
    def check(self, steps):
        actual = self._table(torch.arange(0, self._rows, CHECKED)).numpy()
        expected = _reference(self._rows, self._task.workers, steps)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def ddp(task):
    torch.sparse.check_sparse_tensor_invariants.disable()  # The default, but then it warns.
    rows = task.sizes[0] // TABLE_WIDTH
    table = nn.Embedding.from_pretrained(torch.ones(rows, TABLE_WIDTH), freeze=False, sparse=True)
    forward = DistributedDataParallel(table, init_sync=False)
    return Table(task, rows, table, forward, torch.optim.Adagrad(table.parameters(), lr=LR))


class Gradkv(Table):
    def __init__(self, task, fraction=1):
        self._kv, rows = create(task), max(1, task.sizes[0] // TABLE_WIDTH // fraction)
        table = gradkv.torch.Embedding(rows, TABLE_WIDTH, initializer=gradkv.Constant(1))
        inner = torch.optim.Adagrad(table.parameters(), lr=LR)
        optimizer = gradkv.torch.DistributedOptimizer(inner, table, store=self._kv)
        super().__init__(task, rows, table, table, optimizer)

    def close(self):
        self._kv.close()


def tenth(task):
    return Gradkv(task, fraction=10)
