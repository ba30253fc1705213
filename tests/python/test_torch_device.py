"""DistributedOptimizer on the `device` backend, with one emulated device for each worker."""

from unittest import mock

import pytest
import torch
from test_torch_rules import Vectors, optimizer_factory, train
from torch import nn

import gradkv
from support.torch_training import (
    Centered,
    Heads,
    adamw,
    assert_trains_as_ddp,
    bits,
    four_steps,
    loss_of,
    net,
    refused,
    wrap,
)
from support.torch_workers import on_workers, rank


def emulated(backend="device"):
    return gradkv.create(backend, devices=[f"emu:{rank()}"], timeout=30)


class Elsewhere(nn.Parameter):
    """Says that it is on the device in `claim`, for the checks that go by that alone."""

    @property
    def device(self):
        return torch.device(self.claim)


def model_on(*devices):
    model = nn.ParameterList(Elsewhere(torch.zeros(2)) for _ in devices)
    for parameter, device in zip(model, devices, strict=True):
        parameter.claim = device
    return model


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW", "Adagrad"])
@on_workers(1, 2, 3)
def test_rule_gives_ddps_weights(name):
    job = assert_trains_as_ddp(train, Vectors, optimizer_factory(name, {}), store=emulated())
    assert [usage["place"] for usage in job.optimizer.store.memory()] == [f"emu:{rank()}"]


@on_workers(1, 2, 3)
def test_buffers_and_edited_weights():
    def loop(job):
        four_steps(job)
        job.model.net[0].weight.detach().clamp_(-0.1, 0.1)
        job.step()

    assert_trains_as_ddp(loop, Centered, store=emulated())


@on_workers(1, 2, 3)
def test_unused_parameters_count_as_zero_or_are_left_alone():
    def loop(job):
        for head in [rank(), 0, 1 + rank() % 2, 0]:
            job.optimizer.zero_grad()
            loss_of(lambda x, head=head: job.forward(x, head)).backward()
            job.optimizer.step()

    assert_trains_as_ddp(loop, Heads, adamw, unused=True, store=emulated())


@on_workers(2)
def test_auto_takes_the_devices_if_all_groups_fit():
    def make_optimizer(p):
        return adamw([{"params": p[:1], "lr": 0.05}, {"params": p[1:]}])

    store = emulated("auto")
    assert_trains_as_ddp(make_optimizer=make_optimizer, store=store)
    assert store.type == "device"


@on_workers(2)
def test_auto_counts_a_later_group_that_does_not_fit():
    model = Vectors([10, 500_000])
    store = gradkv.create("auto", devices=[f"emu:{rank()}"], timeout=30, memory_limit="2900KiB")
    wrap(model, torch.optim.SGD([{"params": [v]} for v in model.vectors]), store)
    assert store.type == "local"


@on_workers(2)
def test_wrapping_takes_all_that_the_owners_will_hold():
    model = Vectors([500_000])
    optimizer = wrap(model, adamw(model.parameters()), emulated())

    def held():
        (usage,) = optimizer.store.memory()
        return usage["total"] - usage["cached"]

    before = held()
    assert before == pytest.approx(500_000 * 12 / 2, rel=0.01)
    model.vectors[0].sum().backward()
    optimizer.step()
    assert held() == before


@on_workers(2)
def test_a_rank_with_no_room_for_the_average_fails_all_at_wrapping():
    limit = "1MiB" if rank() == 1 else None  # Its half of the average takes two.
    store = gradkv.create("device", devices=[f"emu:{rank()}"], timeout=30, memory_limit=limit)
    model = Vectors([1_000_000])
    with refused("resource_exhausted", "emu:1"):
        wrap(model, torch.optim.SGD(model.parameters()), store)


@pytest.mark.parametrize("name", ["device", "NCCL", "local_allreduce_device"])
@on_workers(1)
def test_by_name_it_asks_for_the_parameters_gpu_alone(name):
    model = model_on("cuda:3", "cuda:3", "cpu")
    model[2].requires_grad_(False)
    with mock.patch("gradkv.create", side_effect=LookupError) as create, pytest.raises(LookupError):
        wrap(model, store=name)
    create.assert_called_once_with(name, devices=["cuda:3"])


@pytest.mark.parametrize("devices", [["cpu"], ["cpu", "cuda:0"], ["cuda:0", "cuda:1"]], ids=str)
@on_workers(1)
def test_by_name_it_refuses_a_model_that_is_not_on_one_gpu(devices):
    with refused("invalid_argument", f'are on {" and ".join(devices)}. Move.*store="local"'):
        wrap(model_on(*devices), store="device")


@pytest.mark.parametrize("backend", ["device", "auto"])
@on_workers(1, 2)
def test_several_devices_for_one_replica_are_refused(backend):
    store = gradkv.create(backend, devices=["emu:0", "emu:1"], timeout=30)
    with store, refused("invalid_argument", "emu:0, emu:1.*one worker for each GPU"):
        wrap(net(), store=store)


@on_workers(2)
def test_a_parameter_that_has_moved_is_refused_on_all_ranks():
    model = model_on("cpu")
    optimizer = wrap(model, store=emulated())
    model[0].sum().backward()
    before = bits(model)
    expected = ("aborted", "rank 1 refused")
    if rank() == 1:
        model[0].claim = "cuda:1"
        expected = ("failed_precondition", '"0" is on cuda:1.*Move it there')
    with refused(*expected):
        optimizer.step()
    assert bits(model) == before
