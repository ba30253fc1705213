"""What wrapping an optimizer does to the model and the store, and what dropping it undoes."""

import copy
import io
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradkv
from gradkv.torch import DistributedOptimizer
from gradkv.torch._sync.reducer import BUCKET_BYTES
from support.torch_training import (
    Centered,
    Job,
    adamw,
    assert_close,
    assert_ranks_agree,
    assert_trains_as_ddp,
    bits,
    four_steps,
    loss_of,
    net,
    normalized_net,
    sgd,
    wrap,
)
from support.torch_workers import on_workers, rank, world_size


def step_on_the_mean(model, optimizer):
    """The reference for what DistributedDataParallel cannot do itself."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)
            parameter.grad /= world_size()
    optimizer.step()


@on_workers(1, 2, 3)
def test_training_starts_from_rank_0s_weights_and_buffers():
    torch.manual_seed(0)
    expected = Centered()
    torch.manual_seed(rank())
    model = Centered()
    model.net[0].weight.requires_grad_(False)
    wrap(model, sgd(model.net[3].parameters()))
    assert bits(model.state_dict().values()) == bits(expected.state_dict().values())


@on_workers(2, process_group=False)
def test_no_process_group_is_needed():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 10 + rank())
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.5), model)
    model(torch.tensor([2.0 + 4 * rank()])).backward()
    optimizer.step()
    assert model.weight.item() == 10 - 0.5 * (2 + 6) / 2
    assert (optimizer.store.rank, optimizer.store.num_workers) == (rank(), 2)
    assert not dist.is_initialized()


@on_workers(2)
def test_a_layer_added_later_starts_from_rank_0s_weights():
    torch.manual_seed(rank())
    model = net()
    optimizer = wrap(model)
    model.append(nn.Linear(3, 3))
    optimizer.add_param_group({"params": model[-1].parameters()})
    assert_ranks_agree(model.parameters())
    before = bits(model[-1].parameters())
    loss_of(model).backward()
    optimizer.step()
    assert bits(model[-1].parameters()) != before
    assert_ranks_agree(model.parameters())


@on_workers(2)
def test_gradients_that_no_pass_has_averaged_are_averaged_by_the_step():
    def loop(job):
        job.step()
        job.optimizer.zero_grad()
        if job.is_ddp:
            ((rank() == 0) * loss_of(job.forward)).backward()
        elif rank() == 0:
            with job.no_sync():
                loss_of(job.forward).backward()
        job.optimizer.step()

    assert_trains_as_ddp(loop)


@on_workers(2)
def test_an_option_that_the_store_does_not_know_leaves_the_step_to_the_optimizer():
    def make_optimizer(parameters):
        optimizer = sgd(parameters)
        optimizer.defaults["cautious"] = True
        return optimizer

    job = assert_trains_as_ddp(make_optimizer=make_optimizer)
    assert job.optimizer.store.memory()[0]["optimizer_state"] == 0


@on_workers(1, 2, 3)
def test_frozen_parameters_stay_put_and_take_no_memory():
    def make_model():
        model = net()
        model[0].requires_grad_(False)
        model.table = nn.Parameter(torch.randn(100_000, dtype=torch.float64), requires_grad=False)
        model.counts = nn.Parameter(torch.randint(9, [3]), requires_grad=False)
        return model

    job = assert_trains_as_ddp(make_model=make_model)
    assert job.optimizer.store.memory()[0]["weights"] < 100_000


@on_workers(2)
def test_two_optimizers_share_a_model_and_a_store():
    torch.manual_seed(0)
    model = nn.ModuleDict({"generator": nn.Linear(6, 6), "critic": net()})
    expected = copy.deepcopy(model)
    store = gradkv.create("local")
    store.init("own key", torch.zeros(1))
    store.set_optimizer(gradkv.SGD(lr=1))
    makers = {"generator": adamw, "critic": sgd}
    optimizers = {
        part: DistributedOptimizer(make(model[part].parameters()), model, store)
        for part, make in makers.items()
    }
    references = {part: make(expected[part].parameters()) for part, make in makers.items()}
    torch.manual_seed(1 + rank())
    for part, sign in [("critic", 1), ("generator", -1)] * 3:
        batch = torch.randn(5, 6)
        for module in (model, expected):
            module[part].zero_grad()  # The other part's gradients are thrown away later.
            (sign * module.critic(module.generator(batch)).mean()).backward()
        optimizers[part].step()
        step_on_the_mean(expected[part], references[part])
    assert_close(model.state_dict(), expected.state_dict())
    assert_ranks_agree(model.parameters())

    value = torch.ones(1)
    store.pushpull("own key", value)
    assert value.item() == -2


@on_workers(2)
def test_a_new_optimizer_may_replace_the_old_one_at_any_moment():
    def loop(job):
        four_steps(job)
        old, job.optimizer = job.optimizer, adamw(job.model.parameters())
        if isinstance(old, DistributedOptimizer):
            job.optimizer = wrap(job.model, job.optimizer)
        job.no_sync = None
        job.optimizer.zero_grad()
        loss_of(job.forward).backward()
        del old
        job.optimizer.step()

    assert_trains_as_ddp(loop, Centered)


@on_workers(2)
def test_a_model_is_averaged_after_its_optimizer_has_gone():
    torch.manual_seed(rank())
    model = normalized_net()
    expected = DistributedDataParallel(copy.deepcopy(model))
    gone = weakref.ref(wrap(nn.ModuleList([model]))._replica)
    assert gone() is None
    for forward in (model, expected):
        torch.manual_seed(rank())
        four_steps(Job(forward, forward, adamw(forward.parameters()), None, None))
    assert_close(list(model.parameters()), list(expected.parameters()))


@on_workers(2)
def test_an_optimizer_that_was_replaced_goes_with_its_store():
    model = net()
    store = weakref.ref(wrap(model).store)
    assert store() is not None
    wrap(model)
    assert store() is None


@on_workers(2)
def test_the_older_optimizer_averages_again_once_the_newer_is_closed():
    def loop(job):
        if not job.is_ddp:
            wrap(job.model).close()
        for _ in range(2):
            job.optimizer.zero_grad()
            loss_of(job.forward).backward()
            nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
            job.optimizer.step()

    assert_trains_as_ddp(loop)


@pytest.mark.parametrize("closed", ["optimizer", "store"])
@on_workers(2)
def test_gradients_outlive_a_close_and_follow_a_conversion(closed):
    model = nn.Linear(2, 1)
    optimizer = wrap(model)
    model(torch.full([2], 1.0 + rank())).backward()
    (optimizer if closed == "optimizer" else optimizer.store).close()
    model(torch.ones(2)).backward()
    assert model.double().weight.grad.tolist() == [[2.5, 2.5]]
    assert model.bias.grad.dtype == torch.float64


@on_workers(2)
def test_a_model_in_training_can_be_copied_and_saved():
    job = assert_trains_as_ddp(make_model=normalized_net)
    file = io.BytesIO()
    torch.save(job.model, file)
    file.seek(0)
    job.optimizer.store.close()
    for twin in (copy.deepcopy(job.model), torch.load(file, weights_only=False)):
        assert bits(twin.state_dict().values()) == bits(job.model.state_dict().values())
        four_steps(Job(twin, twin, sgd(twin.parameters()), None, None))


@on_workers(2)
def test_copies_and_pickles_of_the_model_need_no_gradkv():
    model = normalized_net()
    model.register_forward_pre_hook(print)
    optimizer = wrap(model)
    model.no_sync = optimizer.no_sync
    with optimizer.join():
        torch.save(model, file := io.BytesIO())
        copied = copy.deepcopy(model)
    assert b"gradkv" not in file.getvalue()
    for twin in (copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert print in twin._forward_pre_hooks.values()
        with twin.no_sync():
            loss_of(twin).backward()
    assert list(model._forward_pre_hooks.values()) == [print]


@on_workers(2)
def test_a_model_with_buffers_is_one_graph():
    model, batch = normalized_net(), torch.randn(5, 6)
    optimizer = wrap(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(batch), model(batch))
    optimizer.close()


@on_workers(2)
def test_a_closed_optimizer_leaves_the_model_alone_and_keeps_its_state():
    model = normalized_net()
    optimizer = wrap(model)
    loss_of(model).backward()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.close()
    if rank() == 0:  # It would wait for rank 1 if a hook were left.
        loss_of(model).backward()
    assert_close(optimizer.state_dict()["state"], before)
    with pytest.raises(gradkv.Error, match=r"closed.*Wrap a new one"):
        optimizer.step()


@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(2)
@mock.patch.dict(BUCKET_BYTES, local=1, device=1)
def test_backward_may_reach_two_optimizers_in_either_order(backend):
    torch.manual_seed(0)
    parts = nn.ModuleList([net(), net()])
    expected = copy.deepcopy(parts)
    devices = [f"emu:{rank()}"] if backend == "device" else None
    optimizers = [wrap(part, store=gradkv.create(backend, devices=devices)) for part in parts]
    batch = torch.randn(5, 6) + rank()
    for model in (parts, expected):
        (model[rank()](batch).sum() + model[1 - rank()](batch).sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    step_on_the_mean(expected, sgd(expected.parameters()))
    assert_close(parts.state_dict(), expected.state_dict())


@on_workers(1, 2)
def test_a_retained_graph_notices_the_step():
    model = net()
    optimizer = wrap(model)
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_workers(1, 2)
def test_backward_may_create_a_graph():
    model, expected = net(), net()
    optimizer = wrap(model)
    expected.load_state_dict(model.state_dict())
    batch = torch.randn(5, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About reference cycles.
        model(batch).square().mean().backward(create_graph=True)
    assert model[0].weight.grad.grad_fn is not None
    expected(batch).square().mean().backward()
    optimizer.step()
    step_on_the_mean(expected, sgd(expected.parameters()))
    assert_close(model.state_dict(), expected.state_dict())


@on_workers(2)
def test_step_hooks_run_once_on_either_optimizer():
    calls = []
    model = net()
    inner = sgd(model.parameters())
    inner.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer = wrap(model, inner)
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step()
    assert calls == ["before", "after"]


def test_a_grad_scaler_unscales_for_a_fused_optimizer_that_has_been_wrapped():
    def train(wraps):
        torch.manual_seed(0)
        model, scaler = nn.Linear(3, 2), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        if wraps:
            gradkv.torch.DistributedOptimizer(optimizer, model)
        for factor in [1, float("inf"), 1]:
            optimizer.zero_grad()
            scaler.scale(factor * model(torch.ones(3)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict()

    torch.testing.assert_close(train(wraps=True), train(wraps=False))


@on_workers(1)
def test_a_lone_worker_may_clip_and_use_a_grad_scaler():
    def loop(job):
        scaler = torch.amp.GradScaler("cpu")
        for factor in [1, float("inf"), 1, 1]:
            job.optimizer.zero_grad()
            scaler.scale(factor * loss_of(job.forward)).backward()
            scaler.unscale_(job.optimizer)
            nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
            scaler.step(job.optimizer)
            scaler.update()

    assert_trains_as_ddp(loop)


@on_workers(2)
def test_float8_parameters_and_buffers_come_from_rank_0():
    def codes(rank):
        return torch.full([3], 1.0 + rank).to(torch.float8_e4m3fn)

    model = net()
    model.codes = nn.Parameter(codes(rank()), requires_grad=False)
    model.register_buffer("scales", codes(rank()))
    optimizer = wrap(model)
    assert model.codes.float().tolist() == [1, 1, 1]
    model.scales.copy_(codes(2 + rank()))
    loss_of(model).backward()
    optimizer.step()
    assert model.scales.float().tolist() == [3, 3, 3]
