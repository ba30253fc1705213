"""Ten times the keys, or ten times the bytes, cost about ten times the processor time."""

import os
import shutil

import pytest

from support.backends import BACKENDS
from support.processes import cpu_seconds
from support.workers import RestartableJob, call_all

REPEATS, SAVES = 2, 5
MOST = 20  # Caches and noise blur 10, and a quadratic cost would give 100.

# How keys are passed, then two sizes as keys and their length. The fewer bytes already overflow a
# cache. The fewer keys may not, since a store takes only 65,536, and that raises their ratios.
CASES = {
    "keys": ("together", (6000, 64), (60_000, 64)),
    "calls": ("singly", (500, 64), (5000, 64)),
    "bytes": ("together", (4, 2_500_000), (4, 25_000_000)),
}


@pytest.fixture(autouse=True)
def _one_core():
    """Workers with a core each spin while they wait, which would count as work."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


def cost(job, command, **arguments):
    """The processor time that all workers and servers spend on it."""
    children = job.workers + job.servers
    before = sum(map(cpu_seconds, children))
    call_all(job.workers, command, **arguments)
    return sum(map(cpu_seconds, children)) - before


def costs(job, way, keys, length, folder):
    job.create_store()
    cost(job, "make_tensors", keys=keys, length=length)
    measured = {"init": cost(job, f"init_{way}")}
    measured["round"] = min(cost(job, f"round_{way}") for _ in range(REPEATS))
    if way == "together":
        # The kernel's own cost of a write varies threefold, with the pages that it has at hand.
        saves = range(SAVES if keys < 100 else 1)
        measured["save"] = min(cost(job, "save", folder=str(folder)) for _ in saves)
        measured["load"] = cost(job, "load", folder=str(folder))
        shutil.rmtree(folder)
    cost(job, "drop_tensors")
    cost(job, "close")
    call_all(job.workers, "drop_store")
    job.await_empty_servers()
    return measured


@pytest.mark.parametrize("what", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_ten_times_as_many_cost_about_ten_times_as_much(backend, what, tmp_path):
    way, *sizes = CASES[what]
    folder = tmp_path / "saved"
    with RestartableJob(backend, tmp_path, workers=2, module="soak.counting_worker") as job:
        runs = [[costs(job, way, *size, folder) for size in sizes] for _ in range(REPEATS)]
    print(f"\n{backend}, ten times the {what} (least processor time of {REPEATS} runs):")
    ratios = {}
    for call in runs[0][0]:
        small, large = (min(run[size][call] for run in runs) for size in (0, 1))
        ratios[call] = large / small
        print(f"  {call:5} {small * 1e3:8.1f} ms to {large * 1e3:8.1f} ms: {ratios[call]:4.1f}")
    assert max(ratios.values()) < MOST, ratios
