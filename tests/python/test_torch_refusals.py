"""What would not train as under DistributedDataParallel is an error that names the fix."""

import copy
import functools
import gc
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_support import (
    assert_ranks_agree,
    assert_trains_as_ddp,
    bits,
    loss_of,
    net,
    on_workers,
    rank,
    refused,
    sgd,
    wrap,
)

import gradkv
from gradkv.torch import DistributedOptimizer


def with_parameter(value, **options):
    model = net()
    model.extra = nn.Parameter(value, **options)
    return model


def overlapping():
    memory = torch.zeros(8)
    return nn.ParameterList([memory[:5], memory[4:]])


def fully_sharded(model=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model or net(), mesh=init_device_mesh("cpu", (2,)))


MODELS = {
    "DDP": (lambda: DistributedDataParallel(net()), "invalid_argument", "Remove that wrapper"),
    "DDP inside": (
        lambda: nn.Sequential(DistributedDataParallel(net())),
        "invalid_argument",
        'module "0" is a DistributedDataParallel',
    ),
    "FSDP": (fully_sharded, "invalid_argument", "FSDP.*Remove that wrapper"),
    "max_norm": (lambda: nn.Embedding(4, 2, max_norm=1), "invalid_argument", "max_norm=.*renorm_"),
    "float64": (lambda: net().double(), "unimplemented", '"0.weight" is torch.float64.*float32'),
    "complex": (
        lambda: with_parameter(torch.zeros(2, dtype=torch.complex64)),
        "unimplemented",
        '"extra".*view_as_real',
    ),
    "lazy": (lambda: nn.LazyLinear(3), "failed_precondition", "lazy.*one forward pass"),
    "sparse": (lambda: with_parameter(torch.eye(2).to_sparse()), "unimplemented", "Make it dense"),
    "overlap": (overlapping, "invalid_argument", '"0" and "1" overlap.*same Parameter'),
}


@pytest.mark.parametrize("case", MODELS)
@on_workers(2)
def test_model_is_refused(case):
    make, code, message = MODELS[case]
    model = make()
    with refused(code, message):
        wrap(model)


@on_workers(2, process_group=False)
def test_sync_batch_norm_needs_a_process_group():
    with refused("failed_precondition", "SyncBatchNorm.*init_process_group"):
        wrap(nn.SyncBatchNorm(3))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (torch.optim.LBFGS, {}, "LBFGS.*DistributedDataParallel"),
        (torch.optim.Adam, {"capturable": True}, "capturable=True.*Leave it off"),
        (torch.optim.SGD, {"differentiable": True}, "differentiable=True.*Leave it off"),
    ],
)
@on_workers(1)
def test_optimizer_is_refused(kind, options, message):
    model = net()
    with refused("unimplemented", message):
        wrap(model, kind(model.parameters(), **options))


@on_workers(1)
def test_an_option_from_a_later_pytorch_is_refused():
    model = net()
    inner = sgd(model.parameters())
    inner.defaults["cautious"] = True
    with refused("unimplemented", "cautious="):
        wrap(model, inner)


@on_workers(1)
def test_bad_arguments_are_refused():
    model = net()
    inner = sgd(model.parameters())
    for limit in (0, -1.0, float("nan"), "1", True):
        with refused("invalid_argument", "max_grad_norm is .*above 0"):
            wrap(model, inner, max_grad_norm=limit)
    with refused("unimplemented", "master_weights=True.*no rule for NAdam"):
        wrap(model, torch.optim.NAdam(model.parameters()), master_weights=True)
    with refused("invalid_argument", "optimizer must be a torch.optim.Optimizer"):
        DistributedOptimizer(model, inner)
    with refused("invalid_argument", "model must be a torch.nn.Module"):
        DistributedOptimizer(inner, model.parameters())
    with refused("invalid_argument", "store must be"):
        DistributedOptimizer(inner, model, None)
    with refused("invalid_argument", "locale"):
        DistributedOptimizer(inner, model, "locale")
    with refused("invalid_argument", r"shape \[3, 8\] that is not in the model"):
        wrap(model[0], inner)
    optimizer = wrap(model, inner)
    with refused("invalid_argument", "wrapped before"):
        wrap(model, inner)
    with refused("invalid_argument", "wraps another"):
        wrap(model, optimizer)


@on_workers(2)
def test_workers_that_only_the_process_group_knows_of_do_not_train_alone():
    with (
        mock.patch.dict(os.environ, clear=True),
        refused("failed_precondition", "process group has 2 workers.*gradkv.create"),
    ):
        wrap(net())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam])
@on_workers(1)
def test_the_wrapped_optimizer_may_not_step_by_itself(kind):
    model = net()
    inner = kind(model.parameters())
    optimizer = wrap(model, inner)
    optimizer.step()
    with refused("failed_precondition", r"Call step\(\) on the DistributedOptimizer"):
        inner.step()


def scale(p):
    p.grad *= 2


def assign_data(p):
    p.grad.data = p.grad.data * 2


def assign_rows(p):
    p.grad[0] = 0


EDITS = {
    "clip_grad_norm_": lambda p: nn.utils.clip_grad_norm_(p, 1e-3),
    "clip_grad_value_": lambda p: nn.utils.clip_grad_value_(p, 1e-3),
    "*=": scale,
    "data": lambda p: p.grad.data.add_(1),
    "data =": assign_data,
    "[] =": assign_rows,
    "detach": lambda p: p.grad.detach().div_(2),
    "view": lambda p: p.grad.view(-1)[:3].zero_(),
    "unbind": lambda p: p.grad.unbind()[0].neg_(),
    "out=": lambda p: torch.mul(p.grad, 2, out=p.grad),
    "inplace=": lambda p: nn.functional.relu(p.grad, inplace=True),
    "foreach": lambda p: torch._foreach_mul_([p.grad], 2),
    "init": lambda p: nn.init.normal_(p.grad),
    "aten": lambda p: torch.ops.aten.mul_.Scalar(p.grad, 2),
    "dlpack": lambda p: torch.from_dlpack(p.grad).mul_(2),
}


@pytest.mark.parametrize("edit", EDITS)
@on_workers(2)
def test_editing_a_gradient_is_refused_and_changes_nothing(edit):
    def loop(job):
        loss_of(job.forward).backward()
        if job.optimizer is not job.inner:
            with refused("unimplemented", "this rank's own gradient"):
                EDITS[edit](job.model[0].weight)
        job.optimizer.step()

    assert_trains_as_ddp(loop)


@on_workers(2)
def test_a_gradient_can_be_read_and_its_copies_edited():
    model = nn.Linear(2, 1, bias=False)
    optimizer = wrap(model)
    model(torch.tensor([3.0, 4.0]) * (rank() + 1)).backward()
    optimizer.step()
    gradient = model.weight.grad
    assert gradient.norm().item() == 5 * (rank() + 1)
    for twin in (gradient.clone(), copy.deepcopy(gradient), pickle.loads(pickle.dumps(gradient))):
        assert twin.div_(rank() + 1).tolist() == [[3, 4]]
    with pytest.raises(ValueError, match="read-only"):
        gradient.numpy()[0] = 0


@on_workers(2)
def test_grad_scaler_is_refused():
    model = net()
    optimizer = wrap(model)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    with refused("unimplemented", "GradScaler.*average_grads=True"):
        scaler.step(optimizer)


@on_workers(2)
def test_a_replaced_gradient_is_refused_by_the_next_backward():
    model = net()
    optimizer = wrap(model)
    loss_of(model).backward()
    model[0].bias.grad = model[0].bias.grad.sign()
    with refused("unimplemented", '"0.bias" was replaced'):
        loss_of(model).backward()
    with refused("unimplemented", '"0.bias" was replaced'):
        optimizer.step()


@pytest.mark.parametrize("average_grads", [False, True])
@on_workers(2)
def test_ddp_added_after_wrapping_is_refused_until_it_is_removed(average_grads):
    model, other = net(), DistributedDataParallel(net())
    optimizer = wrap(model, average_grads=average_grads)
    other = DistributedDataParallel(other.module)
    optimizer.step()
    ddp = DistributedDataParallel(model)
    with refused("invalid_argument", "put in a DistributedDataParallel.*evaluation_mode=True"):
        optimizer.step()
    del ddp
    gc.collect()
    optimizer.step()


@on_workers(2)
def test_fsdp_added_after_wrapping_is_refused():
    model = net()
    optimizer = wrap(model)
    fully_sharded(model)
    with refused("invalid_argument", "FSDP.*Remove that wrapper"):
        optimizer.step()


@on_workers(2)
def test_averaging_refuses_a_step_on_gradients_that_are_not_the_average():
    model = net()
    optimizer = wrap(model, average_grads=True)
    with optimizer.no_sync():
        loss_of(model).backward()
    with refused("failed_precondition", r"last pass outside no_sync\(\)"):
        optimizer.step()
    loss_of(model).backward()
    if rank() == 1:
        model[2].bias.grad = None
    with refused("failed_precondition", '"2.bias" is None on some ranks'):
        optimizer.step()


@pytest.mark.parametrize("sparse", [False, True])
@on_workers(3)
def test_averages_that_ranks_have_edited_differently_are_refused(sparse):
    model = nn.Embedding(4, 50, sparse=sparse)
    optimizer = wrap(model, torch.optim.SGD(model.parameters()), average_grads=True)
    model(torch.tensor([rank()])).sum().backward()
    model.weight.grad = model.weight.grad * (2 if rank() == 2 else 1)
    before = bits(model.parameters())
    with refused("failed_precondition", "differs between ranks 0 and 2.*alike on every rank"):
        optimizer.step()
    assert bits(model.parameters()) == before


@on_workers(2)
def test_averages_that_differ_by_rounding_still_give_all_ranks_the_same_bits():
    model = net()
    optimizer = wrap(model, average_grads=True)
    loss_of(model).backward()
    for parameter in model.parameters():
        parameter.grad *= 1 + 1e-6 * rank()
    before = bits(model.parameters())
    optimizer.step()
    assert bits(model.parameters()) != before
    assert_ranks_agree(model.parameters())


@on_workers(2)
def test_averaging_refuses_a_step_after_a_failed_pass_and_takes_one_after_a_retry():
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    def loop(job):
        if not job.is_ddp:
            hidden = job.model[0](torch.ones(6))
            hidden.register_hook(run_out_of_memory)
            with pytest.raises(torch.OutOfMemoryError):
                job.model[2](hidden).sum().backward()
            with refused("failed_precondition", r"failed.*zero_grad\(\) and repeat"):
                job.optimizer.step()
        job.step()

    with mock.patch("torch_support.wrap", functools.partial(wrap, average_grads=True)):
        assert_trains_as_ddp(loop)


@on_workers(2)
def test_an_old_optimizer_that_one_rank_still_has_is_named():
    model = net()
    store = gradkv.create("local")
    old, new = (wrap(model, store=store, average_grads=True) for _ in range(2))
    if rank() == 0:
        old.close()
    with refused("aborted", r"close\(\) on one that has been replaced"):
        loss_of(model).backward()
    new.close()


@on_workers(2)
def test_averaging_covers_parameters_that_no_optimizer_has():
    """Otherwise each rank would clip by another norm."""

    def loop(job):
        for _ in range(2):
            job.model.zero_grad()
            loss_of(job.forward).backward()
            nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
            job.optimizer.step()

    with mock.patch("torch_support.wrap", functools.partial(wrap, average_grads=True)):
        assert_trains_as_ddp(loop, make_optimizer=lambda parameters: sgd(parameters[2:]))


def replace_gradient(model, inner):
    model[0].bias.grad = model[0].bias.grad.sign()


def add_to_inner(model, inner):
    model.extra = nn.Parameter(torch.zeros(1))
    inner.add_param_group({"params": model.extra})


FAULTS = {
    "replaced gradient": (replace_gradient, "unimplemented", '"0.bias" was replaced'),
    "converted": (lambda model, _: model.bfloat16(), "failed_precondition", "changed its dtype"),
    "assigned": (
        lambda model, _: model.load_state_dict(model.state_dict(), assign=True),
        "invalid_argument",
        "assign=True",
    ),
    "added to inner": (add_to_inner, "invalid_argument", "Call add_param_group on the Distrib"),
    "listed twice": (
        lambda model, inner: inner.param_groups[0]["params"].append(model[0].bias),
        "invalid_argument",
        '"0.bias" is in the optimizer twice',
    ),
    "negative lr": (
        lambda _, inner: inner.param_groups[0].update(lr=-1),
        "invalid_argument",
        "lr is -1",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_workers(3)
def test_a_step_that_one_rank_refuses_raises_on_all(fault):
    cause, code, message = FAULTS[fault]
    model = net()
    inner = sgd(model.parameters())
    optimizer = wrap(model, inner)
    loss_of(model).backward()
    if rank() == 1:
        cause(model, inner)
    else:
        code, message = "aborted", "rank 1 refused"
    before = bits(model.parameters())
    with refused(code, message):
        optimizer.step()
    assert bits(model.parameters()) == before


@on_workers(1, 2)
def test_a_gradient_whose_layout_its_module_does_not_declare_is_refused():
    model = nn.ModuleList([nn.Embedding(4, 2), nn.Embedding(4, 2, sparse=True)])
    optimizer = wrap(model, torch.optim.SGD(model.parameters()))
    nn.functional.embedding(torch.tensor([1]), model[0].weight, sparse=True).sum().backward()
    with refused("unimplemented", '"0.weight" has a sparse gradient.*sparse=False'):
        optimizer.step()
    optimizer.zero_grad()
    model[1].weight.sum().backward()
    with refused("unimplemented", '"1.weight" has a dense gradient.*sparse=False'):
        optimizer.step()


@on_workers(2)
def test_a_sparse_gradient_is_guarded_too():
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=1))
    expected = model.weight.detach() - torch.tensor([[0.5], [0.5], [0], [0]])
    model(torch.tensor([rank()])).sum().backward()
    for edit in (model.weight.grad.mul_, model.weight.grad._values().mul_):
        with refused("unimplemented", "this rank's own gradient"):
            edit(2)
    optimizer.step()
    assert torch.equal(model.weight, expected)
    assert model.weight.grad._indices().tolist() == [[rank()]]


@on_workers(2)
def test_a_refused_group_is_not_added():
    def loop(job):
        if job.optimizer is not job.inner:
            with refused("invalid_argument", "not in the model"):
                job.optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
            job.model.wide = nn.Parameter(torch.zeros(1, dtype=torch.float64))
            with refused("unimplemented", '"wide" is torch.float64'):
                job.optimizer.add_param_group({"params": job.model.wide})
            del job.model.wide
        job.step()

    assert len(assert_trains_as_ddp(loop).optimizer.param_groups) == 1


@on_workers(2, 3)
def test_ranks_with_different_hyperparameters_are_refused_and_can_go_on():
    def loop(job):
        job.step()
        loss_of(job.forward).backward()
        if job.optimizer is not job.inner:
            with (
                mock.patch.dict(job.optimizer.param_groups[0], lr=0.1 + rank()),
                refused("failed_precondition", "ranks 0 and 1.*ReduceLROnPlateau"),
            ):
                job.optimizer.step()
        job.optimizer.step()

    assert_trains_as_ddp(loop)


@pytest.mark.parametrize("decoupled", [False, True])
@on_workers(1, 2)
def test_changing_the_kind_of_decay_is_refused_and_both_fixes_work(decoupled):
    def adam(parameters, decoupled=decoupled):
        return torch.optim.Adam(
            parameters, eps=1e-3, weight_decay=0.3, decoupled_weight_decay=decoupled
        )

    def loop(job):
        job.step()
        wrapped = job.optimizer is not job.inner
        if wrapped:
            with (
                mock.patch.dict(job.inner.param_groups[0], decoupled_weight_decay=not decoupled),
                refused("unimplemented", f"Set it back to {decoupled}, or wrap a new optimizer"),
            ):
                job.optimizer.step()
        job.step()
        new = adam(job.model.parameters(), not decoupled)
        job.optimizer = wrap(job.model, new) if wrapped else new
        job.step()

    assert_trains_as_ddp(loop, make_optimizer=adam)


@on_workers(2, 3)
def test_weights_edited_on_one_rank_are_refused():
    model = net()
    optimizer = wrap(model)
    optimizer.step()
    if rank() == 1:
        nn.init.zeros_(model[2].bias)
    with refused("failed_precondition", '"2.bias" differs between ranks 0 and 1.*sync_weights'):
        optimizer.step()
    nn.init.zeros_(model[2].bias)
    loss_of(model).backward()
    optimizer.step()
    assert_ranks_agree(model.parameters())


@on_workers(2)
def test_a_second_optimizer_that_is_not_wrapped_is_noticed():
    torch.manual_seed(rank())
    model = net()
    optimizer, unwrapped = wrap(model, sgd(model[0].parameters())), sgd(model[2].parameters())
    loss_of(model).backward()
    optimizer.step()
    unwrapped.step()
    with refused("failed_precondition", '"2.weight" differs.*wrap every optimizer'):
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@on_workers(2)
def test_a_rank_that_skips_a_step_alone_is_refused(set_to_none):
    model = net()
    optimizer = wrap(model)
    for _ in range(1 + rank()):
        model.zero_grad(set_to_none)
        loss_of(model).backward()
    with refused("failed_precondition", "rank 1 threw away a gradient.*share the decision"):
        optimizer.step()


@on_workers(2)
def test_ranks_with_different_models_are_refused():
    with refused("failed_precondition", "weight"):
        wrap(nn.Linear(2, 3 + rank()))


@on_workers(2)
def test_a_rank_that_leaves_early_is_named():
    model = net()
    optimizer = wrap(model)
    optimizer.step()
    if rank() == 1:
        optimizer.store.close()
        with refused("failed_precondition", "closed"):
            optimizer.step()
    else:
        with refused("aborted", r"rank 1.*join\(\)"):
            optimizer.step()
    dist.barrier()


@on_workers(2)
def test_a_rank_that_goes_to_a_barrier_fails_the_others():
    optimizer = wrap(net())
    with refused("aborted", r"barrier.*join\(\)" if rank() == 0 else "deadlock"):
        optimizer.step() if rank() == 0 else optimizer.store.barrier()
