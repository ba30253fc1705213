"""Lion, which torch.optim lacks, against a plain PyTorch loop."""

import pytest
import torch
from checkpoint_support import ALONE, Job, on_each_backend

import gradkv

SIZE = 40_001  # Cut among the owners, with a ragged end.
RULES = [gradkv.Lion(), gradkv.Lion(lr=0.1, betas=(0.6, 0.8), weight_decay=0.3)]


def noise(step, rank):
    values = torch.randn(SIZE, generator=torch.Generator().manual_seed(10 * step + rank))
    values[::7] = 0  # Whose sign is 0.
    values[1] = torch.nan if step == 2 else values[1]
    return values


def plain_loop(rule, steps):
    (beta1, beta2), weights, momentum = rule.betas, noise(0, 0) + 1, torch.zeros(SIZE)
    for step in range(1, steps + 1):
        gradient = noise(step, 0) + noise(step, 1)
        weights.mul_(1 - rule.lr * rule.weight_decay)
        weights.sub_(rule.lr * torch.sign(momentum * beta1 + gradient * (1 - beta1)))
        momentum = momentum * beta2 + gradient * (1 - beta2)
    return weights


def train(kv, steps):
    out = torch.empty(SIZE)
    for step in steps:
        mine = range(kv.rank, 2, kv.num_workers)
        kv.pushpull("w", sum(noise(step, rank) for rank in mine), out=out)
    return out


@on_each_backend
@pytest.mark.parametrize("rule", RULES, ids=["defaults", "options"])
def test_lion_has_a_plain_loops_bits_before_and_after_a_load(placement, servers, folder, rule):
    with Job(placement, servers) as job:
        job.each(lambda kv: (kv.init("w", noise(0, 0) + 1), kv.set_optimizer(rule)))
        for weights in job.each(train, range(1, 4)):
            assert torch.equal(weights, plain_loop(rule, 3))
        job.each(lambda kv: kv.save(folder))
    for later in (placement, ALONE):
        with Job(later, servers) as job:
            job.each(lambda kv: kv.load(folder))
            for weights in job.each(train, range(4, 7)):
                assert torch.equal(weights, plain_loop(rule, 6))
