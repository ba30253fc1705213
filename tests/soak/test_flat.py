"""100,000 rounds leave memory, descriptors and threads where they were."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from support.backends import BACKENDS
from support.processes import descriptors, status_field
from support.workers import RestartableJob, call_all

WORKERS = 3
ROUNDS, WARM_UP, LEG = 100_000, 10_000, 500
MOST_GROWTH_KIB = 2048  # One small allocation lost in each round would be 2,800.
MOST_NEW_GRPC_THREADS = 2 * os.cpu_count() + 2  # Its executor grows to the first term under load.


def threads(child):
    """Its own, and then gRPC's, which have names."""
    process = Path(f"/proc/{child.process.pid}")
    names = []
    for path in process.glob("task/*/comm"):
        with contextlib.suppress(OSError):  # It has just ended.
            names.append(path.read_text())
    own = names.count((process / "comm").read_text())
    return own, len(names) - own


def holdings(job):
    """By process: its ledger, descriptors and threads, and then its resident KiB."""
    ledgers = call_all(job.workers, "ledger")
    children = {f"rank {rank}": worker for rank, worker in enumerate(job.workers)}
    children |= {f"server {index}": server for index, server in enumerate(job.servers)}
    counts = [(len(descriptors(m)), *threads(m)) for m in children.values()]
    ledgers += [server.status()["memory"]["total"] for server in job.servers]
    return {
        name: (ledger, *count, status_field(child, "VmRSS"))
        for (name, child), ledger, count in zip(children.items(), ledgers, counts, strict=True)
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_100_000_rounds_leave_every_process_as_it_was(backend, tmp_path):
    def run(first, last):
        for done in range(first + LEG, last + 1, LEG):
            assert call_all(job.workers, "mix", rounds=LEG, folder="saved") == [done] * WORKERS
        return holdings(job)

    with RestartableJob(
        backend, tmp_path, WORKERS, servers=1, module="soak.counting_worker"
    ) as job:
        job.create_store(timeout=120)
        call_all(job.workers, "prepare_mix")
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
        call_all(job.workers, "close")
        job.await_empty_servers()
