"""Servers and workers that die, freeze or disagree. Each error names who, and the cause."""

import os
import signal
import socket
import time

import pytest
from fleet import Server
from workers import (
    NOTICE_S,
    addresses,
    await_nothing_held,
    await_workers,
    call_all,
    crew_on,
    job_of,
)

KEEPALIVE_S = 2
IMPATIENT = {"GRADKV_KEEPALIVE": str(KEEPALIVE_S)}
LARGE = 8_000_000  # Elements: more than the sockets' buffers hold.


@pytest.fixture(scope="module")
def _shared_pair():
    with Server() as first, Server() as second:
        yield first, second


@pytest.fixture
def pair(_shared_pair):
    """Two servers, which must hold nothing once the test's workers have gone."""
    yield _shared_pair
    for server in _shared_pair:
        await_nothing_held(server)


@pytest.fixture
def crew(pair):
    with crew_on(*pair) as made:
        yield made


def freeze(server):
    """Returns the time by which impatient workers must have given it up."""
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)
    return time.monotonic() + KEEPALIVE_S + NOTICE_S


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_server_is_named_and_the_other_frees_the_job(start_server, victim):
    servers = [start_server(), start_server()]
    with crew_on(*servers) as crew:
        workers = crew.join(crew.spawn(2))
        call_all(workers, "init", length=2_000_000)
        call_all(workers, "train")
        dead = servers.pop(victim)
        deadline = time.monotonic() + NOTICE_S
        dead.kill()
        for worker in workers:
            first = worker.expect_error("unavailable", dead.address, by=deadline)
            for command in ("pull", "push", "barrier"):
                worker.send(command)
                worker.expect_error("unavailable", first["message"])
        assert dead.address in await_nothing_held(servers[0])["failures"][0]["message"]
        assert [worker.exit() for worker in workers] == [0, 0]


def test_a_restarted_server_gives_the_old_job_nothing_and_serves_a_new_one(start_server):
    first, second = start_server(), start_server()
    with crew_on(first, second) as crew:
        workers = crew.start(2)
        for worker in workers:
            worker.signal(signal.SIGSTOP)  # So that the port is open again before they look.
        second.kill()
        restarted = start_server("--listen", second.address)
        for worker in workers:
            worker.signal(signal.SIGCONT)
            worker.send("pull")
            worker.expect_error("unavailable", second.address)
        assert restarted.status()["jobs"] == []
        call_all(workers, "close")
        call_all(crew.join(workers), "init")
        assert call_all(workers, "step") == [[2], [2]]


@pytest.mark.parametrize(("victim", "length"), [(0, 100_000), (1, LARGE)])
def test_a_frozen_server_is_given_up_at_the_keepalive(start_server, victim, length):
    servers = [start_server(), start_server()]
    with crew_on(*servers) as crew:
        workers = crew.join(crew.spawn(2, variables=IMPATIENT))
        call_all(workers, "init", length=length)
        deadline = freeze(servers[victim])
        for worker in workers:
            worker.send("step")
        for worker in workers:
            worker.expect_error("unavailable", servers[victim].address, "KEEPALIVE", by=deadline)
        assert [worker.exit() for worker in workers] == [0, 0]
        servers[victim].process.send_signal(signal.SIGCONT)
        for server in servers:
            await_nothing_held(server)


def test_a_timeout_blames_a_frozen_server_and_not_a_healthy_rank(start_server):
    healthy, frozen = start_server(), start_server()
    with crew_on(healthy, frozen, timeout=2) as crew:
        workers = crew.join(crew.spawn(2))
        call_all(workers, "init", length=LARGE)
        freeze(frozen)
        for worker in workers:
            worker.send("step")
        for worker in workers:
            worker.expect_error("deadline_exceeded", f"waited for server {frozen.address} in")


def test_a_worker_that_freezes_under_a_large_result_does_not_hold_the_server(start_server):
    server = start_server("--keepalive", "600")
    with crew_on(server) as crew:
        (worker,) = crew.join(crew.spawn(1))
        worker.call("init", length=4 * LARGE)
        worker.send("train")
        server.wait_for(lambda status: status["jobs"][0]["rounds"] > 1)
        worker.signal(signal.SIGSTOP)
        server.process.terminate()
        assert server.process.wait(timeout=10) == 0


def test_ctrl_c_ends_a_large_push_to_a_frozen_server(start_server):
    servers = [start_server(), start_server()]
    with crew_on(*servers) as crew:
        interrupted, other = workers = crew.join(crew.spawn(2))
        call_all(workers, "init", length=LARGE, shared=False)
        freeze(servers[0])
        for worker in workers:
            worker.send("step")
        interrupted.expect_blocked()
        deadline = interrupted.signal(signal.SIGINT)
        interrupted.expect_error("KeyboardInterrupt", by=deadline)
        other.expect_error("cancelled", "rank 0", by=deadline)
        interrupted.call("fill", value=99)
        servers[0].process.send_signal(signal.SIGCONT)
        await_nothing_held(servers[0])
        assert interrupted.call("read") == [99]
        assert [worker.exit() for worker in workers] == [0, 0]


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "answer")])
def test_an_unreachable_server_is_named(crew, pair, listens, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        (worker,) = crew.spawn(1)
        deadline = time.monotonic() + 1 + NOTICE_S
        crew.send_create(worker, 0, 1, servers=[pair[0].address, address], timeout=1)
        worker.expect_error("unavailable", address, cause, by=deadline)


def test_a_server_that_starts_after_its_workers_is_waited_for(crew, start_server):
    early = start_server()
    (worker,) = crew.spawn(1)
    early.kill()
    crew.send_create(worker, 0, 1, servers=early.address)
    worker.expect_blocked()
    late = start_server("--listen", early.address)
    worker.result()
    assert job_of(late.status(), crew.job)["running"]


def test_a_server_listed_twice_is_refused_in_any_spelling(crew, pair):
    (worker,) = crew.spawn(1)
    address = pair[0].address
    for again in (address, address.replace("127.0.0.1", "localhost")):
        crew.send_create(worker, 0, 1, servers=[address, pair[1].address, again])
        worker.expect_error("invalid_argument", address, again, "once")


def test_ranks_that_disagree_fail_the_join(crew, pair, start_server):
    first, second, third = addresses([*pair, start_server()])
    workers = crew.spawn(2)
    for world_size, options, phrases in [
        (2, {"servers": [first]}, ["servers", second]),
        (2, {"servers": [first, third]}, ["servers", second, third]),
        (2, {"mode": "async"}, ["async"]),
        (2, {"staleness": 3}, ["staleness"]),
        (3, {}, ["2", "3"]),
    ]:
        crew.send_create(workers[0], 0, 2)
        crew.send_create(workers[1], 1, world_size, **options)
        for worker in workers:
            worker.expect_error("failed_precondition", "rank 0", "rank 1", *phrases)


def test_ranks_that_list_the_servers_in_opposite_orders_are_told_to_check(crew, pair):
    workers = crew.spawn(2)
    crew.send_create(workers[0], 0, 2, timeout=1)
    crew.send_create(workers[1], 1, 2, timeout=1, servers=addresses(pair)[::-1])
    for rank, worker in enumerate(workers):
        worker.expect_error("deadline_exceeded", f"rank {1 - rank}", pair[rank].address)


def test_a_duplicate_rank_fails_the_join(crew, pair):
    workers = crew.spawn(3)
    crew.send_create(workers[0], 0, 3)
    await_workers(pair[0], 1)
    for worker in workers[1:]:
        crew.send_create(worker, 1, 3)
    for worker in workers:
        worker.expect_error("already_exists", "rank 1")


def test_a_join_that_times_out_names_the_missing_ranks(crew, pair):
    workers = crew.spawn(2)
    crew.send_create(workers[1], 2, 4)
    await_workers(pair[0], 1)
    crew.send_create(workers[0], 0, 4, timeout=1)
    for worker in workers:
        worker.expect_error("deadline_exceeded", "ranks 1 and 3")


def test_a_busy_name_is_refused_until_its_job_ends(crew):
    running, newcomers = crew.start(2), crew.spawn(2)
    for rank, worker in enumerate(newcomers):
        crew.send_create(worker, rank, 2, timeout=1)
    for worker in newcomers:
        worker.expect_error("already_exists", crew.job)
    assert call_all(running, "step") == [[4], [4]]
    for rank, worker in enumerate(newcomers):
        crew.send_create(worker, rank, 2)
    newcomers[0].expect_blocked()
    call_all(running, "close")
    assert [worker.result() for worker in newcomers] == [None, None]
    call_all(newcomers, "init")
    assert call_all(newcomers, "step") == [[2], [2]]


@pytest.mark.parametrize("host_sum", [False, True], ids=["apart", "host_sum"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_worker_killed_while_training_is_named(crew, pair, victim, host_sum):
    workers = crew.join(crew.spawn(3), host_sum=host_sum)
    call_all(workers, "init", length=2_000_000)
    call_all(workers, "train")
    deadline = workers.pop(victim).kill()
    for worker in workers:
        worker.expect_error("unavailable", f"rank {victim}", by=deadline)
    for server in pair:
        assert f"rank {victim}" in await_nothing_held(server)["failures"][-1]["message"]
    assert [worker.exit() for worker in workers] == [0, 0]


@pytest.mark.parametrize("host_sum", [False, True], ids=["apart", "host_sum"])
def test_a_forked_child_hides_no_death_and_keeps_no_name(crew, host_sum):
    victim, survivor = crew.start(2, host_sum=host_sum)
    sleeper = victim.call("fork_sleeper")
    survivor.send("step")
    survivor.expect_blocked()
    survivor.expect_error("unavailable", "rank 0", by=victim.kill())
    survivor.call("close")
    workers = crew.join([survivor, *crew.spawn(1)], timeout=5, host_sum=host_sum)
    call_all(workers, "init")
    assert call_all(workers, "step") == [[2], [2]]
    os.kill(sleeper, 0)  # It has been there throughout.


def test_a_forked_child_is_refused_any_store_and_its_exit_harms_nobody(crew):
    workers = crew.start(2)
    another = crew.options | {"rank": 0, "world_size": 1, "job": f"{crew.job}-child"}
    for name, arguments in [("step", {}), ("create", another)]:
        workers[1].send("in_child", name=name, arguments=arguments)
        workers[1].expect_error("failed_precondition", "fork")
        assert workers[1].result() == 0
    assert call_all(workers, "step") == [[4], [4]]


def test_a_frozen_worker_is_named_at_the_timeout(crew):
    waiter, sleeper = crew.start(2, timeout=1.5)
    sleeper.signal(signal.SIGSTOP)
    deadline = time.monotonic() + 1.5 + NOTICE_S
    waiter.send("step")
    waiter.expect_error("deadline_exceeded", '"w"', "round 2", "rank 1", by=deadline)
    sleeper.signal(signal.SIGCONT)
    sleeper.send("step")
    sleeper.expect_error("deadline_exceeded", '"w"', "round 2", "rank 1")


def test_a_keepalive_outlasts_a_long_wait_and_then_finds_a_frozen_worker(start_server):
    server = start_server("--keepalive", 1)
    with crew_on(server) as crew:
        waiter, sleeper = crew.start(2, variables={"GRADKV_KEEPALIVE": "1"})
        waiter.send("step")
        assert not waiter.has_replied(4), waiter.reply()  # By default gRPC allows two idle pings.
        assert [sleeper.call("step"), waiter.result()] == [[4], [4]]
        deadline = sleeper.signal(signal.SIGSTOP) + 1
        waiter.send("step")
        waiter.expect_error("unavailable", "rank 1", by=deadline)
        waiter.call("close")
        await_nothing_held(server)


def test_a_job_that_does_not_fit_is_refused_beside_one_that_goes_on(start_server):
    roomy, small = start_server(), start_server("--memory-limit", "8MiB")
    with crew_on(roomy, small) as modest, crew_on(roomy, small) as greedy:
        running, workers = modest.start(2), greedy.join(greedy.spawn(2))
        before = [server.status()["memory"]["total"] for server in (roomy, small)]
        for worker in workers:
            worker.send("init", length=2_000_000)  # 4 MB of weights each, and 8 MB of gradients.
        for worker in workers:
            worker.expect_error("resource_exhausted", small.address, "--memory-limit", "MiB")
        assert [server.status()["memory"]["total"] for server in (roomy, small)] == before
        assert call_all(running, "step") == [[4], [4]]
        call_all(workers, "init")
        assert call_all(workers, "step") == [[2], [2]]
        call_all(running + workers, "close")
    for server in (roomy, small):
        status = await_nothing_held(server)
        assert (status["jobs_finished"], status["jobs_failed"]) == (2, 0)


@pytest.mark.parametrize("full", [0, 1])
def test_a_job_past_max_jobs_is_refused_until_another_ends(start_server, full):
    servers = [start_server("--max-jobs", 1 if index == full else 2) for index in range(2)]
    with crew_on(*servers) as crew:
        (running,), (newcomer,) = crew.start(1), crew.spawn(1)
        crew.send_create(newcomer, 0, 1, name="another")
        newcomer.expect_error("resource_exhausted", servers[full].address, "--max-jobs")
        assert running.call("step") == [2]
        running.call("close")
        crew.join([newcomer], name="another")
        newcomer.call("init")
        assert newcomer.call("step") == [1]
