"""The optimizer's state has torch.optim's format, and is never partial or silently ignored."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkv.torch._sync import collectives
from support.torch_training import (
    assert_close,
    assert_ranks_agree,
    bits,
    loss_of,
    net,
    refused,
    wrap,
)
from support.torch_workers import on_workers, rank

KINDS = {
    "SGD": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    "RMSprop": ("RMSprop", {"momentum": 0.5, "centered": True}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "fused": ("AdamW", {"fused": True}),
    "Adagrad": ("Adagrad", {"initial_accumulator_value": 0.5, "lr_decay": 0.1}),
    "no rule": ("NAdam", {}),
}


def make(kind="amsgrad", dtype=torch.float32):
    """The same model and optimizer on every rank. One weight is frozen, and one is not used."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 2)).to(dtype)
    model.to(memory_format=torch.channels_last)
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    name, options = KINDS[kind]
    groups = [{"params": model.parameters(), "label": "all"}]
    return model, getattr(torch.optim, name)(groups, lr=0.01, **options)


def train(model, optimizer, steps=2):
    """All ranks have the same batch, so torch.optim alone is the reference."""
    for _ in range(steps):
        optimizer.zero_grad()
        inputs = torch.linspace(-1, 2, 48).view(1, 3, 4, 4).to(model[0].weight.dtype)
        (model(inputs) - 1).square().sum().backward()
        optimizer.step()
    return model, optimizer


def wrapped(kind="amsgrad", dtype=torch.float32, **options):
    model, inner = make(kind, dtype)
    return model, wrap(model, inner, **options)


def assert_same_state(optimizer, reference):
    ours, theirs = optimizer.state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], check_stride=True)
    assert len(optimizer.state) == len(reference.state)


# https://github.com/pytorch/pytorch/issues/124133
@pytest.mark.parametrize("kind", KINDS)
@on_workers(2)
def test_state_goes_to_torch_and_back(kind):
    (expected, reference), (model, optimizer) = make(kind), wrapped(kind)
    assert_same_state(optimizer, reference)
    assert_same_state(train(model, optimizer)[1], train(expected, reference)[1])

    plain_model, plain = make(kind)
    plain_model.load_state_dict(model.state_dict())
    plain.load_state_dict(optimizer.state_dict())
    train(plain_model, plain)

    model, optimizer = wrapped(kind)
    model.load_state_dict(plain_model.state_dict())
    if rank() == 0:
        optimizer.load_state_dict(plain.state_dict())
        assert_same_state(optimizer, plain)
    assert_same_state(train(model, optimizer)[1], train(expected, reference, 4)[1])
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", ["amsgrad", "no rule"])
@on_workers(2)
def test_rank_0s_state_is_adopted_with_its_hyperparameters(kind):
    expected, reference = train(*make(kind))
    model, inner = train(*make(kind), steps=2 + rank())
    reference.param_groups[0]["lr"] = 0.05
    if rank() == 0:
        inner.param_groups[0]["lr"] = 0.05
    with mock.patch.object(collectives, "_WINDOW_BYTES", 1000):
        optimizer = wrap(model, inner)
    assert_same_state(train(model, optimizer)[1], train(expected, reference)[1])


@on_workers(2)
def test_a_frozen_parameters_state_waits_until_it_is_trained():
    (expected, reference), (model, optimizer) = make(), wrapped()
    expected[0].bias.requires_grad_(True)
    train(expected, reference)
    model.load_state_dict(expected.state_dict())
    if rank() == 0:
        optimizer.load_state_dict(reference.state_dict())
    for trainable in (False, True):
        for module in (model, expected):
            module[0].bias.requires_grad_(trainable)
        assert_same_state(train(model, optimizer)[1], train(expected, reference)[1])


@on_workers(2)
def test_master_weights_resume_to_the_bit_and_are_ignored_by_torch():
    options = {"dtype": torch.bfloat16, "master_weights": True}
    model, optimizer = train(*wrapped(**options))
    saved = optimizer.state_dict()
    assert saved["master_weights"].keys() == {1, 3, 4}
    assert not torch.equal(saved["master_weights"][1], model[0].weight.float())
    assert torch.equal(saved["master_weights"][1].bfloat16(), model[0].weight)

    twin, resumed = wrapped(**options)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    ours, theirs = train(twin, resumed)[1].state_dict(), train(model, optimizer)[1].state_dict()
    assert bits(ours["master_weights"].values()) == bits(theirs["master_weights"].values())

    _, plain = make()
    plain.load_state_dict(saved)
    assert_close(plain.state_dict()["state"], saved["state"])


@on_workers(2)
def test_one_rank_saves_after_the_other_has_left():
    _, optimizer = train(*wrapped())
    if rank() == 0:
        optimizer.store.close()
    dist.barrier()
    if rank() == 1:
        assert_same_state(optimizer, train(*make())[1])


DAMAGE = {
    "no groups": (lambda saved: saved.pop("param_groups"), '"state" and "param_groups"'),
    "group size": (lambda saved: saved["param_groups"][0]["params"].pop(), r"\[4\] param.*\[5\]"),
    "option": (lambda saved: saved["param_groups"][0].pop("betas"), 'no "betas"'),
    "shape": (lambda saved: saved["state"][4].update(exp_avg=torch.ones(3)), r"1.bias.*\[3\]"),
    "not a tensor": (lambda saved: saved["state"][4].update(exp_avg=[1, 2]), "not a tensor"),
    "missing": (lambda saved: saved["state"][4].pop("exp_avg_sq"), 'no "exp_avg_sq"'),
    "step": (lambda saved: saved["state"][4].update(step=-1), "not a count"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@on_workers(1)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(damage):
    model, optimizer = train(*wrapped())
    saved = train(*make(), steps=1)[1].state_dict()
    saved["param_groups"][0]["lr"] = 0.5
    cause, message = DAMAGE[damage]
    cause(saved)
    with refused("invalid_argument", message):
        optimizer.load_state_dict(saved)
    assert_same_state(train(model, optimizer)[1], train(*make(), steps=4)[1])


@on_workers(2)
def test_different_loads_are_refused_until_they_agree():
    model, optimizer = wrapped()
    optimizer.load_state_dict(train(*make(), steps=1 + rank())[1].state_dict())
    with refused("failed_precondition", "ranks 0 and 1 have loaded.*same state on every rank"):
        optimizer.step()
    optimizer.load_state_dict(make()[1].state_dict())
    assert_same_state(train(model, optimizer)[1], train(*make())[1])
    assert_ranks_agree(model.parameters())


@pytest.mark.parametrize("kind", ["amsgrad", "no rule"])
@on_workers(2)
def test_a_load_on_rank_1_alone_reaches_all(kind):
    (expected, reference), (model, optimizer) = train(*make(kind)), wrapped(kind)
    model.load_state_dict(expected.state_dict())
    if rank() == 1:
        optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    assert_same_state(train(model, optimizer)[1], train(expected, reference)[1])


@on_workers(2)
def test_the_wrapped_optimizer_has_the_state_and_outlives_its_wrapper():
    model, inner = make()
    wrap(model, inner)
    gc.collect()
    reference = train(*make())[1]
    assert_same_state(train(model, inner)[1], reference)
    for twin in (copy.deepcopy(inner), pickle.loads(pickle.dumps(inner))):
        assert_same_state(twin, reference)


@on_workers(2)
def test_reading_state_keeps_no_copy_and_writes_nothing_back():
    model, optimizer = train(*wrapped())
    state = optimizer.state[model[0].weight]
    with mock.patch.object(optimizer.store, "_write", side_effect=AssertionError):
        memory = weakref.ref(state["exp_avg"][0].untyped_storage())
        assert state["exp_avg_sq"].sum() > 0
        assert state["exp_avg_sq"]._dense is None
        train(model, optimizer)
    assert memory() is None


@on_workers(2)
def test_a_state_dict_outlives_the_store_and_a_later_one_says_why_it_cannot():
    _, optimizer = train(*wrapped())
    kept = optimizer.state_dict()
    optimizer.store.close()
    assert_close(kept["state"], train(*make())[1].state_dict()["state"])
    with refused("failed_precondition", "closed"):
        pickle.dumps(optimizer.state_dict())


@on_workers(2)
def test_an_edit_of_a_master_weight_counts():
    model, optimizer = train(*wrapped("SGD", torch.bfloat16, master_weights=True))
    master = optimizer.state_dict()["master_weights"][1]
    master.copy_(model[0].weight.detach().float() * (1 + 2**-12))
    expected = master.clone()
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer)
    assert torch.equal(master, expected)
    assert not torch.equal(master, model[0].weight.float())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam])
@on_workers(1)
def test_hooks_run_once(kind):
    model, calls = net(), []
    inner = kind(model.parameters())
    optimizer = wrap(model, inner)
    names = [
        f"{call}_{when}"
        for call in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for name in names:
        getattr(inner, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    loss_of(model).backward()
    optimizer.step()
    inner.load_state_dict(optimizer.state_dict())
    assert calls == names
