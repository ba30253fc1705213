"""A killed worker is named on the others within two seconds, and its job can start again."""

import signal
from pathlib import Path

import pytest
from crew import call_all


def is_running(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("shared", [True, False], ids=["empty", "ordinary"])
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_worker_killed_while_training_is_named(crew, victim, shared):
    workers = crew.join(crew.spawn(3))
    call_all(workers, "init", length=2_000_000, shared=shared)
    call_all(workers, "train")
    deadline = workers.pop(victim).kill()
    for worker in workers:
        first = worker.expect_error("unavailable", f"rank {victim}", by=deadline)
        for command in ("pull", "push", "barrier"):
            worker.send(command)
            worker.expect_error("unavailable", first["message"])
    assert [worker.exit() for worker in workers] == [0, 0]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("command", "arguments"), [("barrier", {}), ("step", {}), ("step", {"wait": False})], ids=str
)
def test_a_death_ends_any_wait(crew, victim, command, arguments):
    workers = crew.start(2)
    survivor = workers[1 - victim]
    survivor.send(command, **arguments)
    survivor.expect_blocked()
    survivor.expect_error("unavailable", f"rank {victim}", by=workers[victim].kill())


@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_killed_after_its_push_gives_no_half_updated_result(crew, victim):
    workers = crew.start(2)
    workers[victim].call("push")
    deadline = workers.pop(victim).kill()
    workers[0].send("step")
    workers[0].expect_error("unavailable", f"rank {victim}", by=deadline)


def test_a_death_is_named_while_rank_zero_is_closing(crew):
    first, second, third = crew.start(3)
    for worker in (first, third):
        worker.call("push")
    third.signal(signal.SIGSTOP)  # It owes its shard of the round, which the others can finish.
    first.send("close")
    second.send("step")
    second.expect_blocked()
    second.expect_error("unavailable", "rank 2", by=third.kill())


@pytest.mark.parametrize("victim", [0, 1])
def test_a_forked_child_hides_no_death_and_keeps_no_name(crew, victim):
    workers = crew.start(2)
    sleeper = workers[victim].call("fork_sleeper")
    survivor = workers[1 - victim]
    survivor.send("step")
    survivor.expect_error("unavailable", f"rank {victim}", by=workers[victim].kill())
    survivor.kill()
    crew.start(2, timeout=5)
    assert is_running(sleeper)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_forked_child_is_refused_and_its_exit_harms_nobody(crew, rank):
    workers = crew.start(2)
    workers[rank].send("in_child", name="step")
    workers[rank].expect_error("failed_precondition", "fork")
    assert workers[rank].result() == 0
    assert workers[rank].call("read") == [2]
    assert call_all(workers, "step") == [[4], [4]]


def test_a_restarted_job_starts_empty(crew):
    old = crew.start(2)
    old[1].call("push")  # An open round, which must not count in the new attempt.
    old[1].signal(signal.SIGSTOP)
    old[0].kill()
    new = crew.start(2)
    old[1].signal(signal.SIGCONT)
    old[1].send("step")
    old[1].expect_error("unavailable", "rank 0")
    assert call_all(new, "step") == [[4], [4]]


def test_survivors_can_join_a_new_attempt_under_the_same_name(crew):
    survivor, victim = crew.start(2)
    victim.kill()
    survivor.send("step")
    survivor.expect_error("unavailable", "rank 1")
    survivor.call("close")
    workers = crew.join([survivor, *crew.spawn(1)], timeout=5)
    call_all(workers, "init")
    assert call_all(workers, "step") == [[2], [2]]
