"""Whole training steps of a stack of Linear layers: alone, under DDP and under gradkv."""

import functools
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from way import Way
from ways_gradkv import create
from ways_torch import VARIANTS

import gradkv.torch

BATCH = 8
MAX_NORM = 0.01  # Below the first step's norm.
LR = 1e-6  # So small that rounding does not send two runs apart.


def _model(layers, width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def _batch(width):
    return torch.randn(2, BATCH, width, generator=torch.Generator().manual_seed(dist.get_rank()))


def _backward(model, batch):
    nn.functional.mse_loss(model(batch[0]), batch[1]).backward()


def _clip(model, rule):
    """AdamW stands for the whole of a usual recipe."""
    if rule == "AdamW":
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)


@functools.lru_cache(maxsize=1)
def _reference(layers, width, rule, steps):
    """The weights after a plain loop, and how far that moved them."""
    model, batch = _model(layers, width), _batch(width)
    initial = parameters_to_vector(model.parameters()).detach()
    optimizer = getattr(torch.optim, rule)(model.parameters(), lr=LR)
    for _ in range(steps):
        optimizer.zero_grad()
        _backward(model, batch)
        for weight in model.parameters():
            dist.all_reduce(weight.grad.div_(dist.get_world_size()))
        _clip(model, rule)
        optimizer.step()
    final = parameters_to_vector(model.parameters()).detach()
    return final, torch.dist(final, initial)


class Training(Way):
    def __init__(self, task):
        self._shape = len(task.sizes), math.isqrt(task.sizes[0])
        self.rule = task.rule
        self.model, self.batch = _model(*self._shape), _batch(self._shape[1])

    def make_optimizer(self, **options):
        return getattr(torch.optim, self.rule)(self.model.parameters(), lr=LR, **options)

    def check(self, steps):
        expected, moved = _reference(*self._shape, self.rule, steps)
        error = torch.dist(parameters_to_vector(self.model.parameters()), expected)
        if not error <= 0.01 * moved:
            raise AssertionError(f"the weights are {error:.2g} away, and moved by {moved:.2g}")


class Alone(Training):
    def step(self):
        self.model.zero_grad()
        _backward(self.model, self.batch)

    def check(self, _steps):
        fresh = _model(*self._shape)
        _backward(fresh, self.batch)
        for actual, expected in zip(self.model.parameters(), fresh.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-4, atol=1e-9)


class Ddp(Training):
    def __init__(self, task, optimizer, set_to_none, **options):
        super().__init__(task)
        self._ddp, self._set_to_none = DistributedDataParallel(self.model, **options), set_to_none
        self._optimizer = self.make_optimizer(**VARIANTS[optimizer])

    def step(self):
        self._optimizer.zero_grad(self._set_to_none)
        _backward(self._ddp, self.batch)
        _clip(self.model, self.rule)
        self._optimizer.step()


class Gradkv(Training):
    def __init__(self, task):
        super().__init__(task)
        self._kv = create(task)
        inner = self.make_optimizer()
        self._optimizer = gradkv.torch.DistributedOptimizer(inner, self.model, store=self._kv)

    def step(self):
        self._optimizer.zero_grad()
        _backward(self.model, self.batch)
        _clip(self.model, self.rule)
        self._optimizer.step()

    def close(self):
        _reference.cache_clear()
        self._kv.close()
