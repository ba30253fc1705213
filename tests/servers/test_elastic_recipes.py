"""Loops that change as they go, with a worker that comes back, against the same loop alone.

All ranks have the same batch, so the weights do not depend on when it joins.
"""

import multiprocessing
import time
import uuid

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import gradkv
import gradkv.torch
from support.processes import HANG_TIMEOUT_S
from support.servers import addresses

LOST_AT = 9


def backward(model, scale=lambda loss: loss):
    model.zero_grad()
    scale(model(torch.ones(2)).square().sum()).backward()


def scheduled(model, wrap, share=True):
    optimizer = wrap(optim.SGD(model.parameters(), 0.05, momentum=0.5), model)
    stages = [schedules.LinearLR(optimizer), schedules.StepLR(optimizer, 1, 0.9)]
    schedule = schedules.SequentialLR(optimizer, stages, [3])
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=8, enabled=share)
    if share and hasattr(optimizer, "share_with_joiners"):
        optimizer.share_with_joiners(schedule, scaler)

    def step(_):
        backward(model, scaler.scale)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()

    return [optimizer], step


def unshared(model, wrap):
    return scheduled(model, wrap, share=False)


def growing(model, wrap):
    model[0].requires_grad_(False)
    optimizer = wrap(optim.AdamW([*model[0].parameters(), *model[2].parameters()]), model)

    def step(number):
        if number == 3:
            model[0].requires_grad_(True)
        if number == 5:
            optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.01})
        backward(model)
        optimizer.step()

    return [optimizer], step


def two_rates(model, wrap):
    slow, fast = (wrap(optim.SGD(each.parameters(), 0.02), model) for each in (model[0], model[1:]))

    def step(number):
        backward(model)
        fast.step()
        if number % 4 == 3:
            slow.step()

    return [fast], step


def accumulating(model, wrap):
    """The slow one's gradient is never zeroed, so it has one whenever the joiner comes."""
    slow, fast = (
        wrap(optim.SGD(each.parameters(), 0.002), model) for each in (model[0], model[1:])
    )

    def step(number):
        fast.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        fast.step()
        if number % 2:
            slow.step()

    return [fast], step


def in_turn(model, wrap):
    optimizers = [wrap(optim.SGD(each.parameters(), 0.02), each) for each in model[:2]]

    def step(number):
        backward(model[number >= 2])
        optimizers[number >= 2].step()

    return optimizers, step


def make():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(2, 2) for _ in range(3)])


def work(recipe, options, is_first, end, results):
    with gradkv.create("distributed", **options) as store:
        model = make()
        try:
            counted, step = recipe(model, lambda *a: gradkv.torch.DistributedOptimizer(*a, store))
            number = sum(each.step_number for each in counted)
            end.value = end.value if is_first else number + 4
            while number < end.value:
                if is_first and store.rank == 0 and number == LOST_AT:
                    return store._abandon()
                step(number)
                number += 1
                time.sleep(0.02 * (len(store.members) == 1))
            weights = [each.tolist() for each in model.parameters()]
            results.put((store.rank, (store.members, weights)))
        except gradkv.Error as error:
            results.put((store.rank, str(error)))


def run(recipe, server):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "gradkv.torch"])
    options = {"servers": addresses([server]), "job": uuid.uuid4().hex, "name": "store"}
    options |= {"world_size": 2, "min_workers": 1, "timeout": HANG_TIMEOUT_S}
    end, results = context.Value("q", 1000), context.Queue()
    workers = [
        context.Process(target=work, args=(recipe, options | {"rank": r}, is_first, end, results))
        for r, is_first in [(0, True), (1, True), (0, False)]
    ]
    try:
        workers[0].start(), workers[1].start()
        workers[0].join(HANG_TIMEOUT_S)
        workers[2].start()
        outcomes = dict(results.get(timeout=HANG_TIMEOUT_S) for _ in range(2))
    finally:
        for worker in [each for each in workers if each.pid]:
            worker.kill(), worker.join()

    _, step = recipe(model := make(), lambda optimizer, _: optimizer)
    for number in range(end.value):
        step(number)
    return outcomes, [each.detach() for each in model.parameters()]


@pytest.mark.parametrize("recipe", [scheduled, growing, two_rates, accumulating, in_turn])
def test_a_joiner_takes_up_the_loop_where_it_stands(recipe, start_server):
    outcomes, expected = run(recipe, start_server())
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == [0, 1], outcomes
    torch.testing.assert_close(list(map(torch.tensor, outcomes[0][1])), expected)


def test_a_joiner_whose_schedule_is_behind_fails_alone(start_server):
    outcomes, expected = run(unshared, start_server())
    assert "share_with_joiners" in outcomes[0]
    assert outcomes[1][0] == [1], outcomes
    torch.testing.assert_close(list(map(torch.tensor, outcomes[1][1])), expected)
