"""Whole training steps with AdamW and clip_grad_norm_: alone, under gradkv and under PyTorch."""

import functools

import models
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from way import Way
from ways_gradkv import create
from ways_torch import VARIANTS

import gradkv.torch

MAX_NORM = 0.01  # Below the first step's norm.
LR = 1e-6  # So small that rounding does not send two runs apart.
STRIDE = 61  # The weights are compared at every so many.


def _sample(weights):
    return torch.cat([weight.detach().flatten()[::STRIDE] for weight in weights])


class _Reference:
    """A plain loop, which keeps a sample of the weights after each step."""

    def __init__(self, name, sizes):
        self._make, self._samples = functools.partial(models.make, name, sizes), []

    def after(self, steps):
        if steps >= len(self._samples):
            model, batch = self._make()
            optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
            self._samples = [_sample(model.parameters())]
            for _ in range(steps):
                optimizer.zero_grad()
                model(batch).backward()
                for weight in model.parameters():
                    dist.all_reduce(weight.grad.div_(dist.get_world_size()))
                nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
                optimizer.step()
                self._samples.append(_sample(model.parameters()))
        return self._samples[steps]


_reference = functools.lru_cache(maxsize=1)(_Reference)


class Training(Way):
    """A step has two halves, between which memory is measured. The loop calls `module`."""

    def __init__(self, task):
        self._spec = task.model, tuple(task.sizes)
        self.model, self.batch = models.make(*self._spec)
        self.module, self.optimizer, self.set_to_none = self.model, None, True

    def make_optimizer(self, variant="for-loop"):
        return torch.optim.AdamW(self.model.parameters(), lr=LR, **VARIANTS[variant])

    def backward(self):
        self.optimizer.zero_grad(self.set_to_none)
        self.module(self.batch).backward()

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()

    def step(self):
        self.backward()
        self.update()

    def weights(self):
        return self.model.parameters()

    def check(self, steps):
        expected, initial = map(_reference(*self._spec).after, (steps, 0))
        error, moved = (torch.dist(each, expected) for each in (_sample(self.weights()), initial))
        if not error <= 0.01 * moved:
            raise AssertionError(f"the weights are {error:.2g} away, and moved by {moved:.2g}")


class Alone(Training):
    def backward(self):
        self.model.zero_grad()
        self.model(self.batch).backward()

    def update(self):
        pass

    def check(self, _steps):
        fresh, batch = models.make(*self._spec)
        fresh(batch).backward()
        for actual, expected in zip(self.model.parameters(), fresh.parameters(), strict=True):
            torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-4, atol=1e-7)


class Gradkv(Training):
    def __init__(self, task):
        super().__init__(task)
        self._kv, inner = create(task), self.make_optimizer()
        self.optimizer = gradkv.torch.DistributedOptimizer(inner, self.model, store=self._kv)

    def close(self):
        self._kv.close()


class Ddp(Training):
    def __init__(self, task, optimizer, set_to_none, **options):
        super().__init__(task)
        self.module, self.set_to_none = DistributedDataParallel(self.model, **options), set_to_none
        self.optimizer = self.make_optimizer(optimizer)


class Zero(Ddp):
    def make_optimizer(self, variant):
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow, and only needed here.

        return ZeroRedundancyOptimizer(
            self.model.parameters(), torch.optim.AdamW, lr=LR, **VARIANTS[variant]
        )


class Fsdp2(Training):
    def __init__(self, task, optimizer, reshard_after_forward, units):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(task)
        mesh = init_device_mesh("cpu", (task.workers,))
        for unit in [*(self.model.blocks if units == "blocks" else ()), self.model]:
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard_after_forward)
        self.optimizer = self.make_optimizer(optimizer)

    def weights(self):
        return (weight.full_tensor() for weight in self.model.parameters())
