"""A steady step does no work per parameter in Python, and still sees every change."""

import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import gradkv
from support.torch_training import loss_of, normalized_net, refused, wrap
from support.torch_workers import on_workers, rank


class Idle(torch.optim.SGD):
    """The store has no rule for it, and its own step runs no lines."""

    def step(self, closure=None):
        pass


def count_lines(work):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    before = sys.gettrace()
    gc.disable()  # Finalizers would count.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        gc.enable()
    return lines


def lines_of_a_step(layers, backend, kind=torch.optim.AdamW, **options):
    model = nn.ModuleList(nn.Conv2d(2, 2, 2) for _ in range(layers))
    model.to(memory_format=torch.channels_last)
    for layer in model:
        layer.register_buffer("count", torch.zeros(1))
    store = gradkv.create(backend, devices=[f"emu:{rank()}"] if backend == "device" else None)
    optimizer = wrap(model, kind(model.parameters()), store, **options)
    loss = sum(parameter.sum() for parameter in model.parameters())

    def step():
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()

    for _ in range(3):  # The first two learn the order of the buckets.
        step()
    return count_lines(step)


MODES = {
    "default": {},
    "clipped": {"max_grad_norm": 1.0},
    "averaged": {"average_grads": True, "max_grad_norm": 1.0},
    "no rule": {"kind": Idle, "max_grad_norm": 1.0},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(2)
def test_a_step_runs_as_many_lines_for_300_parameters_as_for_10(backend, mode):
    few, many = (lines_of_a_step(layers, backend, **MODES[mode]) for layers in (5, 150))
    assert abs(few - many) < 30  # A few depend on how soon a round ends.


def lines_of_adding_a_group(layers):
    model = nn.ModuleList([nn.Linear(2, 2)])
    optimizer = wrap(model)

    def add():
        model.append(nn.Linear(2, 2))
        optimizer.add_param_group({"params": model[-1].parameters()})

    for _ in range(layers):
        add()
    with mock.patch.object(torch.optim.SGD, "add_param_group", add_unchecked):
        return min(count_lines(add) for _ in range(3))  # Now and then a table doubles.


def add_unchecked(optimizer, group):
    """torch.optim's own walks all of the groups."""
    optimizer.param_groups.append({"params": list(group["params"])})


@on_workers(2)
def test_adding_a_group_runs_as_many_lines_after_200_as_after_8():
    assert lines_of_adding_a_group(200) == lines_of_adding_a_group(8)


def replace_layer(model):
    model[0] = nn.Linear(6, 8)


def reshape(model):
    model.zero_grad()
    model[0].weight.data = model[0].weight.data.view(6, 8)


CHANGES = {
    "a layer": (replace_layer, "invalid_argument", 'no longer holds.*"0.weight"'),
    "a parameter": (
        lambda model: setattr(model[3], "bias", nn.Parameter(model[3].bias.detach())),
        "invalid_argument",
        'no longer holds.*"3.bias"',
    ),
    "a shape": (reshape, "failed_precondition", '"0.weight" has changed its dtype or shape'),
}


@pytest.mark.parametrize("change", CHANGES)
@on_workers(1)
def test_a_change_after_many_steps_is_seen(change):
    model = normalized_net()
    optimizer = wrap(model)
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
    cause, code, message = CHANGES[change]
    cause(model)
    with refused(code, message):
        optimizer.step()


@on_workers(2)
def test_a_buffer_that_is_replaced_or_added_is_broadcast():
    model = normalized_net()
    optimizer = wrap(model)
    optimizer.step()
    model[1].running_mean = torch.full([8], 3.0 + rank())
    model[0].register_buffer("late", torch.full([2, 3], 5.0 + rank()).t())
    optimizer.step()
    assert (model[1].running_mean.unique().item(), model[0].late.unique().item()) == (3, 5)


@pytest.mark.parametrize("mode", MODES)
@on_workers(2)
def test_no_cycle_keeps_the_model_or_the_store_alive(mode):
    options = dict(MODES[mode])
    model = normalized_net()
    inner = options.pop("kind", torch.optim.AdamW)(model.parameters())
    optimizer = wrap(model, inner, **options)
    gc.disable()
    try:
        with optimizer.join():
            loss_of(model).backward()
            optimizer.step()
        references = [weakref.ref(each) for each in (model, model[0].weight, optimizer.store)]
        del optimizer, model, inner
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
