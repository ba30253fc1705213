"""Recipes about the job as a whole: its data, its processes and its process group."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from recipes.book import recipe, refused
from recipes.parts import (
    backward,
    device_type,
    gentle_sgd,
    nadam,
    same_on_every_rank,
    step_with_max_grad_norm,
    steps,
    wide_net,
)
from support.torch_training import Centered, adamw, loss_of, net
from support.torch_workers import rank, world_size


def train_on(job, batches):
    for batch in batches:
        job.optimizer.zero_grad()
        job.forward(batch).square().mean().backward()
        job.optimizer.step()


def shared_data():
    return same_on_every_rank(24, 6)


@recipe("With or without a process group")
def without_a_process_group(way):
    job = way.start(net())
    assert dist.is_initialized() == way.is_ddp
    data = shared_data()
    sampler = DistributedSampler(data, world_size(), rank(), shuffle=False)
    train_on(job, DataLoader(data, 4, sampler=sampler))


@recipe("With or without a process group", process_group=True)
def with_a_process_group(way):
    job = way.start(Centered())
    data = shared_data()
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
        job.optimizer.zero_grad()
        loss = job.forward(batch).square().mean()
        loss.backward()
        dist.all_reduce(total := loss.detach().clone())
        job.optimizer.step()
        way.note(total)


class Scribbler(Dataset):
    """Writes over the weights and gradients of the forked process that reads it."""

    def __init__(self, model):
        self._model = model
        self._data = torch.randn(15, 6)

    def __len__(self):
        return len(self._data)

    def __getitem__(self, index):
        for parameter in self._model.parameters():
            parameter.data.add_(1)
            parameter.grad.zero_()
        return self._data[index]


# https://github.com/horovod/horovod/issues/2898
@recipe("Forked `DataLoader` workers", workers=2)
def forked_data_loader(way):
    job = way.start(net())
    job.step()
    train_on(
        job, DataLoader(Scribbler(job.model), 5, num_workers=2, multiprocessing_context="fork")
    )
    job.step()


@recipe("Uneven inputs under `join()`", alone=False)
def rank_0_has_most_batches(way):
    job = way.start(Centered(), adamw)
    with job.join():
        steps(job, [5, 2, 3][rank()])


@recipe("Uneven inputs under `join()`", alone=False, state=False)
def rank_0_has_fewest_batches(way):
    """Under DDP a rank that has joined takes no steps, so only a stateless optimizer can go on."""
    job = way.start(Centered(), lambda p: torch.optim.SGD(p, lr=0.1, weight_decay=0.1))
    for _ in range(2):
        with job.join():
            steps(job, 2 * rank())
    job.step()


@recipe("Uneven inputs under `join()`", alone=False)
def join_with_a_schedule_and_clipping(way):
    job = way.start(net(), adamw, max_grad_norm=0.5)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(job.optimizer, 0.1, total_steps=6)
    with job.join():
        for _ in range([4, 1, 2][rank()]):
            job.optimizer.zero_grad()
            backward(job)
            step_with_max_grad_norm(way, job, 0.5)
            scheduler.step()


@recipe("Uneven inputs under `join()`", workers=2, eager=True)
def wide_join_with_accumulation(way):
    job = way.start(wide_net(), gentle_sgd)
    with job.join():
        for _ in range(3 - 2 * rank()):
            job.optimizer.zero_grad()
            with job.no_sync():
                backward(job)
            backward(job)
            job.optimizer.step()


@recipe("Uneven inputs under `join()`", workers=2, cases=["0", "1"], state=False)
def weights_are_clamped_through_data_while_one_rank_goes_on(way, case):
    job = way.start(net())
    with job.join():
        for _ in range(4 if rank() == int(case) else 1):
            job.step()
            for parameter in job.model.parameters():
                parameter.data.clamp_(-0.1, 0.1)


@recipe("`GradScaler` over several `join()` blocks", refused("the same scaler state"), workers=2)
def a_finished_rank_misses_a_new_scale(way):
    job = way.start(net())
    scaler = torch.amp.GradScaler(device_type(), growth_interval=2)
    for _ in range(2):
        with job.join():
            for _ in range(1 + rank()):
                job.optimizer.zero_grad()
                scaler.scale(loss_of(job.forward)).backward()
                scaler.step(job.optimizer)
                scaler.update()


@recipe("Uneven inputs under `join()`", cases=["assigned", "replicated"], workers=2)
def join_with_a_closure_and_no_rule(way, case):
    job = way.start(net(), nadam, shard_optimizer=case == "assigned")
    with job.join():
        for _ in range(3 - 2 * rank()):
            job.optimizer.step(lambda: (job.optimizer.zero_grad(), backward(job)))


@recipe("Uneven inputs without `join()`", refused("join()"))
def rank_1_stops_early(way):
    steps(way.start(net()), 1 if rank() == 1 else 2)


@recipe("One rank skips a step", refused("share the decision"))
def rank_1_skips_a_step(way):
    job = way.start(net())
    for step in range(3):
        job.optimizer.zero_grad()
        backward(job)
        if (step, rank()) != (1, 1):
            job.optimizer.step()


@recipe(
    "A model inside DDP",
    refused("Remove that wrapper"),
    cases=["before wrapping", "after wrapping"],
    process_group=True,
)
def inside_ddp(way, case):
    if case == "before wrapping":
        job = way.start(DistributedDataParallel(net()))
    else:
        job = way.start(net())
        job.forward = DistributedDataParallel(job.model)
    job.step()
