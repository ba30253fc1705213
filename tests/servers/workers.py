"""Workers of the `distributed` backend: the processes of tests/faults, or stores in this one."""

import contextlib
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradkv

sys.path.append(str(Path(__file__).parents[1] / "faults"))
pytest.register_assert_rewrite("crew")

from crew import NOTICE_S, Crew, call_all  # noqa: E402
from puppet import digest, noise  # noqa: E402

__all__ = ["NOTICE_S", "call_all", "digest", "noise"]


def addresses(servers):
    return [server.address for server in servers]


def crew_on(*servers, **options):
    return Crew(type="distributed", servers=addresses(servers), **options)


def on_each(items, call):
    """Makes a call that blocks on the other ranks for each of `items` at once."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


@contextlib.contextmanager
def stores_on(servers, count, **options):
    """All the stores of a new job, by rank."""
    options = {"job": f"test-{uuid.uuid4().hex}", "name": "store", "timeout": 30, **options}

    def create(rank):
        return gradkv.create(
            "distributed", rank=rank, world_size=count, servers=addresses(servers), **options
        )

    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(store) for store in on_each(range(count), create)]


def job_of(status, name):
    (job,) = (job for job in status["jobs"] if job["job"] == name)
    return job


def await_workers(server, count):
    """Waits until so many have joined the server's jobs."""
    server.wait_for(lambda status: sum(len(job["workers"]) for job in status["jobs"]) == count)


def await_nothing_held(server):
    return server.wait_for(lambda status: not status["jobs"] and status["memory"]["total"] == 0)


def resident_bytes(server, field="VmRSS"):
    """As the kernel counts them. VmHWM is the most so far."""
    text = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", text)[1]) << 10
