"""A checkpoint streams: a large key needs no second copy, in a worker or a server."""

import os
import re
from pathlib import Path

import numpy as np
from checkpoint_support import MIB, Job, on_each_backend, save_toy

import gradkv

LENGTH = 32 * MIB  # In float32, 128 MiB: half of it on each of two owners.
ALLOWANCE = 48 * MIB


def resident(pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def most_extra_memory(job, pids, call, *arguments):
    """How far any process or ledger rises during the call.

    Rank 0 reads the others' shards in place, which counts as resident and takes no memory. So
    shared memory is left to the ledger.
    """
    job.each(gradkv.Store.reset_peak)
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Starts VmHWM again.
    before = [resident(pid, "VmRSS") - resident(pid, "RssShmem") for pid in pids]
    call(*arguments)
    most = [resident(pid, "VmHWM") - resident(pid, "RssShmem") for pid in pids]
    extra = [peak - start for peak, start in zip(most, before, strict=True)]
    for usage in (usage for places in job.each(gradkv.Store.memory) for usage in places):
        extra.append(usage["peak"] - usage["weights"] - usage["optimizer_state"])
    return max(extra)


@on_each_backend
def test_a_large_key_passes_through_a_small_window(placement, servers, folder):
    pids = [os.getpid(), *(server.process.pid for server in servers)]
    ends = [0, LENGTH // 2, LENGTH - 1]

    def step(kv):
        kv.push_rows("w", ends, np.ones(3, np.float32))
        return kv.pull_rows("w", ends).tolist()

    with Job(placement, servers) as job:
        job.each(lambda kv: kv.init("w", shape=LENGTH, initializer=gradkv.Constant(5)))
        job.each(gradkv.Store.set_optimizer, gradkv.SGD(lr=1))
        assert most_extra_memory(job, pids, job.save, folder) < ALLOWANCE
        assert job.agreed(step) == [3, 3, 3]
        assert most_extra_memory(job, pids, job.load, folder) < ALLOWANCE
        assert job.agreed(step) == [3, 3, 3]


@on_each_backend
def test_saves_and_loads_keep_no_descriptors_or_memory(placement, servers, folder):
    def cycle():
        job.load(folder)
        job.save(folder)
        job.refused(lambda kv: kv.load(folder / "absent"), "not_found")
        totals = [usage["total"] for places in job.each(gradkv.Store.memory) for usage in places]
        paths = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        assert not [path for path in paths if path.startswith(str(folder.resolve()))]
        return totals

    save_toy(folder, 1)
    with Job(placement, servers) as job:
        assert [cycle() for _ in range(2)][1] == cycle()
