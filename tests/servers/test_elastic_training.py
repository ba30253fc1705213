"""DistributedOptimizer under min_workers, with real kills, against a replay in one process."""

import contextlib
import random
import sys
import time
from pathlib import Path

import pytest

from support.elastic import Job, Script, assert_replays, kill_and_restart
from support.processes import Child


@pytest.fixture
def servers(start_server):
    return [start_server(), start_server()]


@pytest.mark.parametrize("kind", ["table", "AdamW", "NAdam"])
def test_workers_die_and_join_at_any_point(servers, tmp_path, kind):
    with Job(Script(kind), servers, tmp_path) as job:
        kill_and_restart(job, 6, random.Random(kind))
        finals = job.finish()
        assert (job.errors(), len(finals)) == ([], 3)
        assert_replays(job, finals)


def test_rank_0_stays_away_and_the_others_save(servers, tmp_path):
    script = Script("AdamW", folder=str(tmp_path / "checkpoint"))
    with Job(script, servers, tmp_path) as job:
        job.await_step_by([0, 1, 2])
        for _ in range(3):  # It spends most of its time in the save, which it leads.
            time.sleep(0.02)
            job.kill(0)
            job.await_step_by([1, 2])
            job.start(0)  # It loads the checkpoint, which must take nobody back.
            job.await_step_by([0, 1, 2])
        job.kill(0)
        finals = job.finish()
        assert (job.errors(), len(finals)) == ([], 2)
        assert_replays(job, finals)
        taken = job.last_step() + 1

    (tmp_path / "again").mkdir()
    with Job(script, servers, tmp_path / "again") as job:
        job.await_step_by([0, 1, 2])
        assert min(record["step"] for record in job.records()) == taken


def test_a_joiner_gets_the_rounded_weights_that_the_members_have(servers, tmp_path):
    with Job(Script("AdamW", workers=2, compression="bf16"), servers, tmp_path) as job:
        job.await_step_by([0, 1])
        job.kill(1)
        job.start(1)
        job.await_step_by([0, 1])
        first, second = (weights for weights, _ in job.finish())
        assert job.errors() == []
        assert all(first[name].equal(second[name]) for name in first)


def test_one_that_was_given_up_wakes_to_an_error_and_changes_nothing(start_server, tmp_path):
    servers = [start_server("--keepalive", 2), start_server()]  # The second still trusts it.
    with Job(Script(), servers, tmp_path) as job:
        job.await_step_by([0, 1, 2])
        job.signal(0, "SIGSTOP")
        job.await_step_by([1, 2])
        job.signal(0, "SIGCONT")
        job.processes[0].join(10)
        (error,) = job.errors()
        assert "gradkv.Error" in error
        job.await_step_by([1, 2])
        assert_replays(job, job.finish())


def test_too_few_wait_for_a_joiner_and_then_fail_with_the_missing_ranks(servers, tmp_path):
    with Job(Script(min_workers=2), servers, tmp_path, timeout=4) as job:
        job.await_step_by([0, 1, 2])
        job.kill(0), job.kill(2)
        servers[0].wait_for(
            lambda status: (
                status["jobs"][0]["waits"][:1]
                and status["jobs"][0]["waits"][0]["missing"] == [0, 2]
            )
        )
        job.start(2)
        job.await_step_by([1, 2])
        job.kill(2)
        job.processes[1].join(10)
        (error,) = job.errors()
        assert "ranks 0 and 2" in error or "ranks 0, 2" in error, error
        alone = {record["step"] for record in job.records() if record.get("by") == [1]}
        assert len(alone) <= 2  # Each time, the step that was under way.


def test_a_lost_server_fails_every_worker(servers, tmp_path):
    with Job(Script(), servers, tmp_path) as job:
        job.await_step_by([0, 1, 2])
        servers[1].close()
        assert job.finish() == []
        assert [servers[1].address in error for error in job.errors()] == [True] * 3
        servers[0].wait_for(lambda status: not status["jobs"] and status["jobs_failed"] == 1)


def test_the_example_ends_well_after_a_restart(start_server):
    server = start_server()
    command = [sys.executable, Path(__file__).parents[2] / "client/examples/elastic.py"]
    variables = {"GRADKV_SERVERS": server.address, "GRADKV_JOB": "elastic", "WORLD_SIZE": "2"}
    with contextlib.ExitStack() as workers:

        def start(rank):
            own = variables | {"RANK": str(rank), "OMP_NUM_THREADS": "1"}
            return workers.enter_context(Child(*command, "--steps=500", "--min-workers=2", env=own))

        first, second = start(0), start(1)
        assert "starts at step 0" in first.read_line(120)  # Its imports are slow on a busy machine.
        server.wait_for(lambda status: any(job["rounds"] > 20 for job in status["jobs"]))
        first.close()
        again = start(0)
        assert int(again.read_line(120).split()[-1]) >= 10
        assert float(again.read_line(120).split()[1].strip(",")) > 0.9
        assert (again.exit(), second.exit()) == (0, 0)
