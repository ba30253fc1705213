"""What only servers show of rows: their traffic, and async mode."""

import numpy as np
import pytest
from test_metrics import Scrape

import gradkv
from support.threads import job_on, on_each

WIDTH = 32


def test_traffic_follows_the_rows_and_not_the_table(start_server):
    server = start_server("--metrics", "0")
    server.metrics = server.announced("metrics on ")

    def traffic():
        scrape = Scrape(server)
        return np.array([scrape("received_bytes_total"), scrape("sent_bytes_total")])

    with job_on(server) as [kv]:
        kv.set_optimizer(gradkv.RMSProp())
        for rows, count in [(1000, 1000), (200_000, 1000), (200_001, 4000)]:
            before = traffic()
            kv.init(rows, shape=(rows, WIDTH), initializer=gradkv.Normal())
            ids = np.random.default_rng(0).choice(rows, count, replace=False)
            kv.push_rows(rows, ids, kv.pull_rows(rows, ids))
            kv.pull_rows(rows, [])  # Waits for the push.
            assert traffic() - before == pytest.approx([count * WIDTH * 4] * 2, rel=0.12)


def test_async_applies_each_push_of_rows_on_arrival(shared_server):
    with job_on(shared_server, workers=2, mode="async") as stores:
        on_each(stores, lambda kv: kv.init("t", shape=(9, WIDTH), initializer=gradkv.Constant()))
        on_each(stores, lambda kv: kv.set_optimizer(gradkv.AdaGrad(lr=1)))
        fast, slow = stores
        fast.push_rows("t", [3, 3], np.full((2, WIDTH), 1.5, "float32"))
        assert fast.pull_rows("t", [3, 4])[:, 0] == pytest.approx([-1, 0])
        slow.push_rows("t", [3], np.full((1, WIDTH), 4, "float32"))
        assert slow.pull_rows("t", [3])[:, 0] == pytest.approx([-1 - 4 / 5])

        fast.close()
        slow.push_rows("t", [4], np.ones((1, WIDTH), "float32"))
        assert slow.pull_rows("t", [4])[:, 0] == pytest.approx([-1])


def test_staleness_holds_back_rows(shared_server):
    one = np.ones(1, "float32")
    with job_on(shared_server, workers=2, staleness=1) as stores:
        on_each(stores, lambda kv: kv.init("t", shape=9, initializer=gradkv.Constant()))
        on_each(stores, lambda kv: kv.set_optimizer(gradkv.SGD(lr=1)))
        fast, slow = stores
        for _ in range(2):
            fast.push_rows("t", [0], one)
        status = shared_server.wait_for(lambda status: any(j["waits"] for j in status["jobs"]))
        assert 'round 2 of rows of "t"' in str(status)
        slow.push_rows("t", [0], one)
        assert fast.pull_rows("t", [0]).tolist() == [-3]


def test_async_has_no_stages_but_writes_reach_every_worker(shared_server):
    value = np.arange(6, dtype="float32")
    with job_on(shared_server, workers=2, mode="async") as stores:
        on_each(stores, lambda kv: kv.init("w", shape=6, initializer=gradkv.Constant()))
        with pytest.raises(gradkv.Error, match="async"):
            stores[0]._training_step(["w"], [value], None, "reduce")

        def write(kv):
            kv._write("w", "value", value + kv.rank)
            return kv.pull("w").tolist()

        assert on_each(stores, write) == [value.tolist()] * 2


def test_in_async_mode_no_earlier_push_overtakes_a_write(shared_server):
    zeros = np.zeros(200_000, "float32")

    def push_then_write(kv):
        kv.init("w", zeros)
        kv.set_optimizer(gradkv.SGD(lr=1))
        for _ in range(40 * kv.rank):
            kv.push("w", zeros + 1)
        kv._write("w", "value", zeros)
        return kv.pull("w").any()

    with job_on(shared_server, workers=2, mode="async") as stores:
        assert on_each(stores, push_then_write) == [False, False]


def test_an_async_pull_of_a_table_takes_no_room_for_gradients(start_server):
    server = start_server("--memory-limit", "12MiB")
    with job_on(server, mode="async") as [kv]:
        kv.init("t", shape=(2**16, WIDTH), initializer=gradkv.Constant(3))
        assert (kv.pull("t") == 3).all()
