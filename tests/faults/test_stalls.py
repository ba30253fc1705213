"""Workers that freeze, are interrupted or leave early."""

import signal
import time

import pytest
from crew import NOTICE_S, call_all


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_worker_is_named_at_the_timeout(crew, frozen):
    workers = crew.start(3, timeout=1.5)
    sleeper = workers.pop(frozen)
    sleeper.signal(signal.SIGSTOP)
    start = time.monotonic()
    for worker in workers:
        worker.send("step")
    phrases = ['"w"', "round 2", f"rank {frozen}"]
    for worker in workers:
        reply = worker.expect_error("deadline_exceeded", *phrases, by=start + 1.5 + NOTICE_S)
        assert reply["time"] >= start + 1.5
    sleeper.signal(signal.SIGCONT)
    sleeper.send("step")
    sleeper.expect_error("deadline_exceeded", *phrases)


def test_a_thawed_owner_does_not_write_to_tensors_that_were_given_back(crew):
    waiter, sleeper = crew.start(2, timeout=1.5)
    sleeper.send("step")
    sleeper.expect_blocked()
    sleeper.signal(signal.SIGSTOP)  # Its gradient is in, so on waking it has a whole round to run.
    waiter.send("step")
    waiter.expect_error("deadline_exceeded", "rank 1")
    waiter.call("fill", value=99)
    sleeper.signal(signal.SIGCONT)
    sleeper.expect_error("deadline_exceeded")
    assert sleeper.exit() == 0
    assert waiter.call("read") == [99]


def test_a_pause_within_the_timeout_is_no_fault(crew):
    waiter, sleeper = crew.start(2)
    sleeper.send("step")
    sleeper.expect_blocked()
    sleeper.signal(signal.SIGSTOP)
    waiter.send("step")
    assert not waiter.has_replied(1.5)  # Both are in a call for longer than a deadlock takes.
    sleeper.signal(signal.SIGCONT)
    assert [waiter.result(), sleeper.result()] == [[4], [4]]


@pytest.mark.parametrize(
    ("command", "arguments"), [("barrier", {}), ("step", {}), ("step", {"wait": False})], ids=str
)
def test_ctrl_c_ends_a_wait_and_fails_every_rank(crew, command, arguments):
    waiting, interrupted, idle = crew.start(3)
    for worker in (waiting, interrupted):
        worker.send(command, **arguments)
    interrupted.expect_blocked()
    deadline = interrupted.signal(signal.SIGINT)
    interrupted.expect_error("KeyboardInterrupt", by=deadline)
    waiting.expect_error("cancelled", "rank 1", by=deadline)
    for worker in (idle, interrupted):
        worker.send("step")
        worker.expect_error("cancelled")
    assert interrupted.exit() == 0


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_join(crew, rank):
    (worker,) = crew.spawn(1)
    crew.send_create(worker, rank, 2)
    worker.expect_blocked()
    worker.expect_error("KeyboardInterrupt", by=worker.signal(signal.SIGINT))


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_worker_that_exits_early_is_named_by_those_who_need_it(crew, leaver):
    workers = crew.start(3)
    gone = workers.pop(leaver)
    workers[0].send("step")
    assert gone.exit() == 0
    deadline = time.monotonic() + NOTICE_S
    workers[1].send("step")
    for worker in workers:
        worker.expect_error("aborted", f"rank {leaver}", by=deadline)


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_normal_exit_finishes_its_pushes_and_harms_nobody(crew, leaver):
    workers = crew.start(3)
    gone = workers.pop(leaver)
    gone.call("push")
    gone.process.stdin.close()
    gone.expect_blocked()
    call_all(workers, "push")
    assert gone.exit() == 0
    assert call_all(workers, "pull") == [[6], [6]]
    assert call_all(workers, "close") == [None, None]
