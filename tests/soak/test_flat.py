"""100,000 rounds leave memory, descriptors and threads where they were."""

import contextlib
import os
import time
from pathlib import Path

import pytest
from crew import call_all
from team import BACKENDS, Team, descriptors, status_field

PLODDER = Path(__file__).with_name("plodder.py")
WORKERS = 3
ROUNDS, WARM_UP, LEG = 100_000, 10_000, 500
MOST_GROWTH_KIB = 2048  # One small allocation lost in each round would be 2,800.
MOST_NEW_GRPC_THREADS = 2 * os.cpu_count() + 2  # Its executor grows to the first term under load.


def threads(member):
    """Its own, and then gRPC's, which have names."""
    process = Path(f"/proc/{member.process.pid}")
    names = []
    for path in process.glob("task/*/comm"):
        with contextlib.suppress(OSError):  # It has just ended.
            names.append(path.read_text())
    own = names.count((process / "comm").read_text())
    return own, len(names) - own


def holdings(team):
    """By process: its ledger, descriptors and threads, and then its resident KiB."""
    ledgers = call_all(team.workers, "ledger")
    members = {f"rank {rank}": worker for rank, worker in enumerate(team.workers)}
    members |= {f"server {index}": server for index, server in enumerate(team.servers)}
    counts = [(len(descriptors(m)), *threads(m)) for m in members.values()]
    ledgers += [server.status()["memory"]["total"] for server in team.servers]
    return {
        name: (ledger, *count, status_field(member, "VmRSS"))
        for (name, member), ledger, count in zip(members.items(), ledgers, counts, strict=True)
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_100_000_rounds_leave_every_process_as_it_was(backend, tmp_path):
    def run(first, last):
        for done in range(first + LEG, last + 1, LEG):
            assert call_all(team.workers, "mix", rounds=LEG, folder="saved") == [done] * WORKERS
        return holdings(team)

    with Team(backend, PLODDER, tmp_path, WORKERS, servers=1) as team:
        team.join(timeout=120)
        call_all(team.workers, "prepare_mix")
        start = time.monotonic()
        early, late = run(0, WARM_UP), run(WARM_UP, ROUNDS)
        print(f"\n{backend}, after {WARM_UP:,} and {ROUNDS:,} rounds", end="")
        print(f" ({time.monotonic() - start:.0f} s):")
        labels = ("ledger", "descriptors", "threads", "gRPC's", "resident KiB")
        for name in early:
            figures = zip(labels, early[name], late[name], strict=True)
            print(f"  {name}:", "; ".join(f"{label} {a:,} to {b:,}" for label, a, b in figures))
        for name in early:
            assert late[name][:3] == early[name][:3], name
            assert late[name][3] - early[name][3] <= MOST_NEW_GRPC_THREADS, name
            assert late[name][4] - early[name][4] < MOST_GROWTH_KIB, name
        call_all(team.workers, "close")
        team.await_empty_servers()
