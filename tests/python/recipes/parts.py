"""Models, optimizers and steps that several recipes use."""

import functools

import torch
from torch import nn

from support.torch_training import loss_of

WIDTH = 760
WIDE = {"workers": 2, "sends_early": True}  # For a recipe with wide layers.
ON_SHARDS = {"gathers": False, "eager": True}  # For one that must fetch no gradient unasked.

RULES = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "RMSprop": functools.partial(torch.optim.RMSprop, eps=0.5, momentum=0.5, centered=True),
    "Adam": functools.partial(torch.optim.Adam, lr=0.02, eps=1e-3, amsgrad=True),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.3),
    "Adagrad": functools.partial(
        torch.optim.Adagrad, lr=0.05, lr_decay=0.5, initial_accumulator_value=0.5
    ),
}


def device_type():
    return torch.get_default_device().type


def same_on_every_rank(*shape):
    return torch.randn(shape, generator=torch.Generator(device_type()).manual_seed(0))


def nadam(parameters):
    """The store has no rule for it, so each of its parameters is assigned to one rank."""
    return torch.optim.NAdam(parameters, lr=0.02, eps=1e-3)


def wide_layer():
    """Of 2.2 MiB, which is enough to travel while `backward` still runs."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def wide_net():
    return nn.Sequential(nn.Linear(6, WIDTH), wide_layer(), wide_layer(), nn.Linear(WIDTH, 3))


def gentle_sgd(parameters):
    """For wide layers, where a larger rate would magnify rounding."""
    return torch.optim.SGD(parameters, lr=0.005, momentum=0.9, weight_decay=0.05)


def backward(job):
    loss_of(job.forward).backward()


def steps(job, count):
    for _ in range(count):
        job.step()


def step_with_max_grad_norm(way, job, limit):
    """What max_grad_norm= stands for. Notes the norm."""
    if job.is_ddp:
        norm = nn.utils.clip_grad_norm_(job.model.parameters(), limit).item()
        job.optimizer.step()
    else:
        job.optimizer.step()
        norm = job.optimizer.grad_norm
    way.note(norm)
