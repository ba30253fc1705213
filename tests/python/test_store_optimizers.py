"""Every rule and option against torch.optim."""

import dataclasses
import inspect

import pytest
import torch

import gradkv
from support.threads import on_each_worker

# Under torch's names, which gradkv has too. Where weight decay can cancel a gradient, a large eps
# keeps the quotient from magnifying fp32's rounding.
OPTIONS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.1, "alpha": 0.8, "eps": 0.1, "weight_decay": 0.1}),
    ("RMSprop", {"lr": 0.1, "alpha": 0.8, "centered": True}),
    ("RMSprop", {"momentum": 0.7, "centered": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.3, 0.7), "eps": 0.1, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.6, 0.5), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True}),
    ("AdamW", {"lr": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 2.0}),
    ("Adagrad", {"lr": 0.1, "weight_decay": 0.1, "eps": 0.1, "maximize": True}),
]
MOST_STATE = [OPTIONS[i] for i in (1, 7, 10, 13, 16)]
LARGE = 33_001  # Cut among the workers in 16 bits too, with a ragged end.


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Idle OpenMP threads spin, and take the cores that the workers need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def label(value):
    return "+".join(value) or "defaults" if isinstance(value, dict) else None


def noise(seed, length, dtype):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed)).to(dtype)


def noisy_gradients(workers, length, dtype, steps=5):
    return [[noise(10 * t + r + 1, length, dtype) for r in range(workers)] for t in range(steps)]


def train(rules, initial, gradients):
    """The weights after each step, once every rank is seen to hold the same bits."""

    def body(kv):
        kv.init("w", initial)
        history = []
        for rule, step in zip(rules, gradients, strict=True):
            kv.set_optimizer(rule)
            history.append(torch.empty_like(initial))
            kv.pushpull("w", step[kv.rank], out=history[-1])
        return history

    first, *others = on_each_worker(len(gradients[0]), body)
    for history in others:
        for theirs, ours in zip(history, first, strict=True):
            assert theirs.float().numpy().tobytes() == ours.float().numpy().tobytes()
    return first


def check_against_torch(name, options, initial, gradients, *, schedule=None, **extras):
    schedule = schedule or [{}] * len(gradients)
    rules = [getattr(gradkv, name)(**options | change, **extras) for change in schedule]
    weights = initial.float().clone()
    reference = getattr(torch.optim, name)([weights], **options)
    # Sums and state are fp32 whatever the key's dtype, which costs one rounding at the end.
    rtol = 1e-5 + torch.finfo(initial.dtype).eps / 2
    results = train(rules, initial, gradients)
    for actual, step, change in zip(results, gradients, schedule, strict=True):
        weights.grad = sum(g.float() for g in step) * extras.get("rescale_grad", 1)
        if "clip_gradient" in extras:
            torch.nn.utils.clip_grad_value_(weights, extras["clip_gradient"])
        reference.param_groups[0].update(change)
        reference.step()
        torch.testing.assert_close(actual.float(), weights, rtol=rtol, atol=2e-6, equal_nan=True)
        if initial.dtype != torch.float32 and not extras.get("master_weights"):
            weights.copy_(actual)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "AdamW", "Adagrad"])
def test_arguments_have_torchs_order_and_defaults(name):
    ours = inspect.signature(getattr(gradkv, name)).parameters
    theirs = dict(inspect.signature(getattr(torch.optim, name)).parameters)
    for unused in ("params", "foreach", "fused", "capturable", "differentiable"):
        theirs.pop(unused, None)
    assert {key: ours[key].default for key in theirs} == {k: p.default for k, p in theirs.items()}
    positional = [key for key, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=label)
def test_float32(name, options, workers):
    gradients = noisy_gradients(workers, LARGE, torch.float32)
    check_against_torch(name, options, noise(0, LARGE, torch.float32), gradients)


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=label)
def test_sixteen_bits(name, options, dtype, master):
    gradients = noisy_gradients(2, LARGE, dtype)
    check_against_torch(name, options, noise(0, LARGE, dtype), gradients, master_weights=master)


@pytest.mark.parametrize(("name", "options"), MOST_STATE, ids=label)
def test_the_sum_is_rescaled_then_clipped(name, options):
    initial, gradients = noise(0, 100, torch.float32), noisy_gradients(3, 100, torch.float32)
    check_against_torch(name, options, initial, gradients, rescale_grad=1 / 3, clip_gradient=0.5)


@pytest.mark.parametrize("extras", [{}, {"clip_gradient": 1.0}], ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), MOST_STATE, ids=label)
def test_nan_and_inf_spread_as_in_torch(name, options, dtype, extras):
    gradients = noisy_gradients(2, 67, dtype)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf])
    gradients[1][1][:3] = gradients[1][0][-3:] = odd
    check_against_torch(name, options, noise(0, 67, dtype), gradients, **extras)


@pytest.mark.parametrize(("name", "options"), MOST_STATE, ids=label)
def test_a_schedule_keeps_the_state(name, options):
    initial, gradients = noise(0, 100, torch.float32), noisy_gradients(2, 100, torch.float32)
    schedule = [{"lr": lr} for lr in (0.1, 0.0, 0.3, 0.3, 0.01)]
    check_against_torch(name, options, initial, gradients, schedule=schedule)


def test_keys_have_their_own_rules_and_reset_drops_state(kv):
    keys = ["a", "b", "loss"]
    rule = gradkv.SGD(lr=1, momentum=0.5)

    def step():
        values = [torch.ones(1) for _ in keys]
        kv.pushpull(keys, values)
        return [value.item() for value in values]

    kv.init(keys, [torch.zeros(1)] * 3)
    kv.set_optimizer(gradkv.Sum(), keys="loss")
    kv.set_optimizer(rule)
    kv.set_optimizer(dataclasses.replace(rule, lr=2), keys=["b"])
    assert step() == [-1, -2, 1]
    kv.set_optimizer(rule, keys="a", reset=True)
    assert step() == [-2, -5, 1]
