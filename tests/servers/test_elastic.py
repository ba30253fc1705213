"""min_workers on the store itself. The workers are threads, and one is lost by leaving in haste."""

import json
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkv
from support.processes import run
from support.servers import GRADKV, addresses

LENGTH = 100_000  # Two chunks on each server.


class Workers:
    def __init__(self, servers, pool, size=3, **options):
        self.pool = pool
        self.options = {"servers": addresses(servers), "job": uuid.uuid4().hex, "name": "store"}
        self.options |= {"world_size": size, "min_workers": 1, "timeout": 20} | options
        self.stores = dict(enumerate(pool.map(self.create, range(size))))

    def create(self, rank, **options):
        return gradkv.create("distributed", rank=rank, **self.options | options)

    def each(self, act):
        return list(self.pool.map(act, self.stores.values()))

    def lose(self, rank):
        self.stores.pop(rank)._abandon()


@pytest.fixture
def servers(start_server):
    return [start_server(), start_server()]


@pytest.fixture
def start(servers):
    jobs = []
    with ThreadPoolExecutor(8) as pool:
        yield lambda on=servers, **options: jobs.append(Workers(on, pool, **options)) or jobs[-1]
        for store in [store for job in jobs for store in job.stores.values()]:
            store._abandon()


def full(value, dtype="float32"):
    return np.full(LENGTH, value, dtype)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", 9), ("float16", 9), ("float64", 9), ("int32", 6)]
)
def test_a_sum_of_floats_is_scaled_up_to_all_workers(start, dtype, expected):
    job = start()
    job.each(lambda kv: kv.init("w", full(0, dtype)))

    def add(kv):
        kv.pushpull("w", gradient := full(2**kv.rank, dtype))
        return set(gradient.tolist()), kv.members

    assert job.each(add) == [({7}, [0, 1, 2])] * 3
    job.lose(0)
    assert job.each(add) == [({expected}, [1, 2])] * 2


def test_rows_are_scaled_up_and_only_they_change(start):
    job = start()
    job.each(lambda kv: kv.init("t", np.ones((LENGTH, 2), "float32")))
    job.each(lambda kv: kv.set_optimizer(gradkv.SGD(lr=1)))
    job.lose(1)
    job.each(lambda kv: kv.push_rows("t", [kv.rank, LENGTH - 1], np.ones((2, 2), "float32")))
    rows = job.stores[0].pull_rows("t", [0, 1, 2, LENGTH - 1])
    assert rows[:, 0].tolist() == [-0.5, 1, -0.5, -2]


def test_what_a_lost_worker_has_pushed_of_a_pass_counts_for_nothing(start):
    job = start()
    job.each(lambda kv: kv._native.init(["a", "b"], [full(0), full(0)], holds_average=True))
    job.each(lambda kv: kv._elastic.leave_admission_to_caller())
    job.stores[0]._reduce(["a"], [full(1000)], [None], [0]).wait()
    job.lose(0)

    def average(kv):
        for key in "ab" if kv.rank == 1 else "ba":
            kv._reduce([key], [full(kv.rank)], [None], [0])
        kv.barrier()
        kv._elastic.commit_reduces([])
        kv._read("a", "average", out := full(0))
        return set(out.tolist())

    assert job.each(average) == [{1.5}] * 2


def test_collective_calls_go_on_without_rank_0(start, tmp_path):
    job = start()
    job.lose(0)

    def calls(kv):
        kv.init("w", full(kv.rank))
        kv.set_optimizer(gradkv.SGD(lr=1, momentum=0.5))
        kv.pushpull("w", full(1))
        kv.save(tmp_path, {"by": kv.rank})
        kv.pushpull("w", full(1))
        return kv.load(tmp_path), kv.pull("w")[0], kv.broadcast("b", full(kv.rank))[0]

    assert job.each(calls) == [({"by": 1}, 1 - 3, 1)] * 2


def set_up(kv):
    """With a push that is not part of any step."""
    kv.init(["w", "v", "count"], [full(0), full(0), np.zeros(1, "int64")])
    kv.set_optimizer(gradkv.SGD(lr=1), keys=["w", "v"])
    kv.set_optimizer(gradkv.Sum(), keys="count")
    kv.pushpull("count", count := np.ones(1, "int64"))
    kv.barrier()
    return count.item()


def step(kv):
    kv.pushpull("w", weights := full(1))
    kv.pushpull("v", full(kv.rank))
    return weights[0], kv.members


def test_a_worker_joins_at_the_start_of_a_step_and_nobody_waits_before(start, servers):
    job = start()
    job.each(set_up)
    assert job.each(lambda kv: kv.step_number) == [0] * 3
    job.lose(0)
    job.each(step)
    late = job.create(0)
    assert set_up(late) == 3
    assert job.each(step) == [(-6, [1, 2])] * 2

    joined = job.pool.submit(lambda: (late.step_number, late.pull("w")[0], step(late)))
    steps = 2
    while (results := job.each(step))[0][1] == [1, 2]:
        steps += 1
    job.stores[0] = late
    assert joined.result() == (steps, -3 * steps, results[0])
    assert job.each(lambda kv: kv.step_number) == [steps + 1] * 3
    status = servers[0].status()["jobs"][0]
    changes = [(change["rank"], change["what"]) for change in status["changes"]]
    assert (changes, status["departures"], status["joins"]) == ([(0, "left"), (0, "joined")], 1, 1)


def test_a_joiner_with_other_keys_or_terms_fails_alone(start):
    job = start()
    job.each(set_up)
    job.lose(2)
    with pytest.raises(gradkv.Error, match=r"min_workers 1.*min_workers 2"):
        job.create(2, min_workers=2)

    def join():
        with job.create(2) as late:
            set_up(late)
            late.init("more", full(0))
            step(late), step(late)

    joined = job.pool.submit(join)
    while not joined.done():
        job.each(step)
    assert "other keys" in str(joined.exception())
    assert job.each(step)[0][1] == [0, 1]


def test_a_joiner_with_an_outdated_rule_fails_alone_and_adds_nothing(start):
    job = start()
    job.each(set_up)
    job.lose(0)
    job.each(lambda kv: kv.set_optimizer(gradkv.SGD(lr=0.5), keys=["w", "v"]))
    job.each(step)

    def join():
        with job.create(0) as late:
            set_up(late)
            late.pull("w")
            late.pushpull("w", full(1000))

    joined, steps = job.pool.submit(join), 1
    while not joined.done():
        steps += 1
        assert job.each(step) == [(-1.5 * steps, [1, 2])] * 2
    assert "the rule that the job has" in str(joined.exception())


def test_a_joiner_hears_that_the_job_has_finished(start, servers):
    job = start(size=2)
    job.each(set_up)
    job.lose(1)
    with job.create(1) as late:
        job.stores.pop(0).close()
        with pytest.raises(gradkv.Error, match="finished before"):
            late.step_number  # noqa: B018
    assert servers[0].status()["jobs_finished"] == 1


def test_a_rank_that_is_taken_is_refused(start):
    job = start()
    with pytest.raises(gradkv.Error, match="already running"):
        job.create(1, timeout=1)
    job.each(lambda kv: kv.barrier())


def test_different_pushes_are_an_error(start):
    job = start(size=2)
    job.each(set_up)

    def push(kv):
        with pytest.raises(gradkv.Error, match="every push is a collective call"):
            kv.pushpull("wv"[kv.rank], full(1))

    job.each(push)


def test_the_status_and_the_metrics_say_who_has_gone(start, start_server):
    server = start_server("--metrics", "127.0.0.1:0")
    url = f"http://{server.announced('metrics on ')}/metrics"
    job = start(on=[server], min_workers=2)
    job.lose(1)
    job.each(lambda kv: kv.barrier())
    text = run(GRADKV, "status", server.address).stdout
    assert all(part in text for part in ["elastic down to 2", "2 of 3", "rank 1 left 0"]), text
    with urllib.request.urlopen(url) as page:
        lines = page.read().decode().splitlines()
    assert [line[-1] for line in lines if line.startswith("gradkv_job_member{")] == ["1", "0", "1"]
    assert [line[-1] for line in lines if line.startswith("gradkv_job_departures")] == ["1"]


def test_the_servers_trace_has_each_change(start, start_server, tmp_path):
    server = start_server(env={"GRADKV_TRACE": str(tmp_path / "trace.json")})
    job = start(on=[server])
    job.lose(1)
    job.each(lambda kv: kv.barrier())
    server.stop()
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    assert [e["args"]["key"] for e in events if e["name"] == "left"] == ["rank 1"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"type": "local", "servers": None}, "workers would hold the shards"),
        ({"servers": None}, "workers would hold the shards"),
        ({"colocate": True}, "workers would hold the shards"),
        ({"host_sum": True}, "host_sum"),
        ({"mode": "async"}, "sync mode"),
        ({"min_workers": 0}, "Use 1 to"),
        ({"min_workers": 2}, "which is 1"),
    ],
)
def test_it_is_refused_with_the_reason(options, words, dead_address):
    with pytest.raises(gradkv.Error, match=words) as caught:
        gradkv.create(
            **{"type": "distributed", "servers": dead_address, "min_workers": 1} | options
        )
    assert caught.value.code == "invalid_argument"
