"""gradkv's ways of exchanging and updating a list of tensors."""

import pattern
import torch
from ways_torch import Exchange, Model, gather, tensors

import gradkv
import gradkv.torch
from support.servers import Server


def create(task, backend="local", **options):
    return gradkv.create(backend, rank=task.rank, world_size=task.workers, job=task.job, **options)


def shared_tensors(kv, sizes, period):
    return pattern.fill([torch.from_dlpack(kv.empty(size)) for size in sizes], period)


class PushPull(Exchange):
    def __init__(self, task, kv, shares=False):
        super().__init__(task, tensors(task.sizes, pattern.WEIGHTS))
        self._kv, self._keys = kv, list(range(len(task.sizes)))
        if shares:
            self.weights = list(map(torch.from_dlpack, kv.init_shared(self._keys, self.weights)))
            self._gradients = shared_tensors(kv, task.sizes, pattern.gradient(task.rank))
        else:
            kv.init(self._keys, self.weights)
            self._gradients = tensors(task.sizes, pattern.gradient(task.rank))
        rule = getattr(gradkv, task.rule)
        kv.set_optimizer(rule(**pattern.OPTIONS[task.rule], rescale_grad=1 / task.workers))

    def prepare(self):
        pattern.fill(self._gradients, pattern.gradient(self.task.rank))

    def step(self):
        self._kv.pushpull(self._keys, self._gradients, out=self.weights)

    def close(self):
        self._kv.close()


def shared(task):
    return PushPull(task, create(task), shares=True)


def ordinary(task):
    return PushPull(task, create(task))


class Served(PushPull):
    """Each worker sends its own gradient, as it would from a host of its own."""

    def __init__(self, task):
        self._server = Server() if task.rank == 0 else None
        address = gather(self._server and self._server.address)[0]
        super().__init__(task, create(task, "distributed", servers=address, host_sum=False))

    def close(self):
        super().close()
        torch.distributed.barrier()
        if self._server:
            self._server.kill()


class Optimizer(Exchange):
    def __init__(self, task):
        self._model, self._kv, self._loss = Model(task), create(task), None
        super().__init__(task, list(self._model.weights))
        inner = getattr(torch.optim, task.rule)(self.weights, **pattern.OPTIONS[task.rule])
        self._optimizer = gradkv.torch.DistributedOptimizer(inner, self._model, store=self._kv)

    def prepare(self):
        self._optimizer.zero_grad()
        self._loss = self._model()

    def step(self):
        self._loss.backward()  # It only hands over the gradients, which are then averaged.
        self._optimizer.step()

    def close(self):
        self._kv.close()
