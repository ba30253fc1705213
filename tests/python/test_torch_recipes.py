"""Ordinary training loops give DistributedDataParallel's weights and buffers."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_support import (
    Job,
    assert_close,
    assert_ranks_agree,
    assert_trains_as_ddp,
    bits,
    four_steps,
    loss_of,
    net,
    on_workers,
    rank,
    sgd,
    world_size,
    wrap,
)

import gradkv
from gradkv.torch import DistributedOptimizer


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, weight_decay=0.3)


def normalized_net():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class Centered(nn.Module):
    """Its buffer depends on the data and feeds training, so each broadcast shows in the weights."""

    def __init__(self):
        super().__init__()
        self.net = normalized_net()
        self.register_buffer("center", torch.randn(6))
        self.register_buffer("mask", torch.rand(3) < 0.7)

    def forward(self, x):
        if self.training:
            self.center.lerp_(x.mean(0), 0.5)
        return self.net(x - self.center) + self.mask


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(6, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(4))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x).tanh())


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


@on_workers(1, 2, 3)
def test_groups_keep_their_own_options():
    def make_optimizer(p):
        groups = [
            {"params": p[:1], "lr": 0.3},
            {"params": []},
            {"params": p[1:3], "momentum": 0, "weight_decay": 0.1},
            {"params": p[3:], "maximize": True},
        ]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9, nesterov=True)

    assert_trains_as_ddp(make_optimizer=make_optimizer)


@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
@on_workers(1, 2, 3)
def test_a_group_added_later_starts_its_own_step_count(name):
    def make_optimizer(parameters):
        options = {"initial_accumulator_value": 0.5, "lr_decay": 0.5} if name == "Adagrad" else {}
        return getattr(torch.optim, name)(parameters[:2], lr=0.02, eps=1e-3, **options)

    def loop(job):
        four_steps(job)
        job.optimizer.add_param_group({"params": job.model[2].parameters(), "lr": 0.05})
        four_steps(job)

    assert_trains_as_ddp(loop, make_optimizer=make_optimizer)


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


@pytest.mark.parametrize("built_on", ["optimizer", "inner"])
@on_workers(1, 2, 3)
def test_a_scheduler_changes_lr_and_betas(built_on):
    def loop(job):
        scheduler = lr_scheduler.OneCycleLR(getattr(job, built_on), 0.1, total_steps=7)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler.step")
            for _ in range(6):
                job.step()
                scheduler.step()

    assert_trains_as_ddp(loop, make_optimizer=adamw)


@on_workers(2)
def test_lr_may_be_a_tensor_changed_in_place():
    def loop(job):
        for _ in range(3):
            job.step()
            job.optimizer.param_groups[0]["lr"].mul_(0.5)

    assert_trains_as_ddp(loop, make_optimizer=lambda p: torch.optim.SGD(p, lr=torch.tensor(0.2)))


@on_workers(2)
def test_momentum_may_start_and_pause():
    def loop(job):
        for momentum in [0, 0.9, 0.9, 0, 0.5]:
            job.optimizer.param_groups[0].update(momentum=momentum, dampening=0.4)
            job.step()

    assert_trains_as_ddp(loop)


@pytest.mark.parametrize("no_sync", [False, True])
@on_workers(1, 2, 3)
def test_accumulation_with_buffers(no_sync):
    def loop(job):
        for _ in range(3):
            job.optimizer.zero_grad()
            for _ in range(2):
                if no_sync:
                    with job.no_sync():
                        loss_of(job.forward).backward()
                else:
                    loss_of(job.forward).backward()
            loss_of(job.forward).backward()
            job.optimizer.step()

    assert_trains_as_ddp(loop, Centered)


@on_workers(3)
def test_ranks_may_accumulate_different_numbers_of_batches():
    def loop(job):
        for _ in range(3):
            job.optimizer.zero_grad()
            with job.no_sync():
                for _ in range(rank()):
                    loss_of(job.forward).backward()
            loss_of(job.forward).backward()
            job.optimizer.step()

    assert_trains_as_ddp(loop, Centered)


@pytest.mark.parametrize("how", ["optimizer", "model", "in place", "data", "new zeros", "never"])
@on_workers(2)
def test_gradients_may_be_zeroed_in_any_way(how):
    def loop(job):
        for _ in range(3):
            loss_of(job.forward).backward()
            job.optimizer.step()
            if how == "optimizer":
                job.optimizer.zero_grad(set_to_none=False)
            elif how == "model":
                job.model.zero_grad()
            elif how == "in place":
                torch._foreach_zero_([p.grad for p in job.model.parameters()])
            for parameter in job.model.parameters():
                if how == "data":
                    parameter.grad.data.zero_()
                elif how == "new zeros":
                    parameter.grad = torch.zeros_like(parameter)

    assert_trains_as_ddp(loop)


@pytest.mark.parametrize("broadcast_buffers", [True, False])
@on_workers(1, 2, 3)
def test_buffers_follow_rank_0_unless_told_not_to(broadcast_buffers):
    assert_trains_as_ddp(make_model=Centered, broadcast_buffers=broadcast_buffers)


@on_workers(2)
def test_one_rank_may_evaluate_alone():
    def loop(job):
        for _ in range(3):
            job.step()
            if rank() == 0:
                job.model.eval()(torch.ones(2, 6))
                job.model.train()

    assert_trains_as_ddp(loop, Centered)


@on_workers(1, 2, 3)
def test_unused_parameters_count_as_zero_or_are_left_alone():
    def loop(job):
        for head in [rank(), 0, 1 + rank() % 2, 0]:  # Nobody uses the last head.
            job.optimizer.zero_grad()
            loss_of(lambda x, head=head: job.forward(x, head)).backward()
            job.optimizer.step()

    assert_trains_as_ddp(loop, Heads, adamw, unused=True)


@on_workers(2)
def test_a_rank_that_has_run_out_of_batches_adds_zeros():
    def loop(job):
        job.step()
        job.optimizer.zero_grad()
        if rank() == 0:
            loss_of(job.forward).backward()
        elif job.forward is not job.model:
            (0 * loss_of(job.forward)).backward()
        job.optimizer.step()

    assert_trains_as_ddp(loop, normalized_net)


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


@on_workers(1, 2, 3)
def test_parameters_may_be_unfrozen_and_frozen_again():
    torch.manual_seed(0)
    model = net()
    model[0].requires_grad_(False)
    expected = copy.deepcopy(model)
    optimizer, reference = wrap(model), sgd(expected.parameters())
    torch.manual_seed(1 + rank())
    for trainable in [False, True, True, False, True]:
        batch = torch.randn(5, 6)
        for module in (model, expected):
            module[0].requires_grad_(trainable)
            module.zero_grad()
            module(batch).square().mean().backward()
        optimizer.step()
        step_on_the_mean(expected, reference)
    assert_close(model.state_dict(), expected.state_dict())
    assert_ranks_agree(model.parameters())


@on_workers(1, 2, 3)
def test_tied_weights_take_one_update():
    def make_model():
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        model[2].weight = model[0].weight
        return model

    assert_trains_as_ddp(make_model=make_model)


@pytest.mark.parametrize("converted", ["at first", "later", "on rank 0"])
@on_workers(1, 2, 3)
def test_channels_last(converted):
    def make_model():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, (1, 2)))

    torch.manual_seed(0)
    model = make_model()
    expected = copy.deepcopy(model)
    if converted == "at first" or (converted == "on rank 0" and rank() == 0):
        model.to(memory_format=torch.channels_last)
    optimizer, reference = wrap(model), sgd(expected.parameters())
    torch.manual_seed(1 + rank())
    for step in range(4):
        if converted == "later" and step == 2:
            model.to(memory_format=torch.channels_last)
        batch = torch.randn(2, 3, 5, 5)
        for module in (model, expected):
            module.zero_grad()
            module(batch).square().mean().backward()
        optimizer.step()
        step_on_the_mean(expected, reference)
    assert_close(model.state_dict(), expected.state_dict())
    assert_ranks_agree(model.parameters())
    if rank() == 0:
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@on_workers(1, 2, 3)
def test_scalar_transposed_and_strided_parameters():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(()))
            self.weight = nn.Parameter(torch.randn(3, 6).t())
            self.bias = nn.Parameter(torch.randn(6)[::2])

        def forward(self, x):
            return (x @ self.weight).tanh() * self.scale + self.bias

    assert_trains_as_ddp(make_model=Odd)


@on_workers(1, 2, 3)
def test_a_closure_runs_once_with_gradients_on():
    def loop(job):
        losses = []

        def closure():
            job.optimizer.zero_grad()
            losses.append(loss_of(job.forward))
            losses[-1].backward()
            return losses[-1]

        for step in range(3):
            with torch.no_grad():
                assert job.optimizer.step(closure) is losses[step]
        assert len(losses) == 3

    assert_trains_as_ddp(loop)


@on_workers(1, 2)
def test_a_step_without_gradients_changes_nothing():
    def loop(job):
        job.optimizer.step()
        job.step()
        job.optimizer.zero_grad()
        job.optimizer.step()
        job.step()

    assert_trains_as_ddp(loop, make_optimizer=adamw)


@pytest.mark.parametrize("how", ["clamp_", "data", "new memory", "load_state_dict", "swap on 0"])
@on_workers(1, 2, 3)
def test_weights_may_be_edited_between_steps(how):
    def loop(job):
        weight = job.model[0].weight
        for _ in range(3):
            job.step()
            saved = copy.deepcopy(job.model.state_dict())
            halved = {name: value / 2 for name, value in saved.items()}
            if how == "clamp_":
                weight.detach().clamp_(-0.1, 0.1)
            elif how == "data":
                weight.data.mul_(0.5)
            elif how == "new memory":
                weight.data = weight.data * 0.5
            elif how == "load_state_dict":
                job.model.load_state_dict(halved)
            elif rank() == 0:
                job.model.load_state_dict(halved)
                job.model.load_state_dict(saved)

    assert_trains_as_ddp(loop)


@pytest.mark.parametrize("reentrant", [False, True])
@on_workers(2)
def test_activation_checkpointing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[2], self[1](self[0](x)), use_reentrant=reentrant)

    assert_trains_as_ddp(make_model=lambda: Checkpointed(*net()))


@on_workers(2)
def test_a_compiled_model():
    def loop(job):
        if job.forward is job.model:
            job.forward = torch.compile(job.model, backend="aot_eager")
        four_steps(job)

    assert_trains_as_ddp(loop, normalized_net)


@on_workers(2)
def test_tensor_hooks_change_each_ranks_own_gradient():
    def loop(job):
        job.model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        four_steps(job)

    assert_trains_as_ddp(loop)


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
def test_dropping_the_optimizer_frees_the_model_and_keeps_a_store_in_use():
    model = normalized_net()
    optimizer = wrap(model)
    store = optimizer.store
    loss_of(model).backward()
    del optimizer
    assert {type(parameter.grad) for parameter in model.parameters()} == {torch.Tensor}
    for _ in range(2 + rank()):
        loss_of(model).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
    assert store.broadcast("rank", torch.tensor([rank()])).tolist() == [0]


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


@on_workers(2)
def test_forked_data_loader_workers():
    def loop(job):
        data = torch.randn(15, 6)
        for batch in DataLoader(data, 5, num_workers=1, multiprocessing_context="fork"):
            job.optimizer.zero_grad()
            job.forward(batch).square().mean().backward()
            job.optimizer.step()
        job.step()

    assert_trains_as_ddp(loop)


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
def test_ddp_added_after_wrapping_changes_no_result():
    def loop(job):
        if job.forward is job.model:
            job.forward = DistributedDataParallel(job.model)
        four_steps(job)

    assert_trains_as_ddp(loop)
