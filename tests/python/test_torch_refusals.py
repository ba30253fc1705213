"""What would not train as under DistributedDataParallel is an error that names the fix."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradkv
from gradkv.torch import DistributedOptimizer
from support.torch_training import (
    assert_ranks_agree,
    assert_trains_as_ddp,
    bits,
    loss_of,
    net,
    refused,
    sgd,
    wrap,
)
from support.torch_workers import on_workers, rank


def with_parameter(value, **options):
    model = net()
    model.extra = nn.Parameter(value, **options)
    return model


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
    "lazy": (lambda: nn.LazyLinear(3), "failed_precondition", "lazy.*one forward pass"),
    "sparse": (lambda: with_parameter(torch.eye(2).to_sparse()), "unimplemented", "Make it dense"),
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
    optimizer = wrap(model, inner)
    with refused("invalid_argument", "wrapped before"):
        wrap(model, inner)
    with refused("invalid_argument", "wraps another"):
        wrap(model, optimizer)


@on_workers(2)
def test_a_model_that_was_put_in_ddp_earlier_is_refused():
    ddp = DistributedDataParallel(model := net())
    with refused("invalid_argument", "put in a DistributedDataParallel"):
        wrap(model).step()
    del ddp
    wrap(model).step()


@on_workers(2)
def test_ddp_added_after_wrapping_is_refused_until_it_is_removed():
    model, other = net(), DistributedDataParallel(net())
    optimizer = wrap(model)
    other = DistributedDataParallel(other.module)
    optimizer.step()
    ddp = DistributedDataParallel(model)
    with refused("invalid_argument", "put in a DistributedDataParallel.*GradKVStrategy"):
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


@pytest.mark.parametrize("sparse", [False, True])
@on_workers(3)
def test_averages_that_ranks_have_edited_differently_are_refused(sparse):
    model = nn.Embedding(4, 50, sparse=sparse)
    optimizer = wrap(model, torch.optim.SGD(model.parameters()), average_grads=True)
    model(torch.tensor([rank()])).sum().backward()
    model.weight.grad = model.weight.grad * (3 if rank() == 2 else 2)
    before = bits(model.parameters())
    with refused("failed_precondition", "differs between ranks 0 and 2.*alike on every rank"):
        optimizer.step()
    assert bits(model.parameters()) == before


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.NAdam])
@on_workers(2)
def test_edits_that_differ_by_rounding_still_give_all_ranks_the_same_bits(kind):
    model = net()
    optimizer = wrap(model, kind(model.parameters(), lr=0.1))
    loss_of(model).backward()
    for parameter in model.parameters():
        parameter.grad *= 2 + 1e-6 * rank()
        parameter.detach().mul_(1 + 1e-6 * rank())
    before = bits(model.parameters())
    optimizer.step()
    assert bits(model.parameters()) != before
    assert_ranks_agree(model.parameters())


@on_workers(2)
def test_an_old_optimizer_that_one_rank_still_has_is_named():
    model = net()
    store = gradkv.create("local")
    old, new = (wrap(model, store=store) for _ in range(2))
    if rank() == 0:
        new.close()
    with refused("aborted", r"close\(\) an optimizer on every rank"):
        loss_of(model).backward()
    old.close()


FAULTS = {
    "converted": (lambda model, _: model.bfloat16(), "failed_precondition", "changed its dtype"),
    "assigned": (
        lambda model, _: model.load_state_dict(model.state_dict(), assign=True),
        "invalid_argument",
        "assign=True",
    ),
    "listed twice": (
        lambda model, inner: inner.param_groups[0]["params"].append(model[0].bias),
        "unimplemented",
        '"0.bias" is now listed twice',
    ),
    "state": (
        lambda model, inner: inner.state[model[0].bias].update(momentum_buffer=torch.ones(2)),
        "invalid_argument",
        r'"momentum_buffer" of "0.bias" has shape \[2\]',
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

    def train(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with refused("unimplemented", '"0.weight" has a sparse gradient.*sparse=False'):
        train(nn.functional.embedding(torch.tensor([1]), model[0].weight, sparse=True).sum())
    with refused("unimplemented", '"1.weight" has a dense gradient.*sparse=False'):
        train(model[1].weight.sum())
    train(model[0].weight.sum())


@on_workers(2)
def test_a_rate_that_is_no_number_is_refused_and_changes_nothing():
    model = net()
    optimizer = wrap(model, sgd([{"params": model[i].parameters()} for i in (0, 2)]))
    loss_of(model).backward()
    optimizer.param_groups[1]["lr"] = float("nan")
    before = bits(model.parameters())
    with refused("invalid_argument", "lr is nan"):
        optimizer.step()
    assert bits(model.parameters()) == before


@on_workers(2)
def test_a_refused_group_is_not_added():
    def loop(job):
        if job.optimizer is not job.inner:
            job.model.sparse = nn.Parameter(torch.zeros(1).to_sparse())
            with refused("unimplemented", "is sparse"):
                job.optimizer.add_param_group({"params": [job.model.sparse]})
            del job.model.sparse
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


@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(2)
def test_a_rank_that_skips_a_step_alone_is_refused(backend):
    model = net()
    devices = [f"emu:{rank()}"] if backend == "device" else None
    optimizer = wrap(model, store=gradkv.create(backend, devices=devices))
    loss_of(model).backward()
    with refused("aborted", "deadlock.*share the decision"):
        loss_of(model).backward() if rank() else optimizer.step()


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
    with refused("failed_precondition", r"barrier.*join\(\)" if rank() == 0 else "barrier"):
        optimizer.step() if rank() == 0 else optimizer.store.barrier()


@on_workers(2)
def test_a_parameter_outside_the_model_is_refused_once_autograd_reaches_it():
    model = net()
    optimizer = wrap(model[0], sgd(model.parameters()))
    with refused("invalid_argument", r"shape \[3(, 8)?\] that is not in the model"):
        loss_of(model).backward()
        optimizer.step()
