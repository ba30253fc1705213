"""What join() does beyond DistributedDataParallel's, where a finished rank takes no steps."""

import copy

import pytest
import torch
from torch import nn

import gradkv.torch
from support.torch_training import (
    assert_close,
    assert_ranks_agree,
    loss_of,
    net,
    refused,
    sgd,
    wrap,
)
from support.torch_workers import on_workers, rank, world_size

BATCHES = [1, 4, 2]  # By rank.


def loss_on(model, worker, step):
    ids = torch.tensor([worker, step, 5])
    return (model.head(model.table(ids)) - worker).square().mean()


def accumulate_all(model, step):
    """The reference: one process has the batches of all the ranks that are left."""
    model.zero_grad()
    for worker in range(world_size()):
        if step < BATCHES[worker]:
            (loss_on(model, worker, step) / world_size()).backward()


def make_model():
    torch.manual_seed(0)
    return nn.ModuleDict({"table": nn.Embedding(6, 6, sparse=True), "head": net()})


@pytest.mark.parametrize("average_grads", [False, True])
@on_workers(3)
def test_a_finished_rank_follows_two_optimizers_a_schedule_and_edits(average_grads):
    def optimizers_of(model):
        table = torch.optim.SparseAdam(model.table.parameters(), lr=0.1, eps=1e-3)
        return table, sgd(model.head.parameters())

    def finish_step(model, optimizers):
        nn.utils.clip_grad_norm_(model.head.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        model.head[0].weight.detach().mul_(0.9)

    model = make_model()
    expected = copy.deepcopy(model)
    references = optimizers_of(expected)
    first, second = (wrap(model, o, average_grads=average_grads) for o in optimizers_of(model))
    for _ in range(2):
        for step in range(max(BATCHES)):
            accumulate_all(expected, step)
            finish_step(expected, references)
        with first.join(), second.join():
            for step in range(BATCHES[rank()]):
                model.zero_grad()
                loss_on(model, rank(), step).backward()
                finish_step(model, (first, second))
    assert_close(model.state_dict(), expected.state_dict())
    assert_ranks_agree(model.parameters())


@on_workers(3)
def test_a_finished_rank_pushes_no_rows_of_a_table():
    expected, model = make_model(), make_model()
    model.table = gradkv.torch.Embedding(6, 6)
    model.load_state_dict(expected.state_dict())
    reference = torch.optim.SGD(expected.parameters(), lr=0.1)
    optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(max(BATCHES)):
        accumulate_all(expected, step)
        reference.step()
    with optimizer.join():
        for step in range(BATCHES[rank()]):
            optimizer.zero_grad()
            loss_on(model, rank(), step).backward()
            optimizer.step()
    assert_close(model.state_dict(), expected.state_dict())


@on_workers(2)
def test_active_ranks_that_do_different_things_are_refused():
    model = net()
    optimizer = wrap(model)
    message = r"rank 0 is in step\(\).*rank 1 in backward\(\)"
    with refused("failed_precondition", message), optimizer.join():
        optimizer.step() if rank() == 0 else loss_of(model).backward()
