"""Every rule and option gives DistributedDataParallel's weights, at every awkward length."""

import math

import pytest
import torch
from torch import nn

from support.torch_training import assert_ranks_agree, assert_trains_as_ddp, bits, wrap
from support.torch_workers import on_workers, rank, world_size

# Around the vector widths, around 64 KiB where a key is first cut, and cuts with a ragged end.
LENGTHS = [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 16383, 16384, 16385, 24575, 24577, 49153]

RULES = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.05, "maximize": True}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.05}),
    ("SGD", {"momentum": 0.9, "fused": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.1, "weight_decay": 0.05}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("RMSprop", {"momentum": 0.9, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "foreach": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.3, 0.7), "eps": 0.1, "weight_decay": 0.05}),
    ("Adam", {"amsgrad": True, "betas": (0.9, 0.5), "maximize": True}),
    ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.5}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "betas": (0.8, 0.5), "eps": 0.1, "weight_decay": 0.5}),
    ("AdamW", {"fused": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.3, "weight_decay": 0.05, "eps": 0.1}),
    ("Adagrad", {"initial_accumulator_value": 2.0, "maximize": True}),
]


def describe(value):
    return ",".join(value) if isinstance(value, dict) else None


class Vectors(nn.Module):
    """Its gradients are the arguments of its forward pass."""

    def __init__(self, lengths=LENGTHS, dtype=torch.float32):
        super().__init__()
        self.vectors = nn.ParameterList((torch.rand(n) - 0.5).to(dtype) for n in lengths)

    def forward(self, gradients):
        return sum((v * g).sum() for v, g in zip(self.vectors, gradients, strict=True))


def gradients_of(worker, step, lengths=LENGTHS):
    """Workers share the signs, since the adaptive rules would magnify a mean's rounding near 0."""
    signs = torch.Generator().manual_seed(step)
    sizes = torch.Generator().manual_seed(100 * (worker + 1) + step)
    return [
        (torch.randint(2, [n], generator=signs) * 2 - 1) * (torch.rand(n, generator=sizes) + 0.5)
        for n in lengths
    ]


def train(job, edit=lambda gradients, step: None):
    for step in range(4):
        gradients = gradients_of(rank(), step)
        edit(gradients, step)
        job.optimizer.zero_grad()
        job.forward(gradients).backward()
        job.optimizer.step()


def optimizer_factory(name, options):
    return lambda parameters: getattr(torch.optim, name)(parameters, lr=0.01, **options)


@pytest.mark.parametrize(("name", "options"), RULES, ids=describe)
@on_workers(1, 2, 3)
def test_rule_gives_ddps_weights(name, options):
    assert_trains_as_ddp(train, Vectors, optimizer_factory(name, options))


@pytest.mark.parametrize(("name", "options"), RULES, ids=describe)
@on_workers(1, 2, 3)
def test_nan_and_inf_spread_as_under_ddp(name, options):
    def poison(gradients, step):
        for gradient in gradients:
            if step == 1 and len(gradient) > 3:
                if rank() == world_size() - 1:
                    gradient[0], gradient[1], gradient[-1] = math.nan, math.inf, -math.inf
                gradient[2] = math.inf if rank() == 0 else -math.inf

    job = assert_trains_as_ddp(
        lambda job: train(job, poison), Vectors, optimizer_factory(name, options)
    )
    longest = job.model.vectors[-1]
    assert (~longest.isfinite()).nonzero().flatten().tolist() == [0, 1, 2, len(longest) - 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW", "Adagrad"])
@on_workers(1, 2, 3)
def test_16_bit_weights_take_an_fp32_step_and_round_once(name, dtype):
    lengths = [1, 17, 32767, 32768, 32769]
    torch.manual_seed(0)
    model = Vectors(lengths, dtype)
    optimizer = wrap(model, getattr(torch.optim, name)(model.parameters(), lr=0.05))
    wide = [vector.detach().float() for vector in model.vectors]
    reference = getattr(torch.optim, name)(wide, lr=0.05)

    for step in range(3):
        everyone = [
            [gradient.to(dtype) for gradient in gradients_of(worker, step, lengths)]
            for worker in range(world_size())
        ]
        for weight, vector, *gradients in zip(wide, model.vectors, *everyone, strict=True):
            weight.copy_(vector.detach())
            weight.grad = torch.stack(gradients).float().mean(0)
        reference.step()
        optimizer.zero_grad()
        torch.autograd.backward(list(model.vectors), everyone[rank()])
        optimizer.step()

        half_a_place = torch.finfo(dtype).eps / 2
        for vector, weight in zip(model.vectors, wide, strict=True):
            torch.testing.assert_close(vector.float(), weight, rtol=half_a_place, atol=1e-6)
    assert_ranks_agree(model.parameters())


@on_workers(3)
def test_a_run_repeats_bit_for_bit():
    first, second = (assert_trains_as_ddp(train, Vectors) for _ in range(2))
    assert bits(first.model.parameters()) == bits(second.model.parameters())


@on_workers(1, 2, 3)
def test_workers_hold_one_copy_of_the_state_between_them():
    lengths = [600_000, 300_001, 100]
    model = Vectors(lengths)
    optimizer = wrap(model, torch.optim.Adam(model.parameters()))
    usage = []
    for step in range(4):
        model(gradients_of(rank(), step, lengths)).backward()
        optimizer.step()
        usage += optimizer.store.memory()

    share = 2 * 4 * sum(lengths) / world_size()
    assert usage[-1]["optimizer_state"] == pytest.approx(share, rel=0.02)
    assert usage[-1] == usage[1], "a steady step took more memory"
