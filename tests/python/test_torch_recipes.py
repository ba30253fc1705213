"""Each recipe gives DistributedDataParallel's results on every backend, or names the fix."""

import functools
import os
import re
import uuid
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from recipes import RECIPES, ways
from recipes.book import Refused, Same
from torch.utils._pytree import tree_map_only

from support.servers import Server
from support.torch_workers import run_on_workers

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = ("local", "distributed", "device", "offload")
NEED_CPU_TENSORS = r":numpy$|^forked_|^mapped_"
ATOMICS_ON_CUDA = {"sparse_embedding:SGD with momentum"}  # DDP's ranks differ too.
NO_REFERENCE_BEFORE = {
    "muon_beside_adamw_with_one_clipping": "2.9",
    "wide_dtypes:complex64": "2.9",
    "wide_dtypes:complex128": "2.9",
    "a_later_group_has_its_own_step_count:Adagrad": "2.12",
}


class Setup(NamedTuple):
    backend: str
    workers: int
    eager: bool = False
    hosts: bool = False

    def __str__(self):
        return f"{self.backend}-{self.workers}{'-eager' * self.eager}{'-hosts' * self.hosts}"


def runs_across_hosts(name, recipe):
    """They find each other by the process group. `make soak` runs all, and `make test` a sample."""
    sampled = zlib.crc32(name.encode()) % 10 == 0 or os.getenv("GRADKV_TEST_ALL_RECIPES")
    return sampled and "without a process group" not in recipe.row


def setups_of(name, recipe):
    """Three workers make uneven shards and an inexact mean."""
    workers, kinds = recipe.workers or 3, [False, True][: 1 + recipe.eager]
    setups = [Setup(backend, workers, eager) for backend in BACKENDS for eager in kinds]
    if workers == 2:  # As for the host's sum on the CPU.
        setups.append(Setup("scatter", workers))
    if recipe.alone and not recipe.workers and isinstance(recipe.outcome, Same):
        setups += [Setup("local", 1), Setup("offload", 1)]
    if runs_across_hosts(name, recipe):
        setups += [Setup(backend, workers, hosts=True) for backend in ("distributed", "device")]
    return setups


def setups_on_cuda(name, recipe):
    """Of this shard's recipes. The workers take turns on one GPU, so there are fewer."""
    shard, shards = map(int, os.environ["GRADKV_TEST_CUDA_SHARD"].split("/"))
    if zlib.crc32(name.encode()) % shards != shard or re.search(NEED_CPU_TENSORS, name):
        return []
    workers = recipe.workers or 3
    setups = [Setup(backend, workers) for backend in BACKENDS]
    return setups + [s for s in setups_of(name, recipe) if s.backend == "scatter" or s.workers == 1]


MATRIX = [
    pytest.param(name, setup, id=f"{name}-{setup}")
    for name, recipe in RECIPES.items()
    for setup in (setups_on_cuda if ways.CUDA else setups_of)(name, recipe)
]


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield [first.address, second.address]


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """PyTorch's idle threads spin after a large comparison, on the cores that workers need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run_legs(name, workers, store=None, average_grads=False):
    """Each leg's results by rank, under DDP unless `store` has the options of one."""
    recipe, checkpoint, legs = RECIPES[name], None, []
    for number, leg in enumerate(recipe.legs):
        arguments = {"name": name, "leg": number, "checkpoint": checkpoint}
        under_ddp = store is None or leg.always_ddp
        if not under_ddp:
            options = store | {"job": uuid.uuid4().hex}
            arguments["gradkv_options"] = {"store_options": options, "average_grads": average_grads}
        process_group = under_ddp or recipe.process_group or store["hosts"]
        legs.append(
            run_on_workers(leg.workers or workers, ways.run, arguments, process_group=process_group)
        )
        checkpoint = legs[-1][0].checkpoint
    return legs


# A recipe's cases are neighbours in the matrix, so DDP runs once for each size of job.
under_ddp = functools.lru_cache(maxsize=2)(run_legs)


def assert_refused(results, outcome):
    errors = [result.error for result in results]
    assert any(error and all(fix in error for fix in outcome.fixes) for error in errors), errors
    assert errors.count(None) <= 1, f"only a rank that has left may go without an error: {errors}"


def assert_same(results, references, recipe, outcome):
    assert [result.error for result in results] == [None] * len(results)
    close = functools.partial(torch.testing.assert_close, rtol=outcome.rtol, atol=outcome.atol)
    for ours, theirs in zip(results[0].checkpoint, references[0].checkpoint, strict=True):
        close(ours["model"], theirs["model"])
        assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]
        if recipe.state:
            close(dense(ours["optimizer"]["state"]), dense(theirs["optimizer"]["state"]))
    for result, reference in zip(results, references, strict=True):
        close(result.notes, reference.notes)


def dense(state):
    """Under sparse gradients torch.optim.SGD keeps a sparse momentum."""
    return tree_map_only(torch.Tensor, torch.Tensor.to_dense, state)


@pytest.mark.parametrize(("name", "setup"), MATRIX)
def test_recipe(name, setup, servers):
    if torch.__version__ < NO_REFERENCE_BEFORE.get(name, "2"):
        pytest.skip("this PyTorch cannot run it under DDP")
    recipe = RECIPES[name]
    outcome = recipe.outcome
    store = {"type": setup.backend, "hosts": setup.hosts}
    if setup.backend in ("distributed", "scatter") and not setup.hosts:
        store |= {"servers": servers, "host_sum": setup.workers == 2}
    legs = run_legs(name, setup.workers, store, average_grads=setup.eager)

    if isinstance(outcome, Refused):
        assert_refused(legs[-1], outcome)
        return
    for leg, results, references in zip(
        recipe.legs, legs, under_ddp(name, setup.workers), strict=True
    ):
        assert_same(results, references, recipe, outcome)
        if leg.always_ddp:
            continue
        first, *others = results
        if not (ways.CUDA and name in ATOMICS_ON_CUDA):
            assert all(each.checksums == first.checksums for each in others), "ranks' bits differ"
        assert [level for level, _ in first.log] == ["WARNING"] * recipe.log_lines, first.log
        assert not any(other.log for other in others)
        if recipe.sends_early:
            assert all(result.sent_early for result in results)
        if not recipe.gathers and setup.workers > 1:
            assert [result.gathered for result in results] == [setup.eager] * len(results)


def documented_rows():
    page = (ROOT / "docs/pytorch.md").read_text()
    table = re.search(r"^## Recipes\n.*?^\| --- .*?\n(.*?)\n\n", page, re.M | re.S)[1]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]


def test_the_docs_table_has_each_recipes_name_outcome_and_fix():
    rows = documented_rows()
    tested = {(recipe.row, recipe.outcome.label) for recipe in RECIPES.values()}
    assert sorted(tuple(row[:2]) for row in rows) == sorted(tested)

    notes = {row[0]: row[2].replace("`", "") for row in rows}
    for recipe in RECIPES.values():
        if isinstance(recipe.outcome, Refused):
            assert all(fix in notes[recipe.row] for fix in recipe.outcome.fixes), recipe.row
