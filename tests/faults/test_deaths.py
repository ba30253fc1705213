"""A killed worker is named on the others, and its job can start again.

The timeout is longer than a test waits for a reply, so no error here comes from it.
tests/soak/test_detection.py measures how soon they come.
"""

import signal

import pytest

from support.backends import on, on_each_backend, on_each_route, on_one_host
from support.injection import EVEN_LENGTH, Fault
from support.processes import state_of
from support.workers import call_all, inject


@on_each_route
@pytest.mark.parametrize(
    ("rank", "point"), [(1, "pushed"), (0, "mid_pass"), (2, "mid_pass"), (0, "before_publish")]
)
def test_half_updated_weights_are_neither_returned_nor_saved(launcher, rank, point, tmp_path):
    workers = launcher.join(launcher.spawn(3))
    call_all(workers, "init", length=EVEN_LENGTH)
    victim = inject(workers, Fault("kill", rank, step=3, point=point))
    for worker in workers:
        worker.send("step_to", last=9)  # It ends at any result that is not the whole round's.
    assert victim.result() == "struck"
    workers.remove(victim)
    for worker in workers:
        first = worker.expect_error("unavailable", f"rank {rank}")
        assert worker.call("count_steps") <= 3  # It may have had all that it needed for step 3.
        worker.send("store", method="save", arguments=[str(tmp_path)])
        worker.expect_error("unavailable", first["message"])
    assert list(tmp_path.iterdir()) == []
    assert victim.exit() == -signal.SIGKILL


@on("local")
@pytest.mark.parametrize("shared", [True, False], ids=["empty", "ordinary"])
def test_a_round_is_not_published_before_its_last_shard(launcher, shared):
    workers = launcher.join(launcher.spawn(2))
    call_all(workers, "init", length=EVEN_LENGTH, shared=shared)
    victim = inject(workers, Fault("freeze", rank=1, step=1, point="before_publish"))
    for worker in workers:
        worker.send("step")
    assert victim.result() == "struck"
    workers[0].expect_blocked()
    victim.kill()
    workers[0].expect_error("unavailable", "rank 1")


@on_each_route
def test_a_worker_killed_while_training_is_named_by_every_later_call(launcher):
    workers = launcher.join(launcher.spawn(3))
    call_all(workers, "init", length=2_000_000, shared=False)
    call_all(workers, "train")
    workers.pop(1).kill()
    for worker in workers:
        first = worker.expect_error("unavailable", "rank 1")
        for command in ("pull", "push", "barrier"):
            worker.send(command)
            worker.expect_error("unavailable", first["message"])
    assert workers[0].exit() == 0


@on_each_backend
@pytest.mark.parametrize(
    ("victim", "command", "arguments"),
    [(1, "barrier", {}), (0, "step", {}), (1, "step", {"wait": False})],
    ids=str,
)
def test_a_death_ends_any_wait(launcher, victim, command, arguments):
    workers = launcher.start(2)
    survivor = workers[1 - victim]
    survivor.send(command, **arguments)
    survivor.expect_blocked()
    workers[victim].kill()
    survivor.expect_error("unavailable", f"rank {victim}")


@on_each_route
def test_a_death_is_named_while_every_other_rank_is_frozen(launcher):
    first, victim, frozen, waiter = launcher.start(4)
    for worker in (first, frozen):
        worker.signal(signal.SIGSTOP)
    waiter.send("step")
    victim.kill()
    waiter.expect_error("unavailable", "rank 1")
    for worker in (first, frozen):
        worker.signal(signal.SIGCONT)
        worker.send("step")
        worker.expect_error("unavailable", "rank 1")


@on_one_host
def test_a_death_is_named_while_rank_zero_is_closing(launcher):
    first, second, third = launcher.start(3)
    for worker in (first, third):
        worker.call("push")
    third.signal(signal.SIGSTOP)  # It owes its shard of the round, which the others can finish.
    first.send("close")
    second.send("step")
    second.expect_blocked()
    third.kill()
    second.expect_error("unavailable", "rank 2")


@on_each_route
@pytest.mark.parametrize("victim", [0, 1])
def test_a_forked_child_hides_no_death_and_keeps_no_name(launcher, victim):
    workers = launcher.start(2)
    sleeper = workers[victim].call("fork_sleeper")
    survivor = workers[1 - victim]
    survivor.send("step")
    workers[victim].kill()
    survivor.expect_error("unavailable", f"rank {victim}")
    survivor.call("close")
    workers = launcher.join([survivor, *launcher.spawn(1)])
    call_all(workers, "init")
    assert call_all(workers, "step") == [[2], [2]]
    assert state_of(sleeper) != "Z"


@on_each_route
def test_a_forked_child_is_refused_and_its_exit_harms_nobody(launcher):
    workers = launcher.start(3)
    for worker in workers:
        worker.send("in_child", name="step")
        worker.expect_error("failed_precondition", "fork")
        assert worker.result() == 0
        assert worker.call("read") == [3]
    assert call_all(workers, "step") == [[6]] * 3


@on_each_route
def test_a_restarted_job_starts_empty(launcher):
    old = launcher.start(2)
    old[1].call("push")  # An open round, which must not count in the new attempt.
    old[1].signal(signal.SIGSTOP)
    old[0].kill()
    new = launcher.start(2)
    old[1].signal(signal.SIGCONT)
    old[1].send("step")
    old[1].expect_error("unavailable", "rank 0")
    assert call_all(new, "step") == [[4], [4]]
