"""Servers and workers that die, freeze or disagree. Each error names who, and the cause."""

import os
import signal
import socket

import numpy as np
import pytest

import gradkv
from support.servers import Server, addresses, await_nothing_held, job_of
from support.threads import job_on, on_each
from support.workers import call_all, launcher_on

KEEPALIVE_S = 2
SHORT_KEEPALIVE = {"GRADKV_KEEPALIVE": str(KEEPALIVE_S)}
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
def launcher(pair):
    with launcher_on(*pair) as made:
        yield made


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)


# https://github.com/dmlc/ps-lite/issues/68
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_server_is_named_and_the_other_frees_the_job(start_server, victim):
    servers = [start_server(), start_server()]
    with launcher_on(*servers) as launcher:
        workers = launcher.join(launcher.spawn(2))
        call_all(workers, "init", length=2_000_000)
        call_all(workers, "train")
        dead = servers.pop(victim)
        dead.kill()
        for worker in workers:
            first = worker.expect_error("unavailable", dead.address)
            for command in ("pull", "push", "barrier"):
                worker.send(command)
                worker.expect_error("unavailable", first["message"])
        assert dead.address in await_nothing_held(servers[0])["failures"][0]["message"]
        assert [worker.exit() for worker in workers] == [0, 0]


def test_a_restarted_server_gives_the_old_job_nothing_and_serves_a_new_one(start_server):
    first, second = start_server(), start_server()
    with launcher_on(first, second) as launcher:
        workers = launcher.start(2)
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
        call_all(launcher.join(workers), "init")
        assert call_all(workers, "step") == [[2], [2]]


@pytest.mark.parametrize(("victim", "length"), [(0, 100_000), (1, LARGE)])
def test_a_frozen_server_is_given_up_at_the_keepalive(start_server, victim, length):
    servers = [start_server(), start_server()]
    with launcher_on(*servers) as launcher:
        workers = launcher.join(launcher.spawn(2, variables=SHORT_KEEPALIVE))
        call_all(workers, "init", length=length)
        freeze(servers[victim])
        for worker in workers:
            worker.send("step")
        for worker in workers:
            worker.expect_error("unavailable", servers[victim].address, "KEEPALIVE")
        assert [worker.exit() for worker in workers] == [0, 0]
        servers[victim].process.send_signal(signal.SIGCONT)
        for server in servers:
            await_nothing_held(server)


def test_a_timeout_blames_a_frozen_server_and_not_a_healthy_rank(start_server):
    healthy, frozen = start_server(), start_server()
    with launcher_on(healthy, frozen, timeout=2) as launcher:
        workers = launcher.join(launcher.spawn(2))
        call_all(workers, "init", length=LARGE)
        freeze(frozen)
        for worker in workers:
            worker.send("step")
        for worker in workers:
            worker.expect_error("deadline_exceeded", f"waited for server {frozen.address} in")


def test_a_worker_that_freezes_under_a_large_result_does_not_hold_the_server(start_server):
    server = start_server("--keepalive", "600")
    with launcher_on(server) as launcher:
        (worker,) = launcher.join(launcher.spawn(1))
        worker.call("init", length=4 * LARGE)
        worker.send("train")
        server.wait_for(lambda status: status["jobs"][0]["rounds"] > 1)
        worker.signal(signal.SIGSTOP)
        server.process.terminate()
        assert server.process.wait(timeout=10) == 0


def test_ctrl_c_ends_a_large_push_to_a_frozen_server(start_server):
    servers = [start_server(), start_server()]
    with launcher_on(*servers) as launcher:
        interrupted, other = workers = launcher.join(launcher.spawn(2))
        call_all(workers, "init", length=LARGE, shared=False)
        freeze(servers[0])
        for worker in workers:
            worker.send("step")
        interrupted.expect_blocked()
        interrupted.signal(signal.SIGINT)
        interrupted.expect_error("KeyboardInterrupt")
        other.expect_error("cancelled", "rank 0")
        interrupted.call("fill", value=99)
        servers[0].process.send_signal(signal.SIGCONT)
        await_nothing_held(servers[0])
        assert interrupted.call("read") == [99]
        assert [worker.exit() for worker in workers] == [0, 0]


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "answer")])
def test_an_unreachable_server_is_named(launcher, pair, listens, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        # Whichever is less ends the wait.
        (worker,) = launcher.spawn(1, variables={"GRADKV_JOIN_WAIT": "600" if listens else "1"})
        servers = [pair[0].address, address]
        launcher.send_create(worker, 0, 1, servers=servers, timeout=1 if listens else 600)
        worker.expect_error("unavailable", address, cause, "GRADKV_JOIN_WAIT")


def test_a_server_that_starts_after_its_workers_is_waited_for(launcher, start_server):
    early = start_server()
    (worker,) = launcher.spawn(1)
    early.kill()
    launcher.send_create(worker, 0, 1, servers=early.address)
    worker.expect_blocked()
    late = start_server("--listen", early.address)
    worker.result()
    assert job_of(late.status(), launcher.job)["running"]


def test_a_server_listed_twice_is_refused_in_any_spelling(launcher, pair):
    (worker,) = launcher.spawn(1)
    address = pair[0].address
    for again in (address, address.replace("127.0.0.1", "localhost")):
        launcher.send_create(worker, 0, 1, servers=[address, pair[1].address, again])
        worker.expect_error("invalid_argument", address, again, "once")


def test_ranks_that_disagree_fail_the_join(launcher, pair, start_server):
    first, second, third = addresses([*pair, start_server()])
    workers = launcher.spawn(2)
    for world_size, options, phrases in [
        (2, {"servers": [first]}, ["servers", second]),
        (2, {"servers": [first, third]}, ["servers", second, third]),
        (2, {"mode": "async"}, ["async"]),
        (2, {"staleness": 3}, ["staleness"]),
        (3, {}, ["2", "3"]),
    ]:
        launcher.send_create(workers[0], 0, 2)
        launcher.send_create(workers[1], 1, world_size, **options)
        for worker in workers:
            worker.expect_error("failed_precondition", "rank 0", "rank 1", *phrases)


@pytest.mark.parametrize("lists", ["ab ba", "ab ab b", "abc cab cab abc"])
def test_ranks_that_list_different_servers_first_fail_the_join(launcher, pair, start_server, lists):
    named = dict(zip("abc", addresses([*pair, start_server()]), strict=True))
    lists = [[named[letter] for letter in word] for word in lists.split()]
    workers = launcher.spawn(len(lists))
    for rank, worker in enumerate(workers):
        launcher.send_create(worker, rank, len(workers), servers=lists[rank])
    for worker in workers:
        worker.expect_error("failed_precondition", "disagree", *{each[0] for each in lists})


def test_ranks_with_no_server_in_common_are_told_to_check(launcher, pair, capfd):
    workers = launcher.spawn(2)
    for rank, worker in enumerate(workers):
        launcher.send_create(worker, rank, 2, timeout=1.5, servers=[pair[rank].address])
    for rank, worker in enumerate(workers):
        worker.expect_error("deadline_exceeded", f"rank {1 - rank}", pair[rank].address, "order")
    assert f"{pair[0].address}, which every rank must list first" in capfd.readouterr().err


def test_a_slow_join_is_not_failed_by_another_store_that_joins_on_its_second_server(launcher, pair):
    ours, theirs, late = launcher.spawn(3)
    launcher.send_create(ours, 0, 2)
    launcher.send_create(theirs, 1, 2, name="another", servers=addresses(pair)[::-1])
    assert not ours.has_replied(1.5), ours.reply()  # It has looked there by now.
    launcher.send_create(late, 1, 2)
    assert [ours.result(), late.result()] == [None, None]


def test_launchers_on_two_hosts_that_both_say_localhost_do_not_share_a_name(launcher, pair):
    torchrun = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}
    launcher.start(2, variables=torchrun, job=None)
    (job,) = pair[0].status()["jobs"]
    assert job["job"].endswith(f"@{socket.gethostname()}")


def test_a_killed_worker_is_named_in_the_status_of_every_server(launcher, pair):
    launcher.start(2)[1].kill()
    for server in pair:
        assert "rank 1" in await_nothing_held(server)["failures"][-1]["message"]


def test_a_child_of_a_process_that_has_used_servers_is_refused_a_new_store(launcher):
    (worker,) = launcher.start(1)
    another = launcher.options | {"rank": 0, "world_size": 1, "job": f"{launcher.job}-child"}
    worker.send("in_child", name="create", arguments=another)
    worker.expect_error("failed_precondition", "fork", "spawn")
    assert worker.result() == 0
    assert worker.call("step") == [2]


def test_a_keepalive_outlasts_a_long_wait_and_then_finds_a_frozen_worker(start_server):
    server = start_server("--keepalive", 1)
    with launcher_on(server) as launcher:
        waiter, sleeper = launcher.start(2, variables={"GRADKV_KEEPALIVE": "1"})
        waiter.send("step")
        assert not waiter.has_replied(4), waiter.reply()  # By default gRPC allows two idle pings.
        assert [sleeper.call("step"), waiter.result()] == [[4], [4]]
        sleeper.signal(signal.SIGSTOP)
        waiter.send("step")
        waiter.expect_error("unavailable", "rank 1")
        waiter.call("close")
        await_nothing_held(server)


def test_a_job_that_does_not_fit_is_refused_beside_one_that_goes_on(start_server):
    roomy, small = start_server(), start_server("--memory-limit", "8MiB")
    with launcher_on(roomy, small) as modest, launcher_on(roomy, small) as greedy:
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


@pytest.mark.parametrize("whole", [False, True], ids=["rows", "a table's first whole gradient"])
def test_a_push_that_finds_no_room_fails_its_own_job_alone(start_server, whole):
    server = start_server("--memory-limit", "8MiB")
    rows = np.ones((5000, 256), "float32")  # 5 MB, which fits once.
    with job_on(server) as (modest,), job_on(server) as (greedy,):
        modest.init("w", np.zeros(4, "float32"))
        greedy.init("table", shape=rows.shape)

        def exchange():
            if whole:
                greedy.push("table", rows)
            else:
                greedy.push_rows("table", np.arange(len(rows)), rows)
            greedy.pull_rows("table", [0])

        for call in (exchange, greedy.barrier):
            with pytest.raises(gradkv.Error, match=r'"table".*--memory-limit') as caught:
                call()
            assert caught.value.code == "resource_exhausted"
        modest.push("w", np.ones(4, "float32"))
        assert modest.pull("w").tolist() == [1] * 4
    status = await_nothing_held(server)
    assert (status["jobs_finished"], status["jobs_failed"]) == (1, 1)


def test_the_status_keeps_the_last_32_failures(start_server):
    server = start_server()

    def disagree(kv):
        kv.init("w", np.zeros(1, "float32"))
        kv.set_optimizer(gradkv.SGD(lr=1))
        kv.set_optimizer(gradkv.SGD(lr=1 + kv.rank))
        with pytest.raises(gradkv.Error, match="lr"):
            kv.pushpull("w", np.zeros(1, "float32"))

    for number in range(34):
        with job_on(server, workers=2, job=str(number)) as stores:
            on_each(stores, disagree)
    status = server.wait_for(lambda status: status["jobs_failed"] == 34)
    assert [failure["job"] for failure in status["failures"]] == [str(n) for n in range(2, 34)]


@pytest.mark.parametrize("full", [0, 1])
def test_a_job_past_max_jobs_is_refused_until_another_ends(start_server, full):
    servers = [start_server("--max-jobs", 1 if index == full else 2) for index in range(2)]
    with launcher_on(*servers) as launcher:
        (running,), (newcomer,) = launcher.start(1), launcher.spawn(1)
        launcher.send_create(newcomer, 0, 1, name="another")
        newcomer.expect_error("resource_exhausted", servers[full].address, "--max-jobs")
        assert running.call("step") == [2]
        running.call("close")
        launcher.join([newcomer], name="another")
        newcomer.call("init")
        assert newcomer.call("step") == [1]
