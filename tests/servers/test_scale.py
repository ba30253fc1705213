"""Many workers and many queued calls: exact results in bounded memory."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from fleet import DIE_WITH_PARENT, PATIENCE_S
from workers import addresses, await_nothing_held, on_each, resident_bytes, stores_on

import gradkv

CROWD = str(Path(__file__).with_name("crowd.py"))


@contextlib.contextmanager
def crowd(servers, world_size, first, count):
    arguments = [",".join(addresses(servers)), *map(str, (world_size, first, count))]
    with subprocess.Popen(
        [*DIE_WITH_PARENT, sys.executable, CROWD, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_32_workers_finish_360_exact_rounds_in_flat_memory(start_server):
    servers = [start_server(), start_server()]
    with contextlib.ExitStack() as stack:
        crowds = [stack.enter_context(crowd(servers, 32, first, 8)) for first in range(0, 32, 8)]

        def run(rounds, total):
            for process in crowds:
                process.stdin.write(b"%d\n" % rounds)
            assert [process.stdout.readline() for process in crowds] == [b"%d\n" % total] * 4
            statuses = [server.status() for server in servers]
            for (job,) in (status["jobs"] for status in statuses):
                assert (len(job["workers"]), job["sources"], job["rounds"]) == (32, 32, total)
            return [status["memory"] for status in statuses], sum(map(resident_bytes, servers))

        early_ledgers, early_resident = run(200, total=200)  # malloc and gRPC are still growing.
        ledgers, resident = run(160, total=360)
        assert ledgers == early_ledgers
        assert resident - early_resident < 8 << 20  # 350 MB have come in between.
        for process in crowds:
            process.stdin.close()
        assert [process.wait(PATIENCE_S) for process in crowds] == [0] * 4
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
            assert first_has_queued_all.wait(PATIENCE_S)
        calls = []
        for key, length in keys:  # So each rank's first calls need the other's last.
            for step in range(1, rounds + 1):
                value = np.full(length, -(key + kv.rank), "float32")
                calls.append((kv.pushpull(key, value, wait=False), value, step * (2 * key + 1)))
        first_has_queued_all.set()
        for handle, value, expected in calls:
            handle.wait()
            assert (value == expected).all()

    with stores_on(servers, 2, host_sum=host_sum) as stores:
        on_each(stores, prepare)
        ledgers = [server.status()["memory"] for server in servers]
        resident = sum(map(resident_bytes, servers))
        on_each(stores, run)
        assert [server.status()["memory"] for server in servers] == ledgers
        most = sum(resident_bytes(server, "VmHWM") for server in servers)
        assert most - resident < 24 << 20  # The first rank alone queued 69 MB.
