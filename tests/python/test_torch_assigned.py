"""Optimizers that need whole tensors: who does the work, who holds the state, and checkpoints."""

import copy
import json
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradkv
from gradkv.torch import _frameworks
from gradkv.torch._optimizer import wrapper_of
from gradkv.torch._params import assignment
from support.servers import Server
from support.torch_training import adamw, assert_close, assert_ranks_agree, net, refused, wrap
from support.torch_workers import on_workers, rank, run_on_workers

PROGRAMS = Path(sysconfig.get_path("scripts"))
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="it came with PyTorch 2.9")


@pytest.fixture(scope="module")
def address():
    with Server() as server:
        yield server.address


class Products(TorchDispatchMode):
    multiplications = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})


def blocks():
    torch.manual_seed(0)
    shapes = [(32, 96), (96, 32), (32, 160), (160, 32)] * 4
    return nn.Sequential(*[nn.Linear(*shape, bias=False) for shape in shapes])


@needs_muon
@on_workers(2)
def test_each_of_two_ranks_does_half_of_muons_products_and_holds_half_of_its_state():
    counts = []
    with mock.patch.object(assignment, "_WAVE_BYTES", 30_000):
        for wraps in (False, True):
            inner = torch.optim.Muon((model := blocks()).parameters())
            optimizer = wrap(model, inner) if wraps else inner
            for _ in range(2):
                model(torch.ones(32)).sum().backward()
                with Products() as products:
                    optimizer.step()
            counts.append((products.multiplications, model.state_dict()))
    (alone, expected), (shared, weights) = counts
    assert 2 * shared == alone
    assert len(optimizer._replica.registry.plan.waves) > 2
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    half = sum(each.nbytes for each in model.parameters()) / 2
    assert optimizer.store.memory()[0]["optimizer_state"] == pytest.approx(half, rel=0.1)


def test_waves_are_even_and_so_is_the_whole():
    costs = dict(enumerate([150] + [9] * 24 + [7] * 12 + [2] * 12 + [1] * 50))
    for ranks in (2, 3, 8):
        waves = assignment.deal(costs, {i: cost << 20 for i, cost in costs.items()}, ranks)
        assert sorted(index for wave in waves for index in wave) == list(costs)
        loads = [[sum(costs[i] for i in w if w[i] == r) for r in range(ranks)] for w in waves]
        assert sum(map(max, loads)) <= 1.05 * max(150, sum(costs.values()) / ranks)


KINDS = {
    "Muon": lambda p: [torch.optim.Muon(p[::2]), adamw(p[1::2])],
    "Adafactor": lambda p: [torch.optim.Adafactor(p)],
    "NAdam": lambda p: [torch.optim.NAdam(p)],
    "LBFGS": lambda p: [torch.optim.LBFGS(p, 0.1, max_iter=2)],
}


def train(kind, numbers, backend=None, address=None, folder=None):
    """All ranks have the same batch. It resumes unless it starts at 0."""
    torch.manual_seed(numbers[0])
    optimizers = KINDS[kind](list((model := net()).parameters()))
    if backend:
        options = {"device": {"devices": [f"emu:{rank()}"]}, "distributed": {"servers": address}}
        store = gradkv.create(backend, timeout=60, **options.get(backend, {}))
        optimizers = [wrap(model, each, store) for each in optimizers]
        if numbers[0]:
            store.load(folder)
    for number in numbers:

        def closure(number=number):
            model.zero_grad()
            (loss := model(torch.arange(6.0) / (1 + number)).square().sum()).backward()
            return loss

        optimizers[0].step(closure)
        for each in optimizers[1:]:
            each.step()
    if backend:
        store.save(folder)
    if backend and rank() > 0:
        return None
    return torch.utils._pytree.tree_map_only(
        torch.Tensor,
        torch.clone,
        [model.state_dict(), *(o.state_dict()["state"] for o in optimizers)],
    )


@pytest.mark.parametrize(
    "kind", [pytest.param("Muon", marks=needs_muon), "Adafactor", "NAdam", "LBFGS"]
)
def test_a_checkpoint_resumes_on_any_backend_with_any_number_of_workers(kind, address, tmp_path):
    legs = [("local", 2), ("device", 2), ("local", 1), ("distributed", 2)]
    for leg, (backend, workers) in enumerate(legs):
        arguments = {"kind": kind, "numbers": [2 * leg, 2 * leg + 1], "backend": backend}
        result, *_ = run_on_workers(
            workers, train, arguments | {"address": address, "folder": tmp_path}
        )
    torch.testing.assert_close(result, train(kind, range(8)), rtol=1e-4, atol=1e-5)
    record = json.loads(json.loads((tmp_path / "manifest.json").read_text())["adapter"])
    assert record["optimizers"]["optimizer0"]["state"]["0.weight"]


@pytest.mark.parametrize("kind", [pytest.param("Muon", marks=needs_muon), "Adafactor", "NAdam"])
@on_workers(2)
def test_the_plan_has_the_state_that_the_ledger_has(kind, tmp_path):
    model = nn.Sequential(nn.Linear(300, 400), nn.Linear(400, 500))
    store = gradkv.create("device", devices=[f"emu:{rank()}"])
    optimizers = [wrap(model, each, store) for each in KINDS[kind](list(model.parameters()))]
    model(torch.ones(300)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    dist.all_reduce(held := torch.tensor(store.memory()[-1]["optimizer_state"]))
    save_file(model.state_dict(), path := tmp_path / f"{rank()}.safetensors")
    command = [PROGRAMS / "gradkv", "plan", path, "--gpus", "2", "--optimizer", kind, "--json"]
    gpus = json.loads(subprocess.check_output(command))["placements"]["device"]["per_gpu_store"]
    assert sum(gpu["optimizer_state"] for gpu in gpus) == held > 0


class FailsOnce(torch.optim.NAdam):
    def step(self):
        if rank() == 1 and vars(self).setdefault("fails", [True, False]).pop(0):
            raise ValueError("no")
        super().step()


@on_workers(2)
def test_an_error_on_one_rank_is_raised_on_all_and_they_go_on():
    optimizer = wrap(model := net(), FailsOnce(model.parameters()), shard_optimizer=True)
    before = [each.clone() for each in model.parameters()]
    model(torch.ones(6)).sum().backward()
    with pytest.raises((gradkv.Error, ValueError), match=["rank 1 failed", "no"][rank()]):
        optimizer.step()
    assert_close(list(model.parameters()), before)
    optimizer.step()
    assert not torch.equal(model[0].weight, before[0])
    assert_ranks_agree(model.parameters())


@on_workers(2)
def test_state_that_the_script_has_kept_outlives_a_load_and_the_store():
    optimizer = wrap(model := net(), torch.optim.NAdam(model.parameters()))
    empty = optimizer.state_dict()
    kept, copies = [], []
    for _ in range(2):
        optimizer.load_state_dict(empty)
        model(torch.ones(6)).sum().backward()
        optimizer.step()
        kept.append(optimizer.state[model[0].weight]["exp_avg"])
        copies.append(kept[-1].clone())
    dist.barrier()
    optimizer.store.close()
    assert not torch.equal(*copies)
    assert_close(kept, copies)


@on_workers(2)
def test_a_snapshot_can_be_loaded_again_and_again():
    optimizer = wrap(model := net(), torch.optim.NAdam(model.parameters()))
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    best, spare = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    for _ in range(2):
        optimizer.load_state_dict(best)
        optimizer.step()
    assert_close(best["state"], spare["state"])


class Aliasing(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p].update(whole=(whole := torch.zeros(4)), half=whole[:2])


@on_workers(2)
def test_state_that_the_store_would_part_or_a_load_would_lose_is_refused(tmp_path):
    optimizer = wrap(model := net(), Aliasing(model.parameters()), shard_optimizer=True)
    model(torch.ones(6)).sum().backward()
    with refused("unimplemented", "share their memory"):
        optimizer.step()
    for saves, loads in [(False, None), (None, False)]:
        optimizer = wrap(net(), shard_optimizer=saves)
        optimizer.store.save(tmp_path)
        optimizer = wrap(net(), shard_optimizer=loads)
        with refused("failed_precondition", "shard_optimizer"):
            optimizer.store.load(tmp_path)


def test_a_frameworks_state_dtype_is_for_the_optimizers_that_can_take_it():
    parameters = list((model := net()).parameters())
    optimizers = [torch.optim.NAdam(parameters[:2]), adamw(parameters[2:])]
    _frameworks.distribute([model], optimizers, "local", state_dtype="8bit")
    assert [wrapper_of(o)._replica.wrapped.state_dtype for o in optimizers] == ["fp32", "8bit"]


@on_workers(2)
def test_options_that_do_not_go_together_are_refused(address):
    with refused("unimplemented", "state_dtype=.*no rule for NAdam"):
        wrap(model := net(), torch.optim.NAdam(model.parameters()), state_dtype="8bit")
    with refused("invalid_argument", "fp32, bf16 or 8bit"):
        wrap(net(), state_dtype="int8")
    store = gradkv.create("distributed", servers=address, compression="bf16")
    with refused("invalid_argument", "shard_optimizer=True does not go with compression"):
        wrap(model, torch.optim.NAdam(model.parameters()), store, shard_optimizer=True)


@pytest.mark.parametrize(("state_dtype", "error"), [(torch.bfloat16, 0.01), ("8bit", 0.1)])
@on_workers(2)
def test_narrow_state_stays_near_ddps_and_moves_through_state_dict(state_dtype, error):
    runs = []
    for dtypes in (["fp32", "fp32"], [state_dtype, "fp32"], ["fp32", state_dtype]):
        torch.manual_seed(rank())
        model, saved = net(), None
        start = nn.utils.parameters_to_vector(model.parameters())
        dist.broadcast(start.detach(), 0)
        for each in dtypes:
            optimizer = wrap(model, adamw(model.parameters()), state_dtype=each)
            optimizer.load_state_dict(saved or optimizer.state_dict())
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(5, 6)).square().mean().backward()
                optimizer.step()
            saved = optimizer.state_dict()
        runs.append(nn.utils.parameters_to_vector(model.parameters()) - start)
    assert all(0 < (each - runs[0]).norm() / runs[0].norm() < error for each in runs[1:])
