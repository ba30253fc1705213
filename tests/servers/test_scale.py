"""Many workers and many queued calls: exact results in bounded memory."""

import contextlib
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import gradkv
from support.processes import HANG_TIMEOUT_S, Child, resident_bytes
from support.servers import addresses, await_nothing_held
from support.threads import job_on, on_each


def start_ranks(servers, world_size, first, count):
    """One process that runs `count` ranks."""
    program = (sys.executable, Path(__file__).with_name("threaded_workers.py"))
    arguments = (",".join(addresses(servers)), world_size, first, count)
    return Child(*program, *arguments, env={"OPENBLAS_NUM_THREADS": "1"})


def test_32_workers_finish_360_exact_rounds_in_flat_memory(start_server):
    servers = [start_server(), start_server()]
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(start_ranks(servers, 32, 8 * n, 8)) for n in range(4)]
        processes = [child.process for child in children]

        def run(rounds, total):
            for process in processes:
                process.stdin.write(b"%d\n" % rounds)
            assert [process.stdout.readline() for process in processes] == [b"%d\n" % total] * 4
            statuses = [server.status() for server in servers]
            for (job,) in (status["jobs"] for status in statuses):
                assert (len(job["workers"]), job["sources"], job["rounds"]) == (32, 32, total)
            return [status["memory"] for status in statuses], sum(map(resident_bytes, servers))

        early_ledgers, early_resident = run(200, total=200)  # malloc and gRPC are still growing.
        ledgers, resident = run(160, total=360)
        assert ledgers == early_ledgers
        assert resident - early_resident < 8 << 20  # 350 MB have come in between.
        for process in processes:
            process.stdin.close()
        assert [process.wait(HANG_TIMEOUT_S) for process in processes] == [0] * 4
    for server in servers:
        assert await_nothing_held(server)["jobs_finished"] == 1


@pytest.mark.parametrize("host_sum", [False, True], ids=["apart", "host_sum"])
def test_opposite_key_orders_and_a_late_rank_neither_deadlock_nor_pile_up(start_server, host_sum):
    servers = [start_server(), start_server()]
    lengths, rounds = [1, 100, 3000, 20_000] * 5, 150
    first_has_queued_all = threading.Event()

    def prepare(kv):
        kv.init(list(range(len(lengths))), [np.zeros(length, "float32") for length in lengths])
        kv.set_optimizer(gradkv.SGD(lr=1))

    def run(kv):
        keys = list(enumerate(lengths))
        if kv.rank == 1:
            keys.reverse()
            assert first_has_queued_all.wait(HANG_TIMEOUT_S)
        calls = []
        for key, length in keys:  # So each rank's first calls need the other's last.
            for step in range(1, rounds + 1):
                value = np.full(length, -(key + kv.rank), "float32")
                calls.append((kv.pushpull(key, value, wait=False), value, step * (2 * key + 1)))
        first_has_queued_all.set()
        for handle, value, expected in calls:
            handle.wait()
            assert (value == expected).all()

    with job_on(*servers, workers=2, host_sum=host_sum) as stores:
        on_each(stores, prepare)
        ledgers = [server.status()["memory"] for server in servers]
        resident = sum(map(resident_bytes, servers))
        on_each(stores, run)
        assert [server.status()["memory"] for server in servers] == ledgers
        most = sum(resident_bytes(server, "VmHWM") for server in servers)
        assert most - resident < 24 << 20  # The first rank alone queued 69 MB.
