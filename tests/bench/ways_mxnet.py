"""MXNet's own stores, with the update on the store. This runs in MXNet's environment."""

import functools
import os

import mxnet as mx
import numpy as np
import pattern
from way import Way

OPTIMIZERS = {
    "RMSprop": functools.partial(mx.optimizer.RMSProp, gamma1=0.99),
    "SGD": functools.partial(mx.optimizer.SGD, momentum=0.9),
    "AdamW": mx.optimizer.Adam,
}
# A process can join one job in its life, so it serves one way.
STORE = mx.kv.create("dist_sync" if "DMLC_ROLE" in os.environ else "local")


def join(_rank, _workers, _folder):
    return STORE._barrier


def _fill(arrays, period):
    values = pattern.fill([np.empty(len(array), np.float32) for array in arrays], period)
    for array, each in zip(arrays, values, strict=True):
        array[:] = each
    return arrays


class Store(Way):
    def __init__(self, task):
        self._task, self._keys = task, list(range(len(task.sizes)))
        ranks = range(task.workers) if STORE.type == "local" else [STORE.rank]

        def arrays(rank):
            return [mx.nd.empty(size, mx.cpu(rank)) for size in task.sizes]

        self._replicas = [_fill(arrays(rank), pattern.WEIGHTS) for rank in ranks]
        self._by_rank = {rank: arrays(rank) for rank in ranks}
        self._weights = list(map(list, zip(*self._replicas, strict=True)))
        self._gradients = list(map(list, zip(*self._by_rank.values(), strict=True)))
        rule = OPTIMIZERS[task.rule](learning_rate=pattern.LR, rescale_grad=1 / task.workers)
        STORE.set_optimizer(rule)
        STORE.init(self._keys, self._replicas[0])
        mx.nd.waitall()

    def prepare(self):
        """dist_sync leaves the new weights in the gradients too."""
        for rank, gradients in self._by_rank.items():
            _fill(gradients, pattern.gradient(rank))
        mx.nd.waitall()

    def step(self):
        STORE.pushpull(self._keys, self._gradients, out=self._weights)
        mx.nd.waitall()

    def check(self, steps):
        expected = pattern.mxnet_weights(self._task.rule, self._task.workers, steps)
        for replica in self._replicas:
            pattern.require((weight.asnumpy() for weight in replica), expected)
