"""Workers that freeze, are late, are interrupted or leave early."""

import re
import signal
import time

import pytest

from support.backends import on, on_each_backend, on_each_route
from support.injection import EVEN_LENGTH, Fault
from support.processes import HANG_TIMEOUT_S
from support.workers import call_all, inject

TIMEOUT_S = 1.5


def await_warnings(capfd, pattern, count=1):
    """The first matches of `pattern` in what the workers log."""
    log, deadline = "", time.monotonic() + HANG_TIMEOUT_S
    while len(found := re.findall(pattern, log)) < count:
        assert time.monotonic() < deadline, log
        time.sleep(0.02)
        log += capfd.readouterr().err
    return found[:count]


@on_each_route
def test_a_stall_warns_with_the_key_and_the_ranks_and_is_no_fault(launcher, capfd):
    (waiter,) = launcher.spawn(1, variables={"GRADKV_STALL_WARNING": "0.2", "GRADKV_LOG": "warn"})
    first, second, third = others = launcher.spawn(3)
    workers = launcher.join([first, waiter, second, third])
    call_all(workers, "init")
    for worker in (waiter, second):
        worker.send("step")
    await_warnings(capfd, r'waiting for ranks 0 and 3 in round 1 of "w" .* timeout is 60 s', 2)
    first.send("step")
    await_warnings(capfd, r'waiting for rank 3 in round 1 of "w"')
    third.send("step")
    assert [worker.result() for worker in workers] == [[4]] * 4
    waiter.send("barrier")
    await_warnings(capfd, "waiting for ranks 0, 2 and 3 in barrier")
    call_all(others, "barrier")
    waiter.result()


@on_each_backend
def test_a_frozen_worker_is_warned_of_halfway_and_named_at_the_timeout(launcher, capfd):
    (waiter,) = launcher.spawn(1, variables={"GRADKV_LOG": "warn"})
    sleeper, bystander = launcher.spawn(2)
    for rank, worker in enumerate((sleeper, waiter, bystander)):
        launcher.send_create(worker, rank, 3, timeout=TIMEOUT_S if worker is waiter else 60)
    workers = [sleeper, waiter, bystander]
    assert [worker.result() for worker in workers] == [None] * 3
    call_all(workers, "init")
    inject(workers, Fault("freeze", rank=0, step=2))
    start = time.monotonic()
    for worker in workers:
        worker.send("step_to", last=2)
    assert sleeper.result() == "struck"
    phrases = ['"w"', "round 2", "rank 0"]
    for worker in (waiter, bystander):
        assert worker.expect_error("deadline_exceeded", *phrases)["time"] >= start + TIMEOUT_S
    await_warnings(capfd, r'still waiting for ranks? 0.* in round 2 of "w"')
    sleeper.thaw()
    sleeper.expect_error("deadline_exceeded", *phrases)


@on("local", "device", "host_sum")  # The routes on which a worker does a part of the others' round.
def test_a_thawed_owner_does_not_write_to_tensors_that_were_given_back(launcher):
    waiter, sleeper = launcher.start(2, timeout=TIMEOUT_S)
    sleeper.send("step")
    sleeper.expect_blocked()
    sleeper.signal(signal.SIGSTOP)  # Its gradient is in, so on waking it has a whole round to run.
    waiter.send("step")
    waiter.expect_error("deadline_exceeded", "rank 1")
    waiter.call("fill", value=99)
    sleeper.signal(signal.SIGCONT)
    sleeper.expect_error("deadline_exceeded")
    sleeper.call("close")
    assert waiter.call("read") == [99]


@on("local", "host_sum")  # The routes on which a worker writes to the others' tensors.
def test_an_owner_that_thaws_in_the_middle_of_its_pass_cannot_reach_the_next_attempt(launcher):
    survivor, sleeper = workers = launcher.join(launcher.spawn(2))
    call_all(workers, "init", length=EVEN_LENGTH)
    inject(workers, Fault("freeze", rank=1, step=1, point="mid_pass"))
    for worker in workers:
        worker.send("step")
    assert sleeper.result() == "struck"
    survivor.expect_blocked()
    survivor.signal(signal.SIGINT)
    survivor.expect_error("KeyboardInterrupt")
    survivor.call("close")
    workers = launcher.join([survivor, *launcher.spawn(1)])
    call_all(workers, "init")
    sleeper.thaw()
    sleeper.expect_error("cancelled", "rank 0")
    assert call_all(workers, "read") == [[0], [0]]
    assert call_all(workers, "step") == [[2], [2]]


@on_each_backend
def test_a_pause_in_the_middle_of_a_pass_is_no_fault(launcher):
    workers = launcher.join(launcher.spawn(2))
    call_all(workers, "init", length=EVEN_LENGTH)
    sleeper = inject(workers, Fault("freeze", rank=1, step=2, point="mid_pass"))
    for worker in workers:
        worker.send("step_to", last=4)
    assert sleeper.result() == "struck"
    assert not workers[0].has_replied(1.3)  # Both are in a call for longer than a deadlock takes.
    sleeper.thaw()
    assert [worker.result() for worker in workers] == [None, None]
    assert call_all(workers, "read") == [[8], [8]]


@on_each_backend
@pytest.mark.parametrize(
    ("command", "arguments"), [("barrier", {}), ("step", {}), ("step", {"wait": False})], ids=str
)
def test_ctrl_c_ends_a_wait_and_fails_every_rank(launcher, command, arguments):
    waiting, interrupted, idle = launcher.start(3)
    for worker in (waiting, interrupted):
        worker.send(command, **arguments)
    interrupted.expect_blocked()
    interrupted.signal(signal.SIGINT)
    interrupted.expect_error("KeyboardInterrupt")
    waiting.expect_error("cancelled", "rank 1")
    for worker in (idle, interrupted):
        worker.send("step")
        worker.expect_error("cancelled")


@on_each_backend
@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_join(launcher, rank):
    (worker,) = launcher.spawn(1)
    launcher.send_create(worker, rank, 2)
    worker.expect_blocked()
    worker.signal(signal.SIGINT)
    worker.expect_error("KeyboardInterrupt")


@on_each_backend
@pytest.mark.parametrize("rank", [0, 2])
def test_a_worker_that_exits_early_is_named_by_those_who_need_it(launcher, rank):
    workers = launcher.start(3)
    leaver = inject(workers, Fault("exit_early", rank, step=3))
    for worker in workers:
        worker.send("step_to", last=3)
    assert leaver.result() == "struck"
    workers.remove(leaver)
    for worker in workers:
        worker.expect_error("aborted", f"rank {rank}", "round 3")
    assert leaver.exit() == 0


@on_each_backend
@pytest.mark.parametrize("leaver", [0, 2])
def test_a_normal_exit_finishes_its_pushes_and_harms_nobody(launcher, leaver):
    workers = launcher.start(3)
    gone = workers.pop(leaver)
    gone.call("push")
    gone.process.stdin.close()
    gone.expect_blocked()
    call_all(workers, "push")
    assert gone.exit() == 0
    assert call_all(workers, "pull") == [[6], [6]]
    assert call_all(workers, "close") == [None, None]
