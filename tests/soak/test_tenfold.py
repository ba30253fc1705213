"""Ten times the keys, or ten times the bytes, cost about ten times the processor time."""

import os
import shutil
from pathlib import Path

import pytest
from crew import call_all
from team import BACKENDS, Team, cpu_seconds

PLODDER = Path(__file__).with_name("plodder.py")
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


def cost(team, command, **arguments):
    """The processor time that all workers and servers spend on it."""
    members = team.workers + team.servers
    before = sum(map(cpu_seconds, members))
    call_all(team.workers, command, **arguments)
    return sum(map(cpu_seconds, members)) - before


def costs(team, way, keys, length, folder):
    team.join()
    cost(team, "make_tensors", keys=keys, length=length)
    measured = {"init": cost(team, f"init_{way}")}
    measured["round"] = min(cost(team, f"round_{way}") for _ in range(REPEATS))
    if way == "together":
        # The kernel's own cost of a write varies threefold, with the pages that it has at hand.
        saves = range(SAVES if keys < 100 else 1)
        measured["save"] = min(cost(team, "save", folder=str(folder)) for _ in saves)
        measured["load"] = cost(team, "load", folder=str(folder))
        shutil.rmtree(folder)
    cost(team, "drop_tensors")
    cost(team, "close")
    call_all(team.workers, "drop_store")
    team.await_empty_servers()
    return measured


@pytest.mark.parametrize("what", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_ten_times_as_many_cost_about_ten_times_as_much(backend, what, tmp_path):
    way, *sizes = CASES[what]
    folder = tmp_path / "saved"
    with Team(backend, PLODDER, tmp_path, workers=2) as team:
        runs = [[costs(team, way, *size, folder) for size in sizes] for _ in range(REPEATS)]
    print(f"\n{backend}, ten times the {what} (least processor time of {REPEATS} runs):")
    ratios = {}
    for call in runs[0][0]:
        small, large = (min(run[size][call] for run in runs) for size in (0, 1))
        ratios[call] = large / small
        print(f"  {call:5} {small * 1e3:8.1f} ms to {large * 1e3:8.1f} ms: {ratios[call]:4.1f}")
    assert max(ratios.values()) < MOST, ratios
