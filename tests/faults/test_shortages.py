"""A rank that runs short of memory or disk, and one that runs far ahead of the others."""

import os
import shlex

from support.backends import on_each_backend, on_one_host
from support.injection import Fault
from support.workers import call_all, inject


def strike(workers, fault):
    """Takes the workers through the step in which a fault that they survive strikes."""
    victim = inject(workers, fault)
    for worker in workers:
        worker.send("step_to", last=fault.step)
    assert victim.result() == "struck"
    assert [worker.result() for worker in workers] == [None] * len(workers)


@on_each_backend
def test_a_key_of_thrice_the_hosts_memory_is_refused_and_training_goes_on(launcher):
    workers = launcher.start(2)
    length = 3 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
    for worker in workers:
        worker.send("store", method="init", arguments=["huge"], shape=length, dtype="float64")
    for worker in workers:
        worker.expect_error("resource_exhausted", "iB")
    assert call_all(workers, "step") == [[4], [4]]


@on_one_host  # A server's shortage is in tests/servers.
def test_one_rank_short_of_memory_refuses_a_key_for_all_and_training_goes_on(launcher):
    workers = launcher.start(2)
    strike(workers, Fault("short_memory", rank=1, step=2))
    for worker in workers:
        worker.send("store", method="init", arguments=["large"], shape=2**26)
    for worker in workers:
        worker.expect_error("resource_exhausted", "rank 1")
    assert call_all(workers, "step") == [[6], [6]]


@on_each_backend
def test_a_disk_that_fills_during_training_stops_only_the_saves(launcher, unshare, tmp_path):
    small_disk = unshare("--mount", f"mount -t tmpfs -o size=2m disk {shlex.quote(str(tmp_path))}")
    workers = launcher.start(1, small_disk)
    folder = [str(tmp_path / "checkpoint")]
    workers[0].call("store", method="save", arguments=folder)
    strike(workers, Fault("full_disk", rank=0, step=3, folder=str(tmp_path)))
    workers[0].send("store", method="save", arguments=folder)
    workers[0].expect_error("resource_exhausted", *folder)
    assert workers[0].call("step") == [4]
    workers[0].call("store", method="load", arguments=folder)
    assert workers[0].call("pull") == [1]


@on_each_backend
def test_10000_calls_ahead_of_a_sleeping_rank_are_bounded_and_none_is_lost(launcher):
    fast, slow = workers = launcher.join(launcher.spawn(2))
    keys = list(range(100))
    call_all(workers, "init_counters", keys=keys)
    before = fast.call("store", method="memory")
    accepted, refusals = fast.call("queue_calls", keys=keys, rounds=100)
    assert accepted == len(keys) + 4096  # One is open for each key, and the limit waits behind.
    assert [(code, "4096" in text) for code, text in refusals] == [("resource_exhausted", True)]
    assert fast.call("store", method="memory")[0]["total"] - before[0]["total"] < 4 << 20
    fast.send("finish_calls", keys=keys, rounds=100)
    slow.send("finish_calls", keys=keys[::-1], rounds=100)
    assert [worker.result() for worker in workers] == [10_000, 10_000]
