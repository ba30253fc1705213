"""The rendezvous: two jobs on a host, and ranks that are missing, doubled or mismatched."""

import pytest

from support.backends import on_each_backend, on_one_host
from support.workers import call_all


@on_each_backend
@pytest.mark.parametrize("differs", ["job", "name"])
def test_stores_with_different_names_never_rendezvous(launcher, differs):
    workers = launcher.spawn(4)
    ours, theirs = workers[:2], workers[2:]
    other = {differs: f"{launcher.job}-other"}
    # Each rank 0 could complete its job with the other's rank 1, which comes first.
    launcher.send_create(ours[0], 0, 2)
    launcher.send_create(theirs[1], 1, 2, **other)
    ours[0].expect_blocked()
    launcher.send_create(ours[1], 1, 2)
    launcher.send_create(theirs[0], 0, 2, **other)
    assert [worker.result() for worker in workers] == [None] * 4
    call_all(workers, "init")
    assert call_all(ours, "step") == [[2], [2]]
    ours[0].kill()
    assert call_all(theirs, "step") == [[2], [2]]


@on_each_backend
def test_a_live_name_is_refused_and_its_job_goes_on(launcher):
    running = launcher.start(2)
    newcomers = launcher.spawn(1, variables={"GRADKV_JOIN_WAIT": "0.5"}) + launcher.spawn(1)
    launcher.send_create(newcomers[0], 0, 2)
    launcher.send_create(newcomers[1], 1, 2, timeout=1)
    newcomers[0].expect_error("already_exists", launcher.job, "GRADKV_JOIN_WAIT", "0.5 s")
    newcomers[1].expect_error("already_exists", launcher.job, "45 s within the timeout")
    assert call_all(running, "step") == [[4], [4]]


@on_each_backend
def test_a_new_attempt_waits_for_the_old_one_to_free_the_name(launcher):
    old, new = launcher.start(2), launcher.spawn(2)
    for rank, worker in enumerate(new):
        launcher.send_create(worker, rank, 2)
    new[0].expect_blocked()
    call_all(old, "close")
    assert [worker.result() for worker in new] == [None, None]
    call_all(new, "init")
    assert call_all(new, "step") == [[2], [2]]


@on_each_backend
@pytest.mark.parametrize("twice", [0, 1])
def test_a_duplicate_rank_fails_the_join(launcher, twice):
    *early, duplicate = workers = launcher.spawn(3)
    for rank, worker in enumerate(early):
        launcher.send_create(worker, rank, 3)
    early[0].expect_blocked()
    launcher.send_create(duplicate, twice, 3)
    for worker in workers:
        worker.expect_error("already_exists", f"rank {twice}")


@on_one_host
def test_different_world_sizes_fail_the_join(launcher):
    workers = launcher.spawn(2)
    launcher.send_create(workers[0], 0, 2)
    launcher.send_create(workers[1], 1, 3)
    for worker in workers:
        worker.expect_error("failed_precondition", "rank 0", "rank 1", "2", "3")


def test_different_backends_fail_the_join(launcher):
    workers = launcher.spawn(2)
    launcher.send_create(workers[0], 0, 2)
    launcher.send_create(workers[1], 1, 2, type="device", devices=["emu:0"])
    for worker in workers:
        worker.expect_error("failed_precondition", "rank 0", "rank 1", '"local"', '"device"')


@on_each_backend
def test_a_join_that_times_out_names_the_missing_ranks(launcher):
    workers = launcher.spawn(2)
    launcher.send_create(workers[0], 0, 4, timeout=1)
    launcher.send_create(workers[1], 2, 4)
    for worker in workers:
        worker.expect_error("deadline_exceeded", "ranks 1 and 3")


@on_each_backend
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_while_joining_is_named(launcher, victim):
    workers = launcher.spawn(2)
    for rank, worker in enumerate(workers):
        launcher.send_create(worker, rank, 3)
    assert not workers[0].has_replied(0.5)
    workers.pop(victim).kill()
    workers[0].expect_error("unavailable", f"rank {victim}")
