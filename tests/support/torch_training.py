"""Small models, and training them under gradkv and under DistributedDataParallel."""

import contextlib
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradkv
from gradkv.torch import DistributedOptimizer
from support.torch_workers import rank, world_size


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def normalized_net():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class Centered(nn.Module):
    """Its buffer depends on the data and feeds training, so each broadcast shows in the weights."""

    def __init__(self):
        super().__init__()
        self.net = normalized_net()
        self.register_buffer("center", torch.randn(6))
        self.register_buffer("mask", torch.rand(3) < 0.7)

    def forward(self, x):
        if self.training:
            self.center.lerp_(x.mean(0), 0.5)
        return self.net(x - self.center) + self.mask


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(6, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(4))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x).tanh())


def sgd(parameters):
    """Momentum and decay tell a missing gradient from a zero one, and scale shows a wrong mean."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.05)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, weight_decay=0.3)


def loss_of(forward, shape=(5, 6)):
    return (forward(torch.randn(shape)) - 1).square().mean()


def wrap(model, optimizer=None, store="local", **options):
    return DistributedOptimizer(optimizer or sgd(model.parameters()), model, store, **options)


@dataclass
class Job:
    """What a training loop needs, whichever way it exchanges gradients."""

    model: nn.Module
    forward: nn.Module
    optimizer: torch.optim.Optimizer
    inner: torch.optim.Optimizer
    no_sync: object
    join: object = None

    @property
    def is_ddp(self):
        return self.optimizer is self.inner

    def step(self, shape=(5, 6)):
        self.optimizer.zero_grad()
        loss_of(self.forward, shape).backward()
        self.optimizer.step()


def four_steps(job):
    for _ in range(4):
        job.step()


def assert_trains_as_ddp(
    loop=four_steps,
    make_model=net,
    make_optimizer=sgd,
    *,
    unused=False,
    broadcast_buffers=True,
    store="local",
):
    """Runs `loop` both ways from each rank's own seed, and returns gradkv's job.

    `make_optimizer` takes the model's parameters as a list.
    """
    torch.manual_seed(rank())
    expected = make_model()
    inner = make_optimizer(list(expected.parameters()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        ddp = DistributedDataParallel(
            expected, find_unused_parameters=unused, broadcast_buffers=broadcast_buffers
        )
    loop(Job(expected, ddp, inner, inner, ddp.no_sync))
    if broadcast_buffers:  # As DDP's next forward pass would.
        for buffer in expected.buffers():
            dist.broadcast(buffer, 0)

    torch.manual_seed(rank())
    model = make_model()
    inner = make_optimizer(list(model.parameters()))
    optimizer = wrap(model, inner, store, broadcast_buffers=broadcast_buffers)
    job = Job(model, model, optimizer, inner, optimizer.no_sync)
    loop(job)

    assert_close(model.state_dict(), expected.state_dict())
    assert_ranks_agree(model.state_dict().values() if broadcast_buffers else model.parameters())
    return job


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6, equal_nan=True)


def bits(tensors):
    flat = (t.detach().contiguous().as_strided([t.numel()], [1]) for t in tensors)
    return [t.view(torch.uint8).cpu().numpy().tobytes() for t in flat]


def assert_ranks_agree(tensors):
    everyone = [None] * world_size()
    dist.all_gather_object(everyone, bits(tensors))
    assert all(theirs == everyone[0] for theirs in everyone), "ranks hold different bits"


@contextlib.contextmanager
def refused(code, match):
    with pytest.raises(gradkv.Error, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value
