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


def _arrays(sizes, period, rank):
    values = pattern.fill([np.empty(size, np.float32) for size in sizes], period)
    return [mx.nd.array(each, mx.cpu(rank)) for each in values]


class Store(Way):
    def __init__(self, task):
        self._task, self._keys = task, list(range(len(task.sizes)))
        ranks = range(task.workers) if STORE.type == "local" else [STORE.rank]
        self._replicas = [_arrays(task.sizes, pattern.WEIGHTS, rank) for rank in ranks]
        gradients = [_arrays(task.sizes, pattern.gradient(rank), rank) for rank in ranks]
        self._weights = list(map(list, zip(*self._replicas, strict=True)))
        self._gradients = list(map(list, zip(*gradients, strict=True)))
        rule = OPTIMIZERS[task.rule](learning_rate=pattern.LR, rescale_grad=1 / task.workers)
        STORE.set_optimizer(rule)
        STORE.init(self._keys, self._replicas[0])
        mx.nd.waitall()

    def step(self):
        STORE.pushpull(self._keys, self._gradients, out=self._weights)
        mx.nd.waitall()

    def check(self, steps):
        expected = pattern.mxnet_weights(self._task.rule, self._task.workers, steps)
        for replica in self._replicas:
            pattern.require((weight.asnumpy() for weight in replica), expected)
