"""mode="async" applies each push on arrival, and staleness= bounds how far a worker runs ahead."""

import time

import numpy as np
import pytest

import gradkv
from support.servers import Server
from support.threads import job_on, on_each
from support.workers import NOTICE_S, call_all, launcher_on

LENGTH = 150_001  # Two chunks on each server.
PATTERN = (np.arange(LENGTH) % 7 + 1).astype("float32")


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield first, second


def start_counting(stores):
    """Makes "w", which then holds the total of what `add` was given, times the pattern."""

    def start(kv):
        kv.init("w", np.zeros(LENGTH, "float32"))
        kv.set_optimizer(gradkv.SGD(lr=1))

    on_each(stores, start)


def add(kv, amount, **options):
    out = np.empty(LENGTH, "float32")
    return out, kv.pushpull("w", -amount * PATTERN, out=out, **options)


def holds(array, total):
    return np.array_equal(array, total * PATTERN)


def is_held_back(handle):
    time.sleep(0.2)
    return not handle.done()


@pytest.mark.parametrize("options", [{"mode": "async"}, {"staleness": 1}], ids=str)
def test_each_push_is_applied_exactly_once(servers, options):
    def train(kv):
        amount = 100**kv.rank  # Each rank has its own two digits of the total.
        for step in range(1, 41):
            if step % 2:
                kv.push("w", -amount * PATTERN)
            else:
                counts = add(kv, amount)[0] / PATTERN // amount % 100
                assert (counts == step).all(), "a worker must see all of its own pushes"
        kv.barrier()
        return kv.pull("w")

    with job_on(*servers, workers=3, **options) as stores:
        assert [kv.mode for kv in stores] == ["async"] * 3
        start_counting(stores)
        assert all(holds(result, 404040) for result in on_each(stores, train))


def test_a_worker_needs_no_other_and_sees_what_has_been_applied(servers):
    with job_on(*servers, workers=2, mode="async") as (fast, slow):
        start_counting([fast, slow])
        for step in range(1, 6):
            fast.push("w", -PATTERN)
            assert holds(fast.pull("w"), step)
        assert holds(slow.pull("w"), 5)
        assert holds(add(fast, 1)[0], 6)
        assert holds(add(fast, 1)[0], 7)
        assert holds(add(slow, 100)[0], 107)
        assert servers[0].status()["jobs"][0]["max_staleness"] == 2
        slow.close()
        assert holds(add(fast, 1)[0], 108)


def test_the_state_of_a_rule_advances_with_each_push(servers):
    with job_on(*servers, workers=2, mode="async") as stores:
        start_counting(stores)
        on_each(stores, lambda kv: kv.set_optimizer(gradkv.SGD(lr=1, momentum=0.5), reset=True))
        velocity = total = 0
        for rank, amount in [(0, 8), (1, 16), (1, 4), (0, 32)]:
            velocity = velocity / 2 + amount
            total += velocity
            assert holds(add(stores[rank], amount)[0], total)


def test_a_push_with_no_optimizer_is_refused_and_changes_nothing(servers):
    with job_on(*servers, mode="async") as (kv,):
        kv.init("w", PATTERN)
        with pytest.raises(gradkv.Error, match=r'"w".*optimizer') as caught:
            kv.push("w", PATTERN)
        assert caught.value.code == "failed_precondition"
        assert "async" in caught.value.message
        kv.set_optimizer(gradkv.SGD(lr=1))
        assert holds(add(kv, 2)[0], 3)


def test_staleness_holds_back_exactly_a_worker_that_is_further_ahead(servers):
    staleness = 2
    with job_on(*servers, workers=3, staleness=staleness) as stores:
        fast, *others = stores
        start_counting(stores)
        for step in range(1, staleness + 1):
            assert holds(add(fast, 1)[0], step)
        for lap in (1, 2):
            out, handle = add(fast, 1, wait=False)
            handles = [handle]
            for kv in others:  # The slowest counts, not the first to move.
                assert is_held_back(handle)
                handles.append(add(kv, 100, wait=False)[1])
            for each in handles:
                each.wait()
            assert holds(out, staleness + 201 * lap), "it must get the pushes that it waited for"


def test_a_worker_that_leaves_releases_those_that_it_held_back(servers):
    with job_on(*servers, workers=2, staleness=1) as (fast, leaver):
        start_counting([fast, leaver])
        add(fast, 1)
        out, handle = add(fast, 1, wait=False)
        assert is_held_back(handle)
        leaver.close()
        handle.wait()
        assert holds(out, 2)
        assert holds(add(fast, 1)[0], 3)


def test_a_worker_held_back_past_the_timeout_names_the_slow_rank(servers):
    with launcher_on(*servers, staleness=1, timeout=1) as launcher:
        fast, _ = workers = launcher.join(launcher.spawn(2))
        call_all(workers, "init")
        assert fast.call("step") == [1]
        deadline = time.monotonic() + 1 + NOTICE_S
        fast.send("step")
        fast.expect_error("deadline_exceeded", '"w"', "rank 1", by=deadline)


def test_a_death_fails_an_async_job_too(servers):
    with launcher_on(*servers, mode="async") as launcher:
        survivor, victim = workers = launcher.join(launcher.spawn(2))
        call_all(workers, "init")
        deadline = victim.kill()
        for server in servers:
            server.wait_for(lambda status: not status["jobs"])
        survivor.send("step")
        survivor.expect_error("unavailable", "rank 1", by=deadline)


def test_a_barrier_finishes_every_workers_pushes(servers):
    def push_and_barrier(kv):
        for _ in range(20 if kv.rank == 0 else 0):
            kv.push("w", -PATTERN)
        kv.barrier()
        return kv.pull("w")

    with job_on(*servers, workers=2, mode="async") as stores:
        start_counting(stores)
        assert all(holds(value, 20) for value in on_each(stores, push_and_barrier))
