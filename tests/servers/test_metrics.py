"""The Prometheus metrics, as Prometheus's own Python parser reads them."""

import http.client
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import gradkv
from support.processes import HANG_TIMEOUT_S, refusal
from support.servers import SERVER
from support.threads import job_on, on_each

ELEMENTS = 1 << 16
KEY_BYTES = 4 * ELEMENTS
ONES = np.ones(ELEMENTS, "float32")


@pytest.fixture
def server(start_server):
    started = start_server("--metrics", "0", "--memory-limit", "64MiB")
    started.metrics = started.announced("metrics on ")
    return started


class Scrape:
    def __init__(self, server):
        connection = http.client.HTTPConnection(server.metrics, timeout=HANG_TIMEOUT_S)
        connection.request("GET", "/metrics")
        families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
        connection.close()
        self.types = {family.name: family.type for family in families}
        self.samples = [sample for family in families for sample in family.samples]
        series = [(sample.name, frozenset(sample.labels.items())) for sample in self.samples]
        assert len(set(series)) == len(series), "Prometheus drops a series that comes twice"

    def all(self, name, **labels):
        named = [sample for sample in self.samples if sample.name == f"gradkv_{name}"]
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def __call__(self, name, **labels):
        [sample] = self.all(name, **labels)
        return sample.value


def test_a_bare_port_means_loopback(server):
    assert server.metrics.startswith("127.0.0.1:")
    assert Scrape(server)("memory_limit_bytes") == 64 << 20
    assert "[warning]" not in server.log()


def test_beyond_loopback_it_warns(start_server, private_network):
    server = start_server("--metrics", "0.0.0.0:0", prefix=private_network)
    assert server.announced("metrics on ").startswith("0.0.0.0:")
    assert "can read the metrics" in server.log()


def test_a_busy_port_stops_it_before_it_says_that_it_is_ready(server):
    message = refusal(SERVER, "--listen", "127.0.0.1:0", "--metrics", server.metrics)
    assert f"metrics on {server.metrics}: the port is in use" in message


def test_they_follow_a_job_from_start_to_finish(server):
    with job_on(server, workers=2, job="digits") as stores:
        on_each(stores, lambda kv: kv.init("w", ONES))
        on_each(stores, lambda kv: kv.set_optimizer(gradkv.Adam(lr=0.1)))
        for _ in range(3):
            on_each(stores, lambda kv: kv.pushpull("w", ONES, out=np.empty_like(ONES)))
        during = Scrape(server)
        status = server.status()
        total = status["memory"]["total"]

    job = {"job_name": "digits", "store": "main", "attempt": status["jobs"][0]["attempt"]}
    assert during("build_info", server_instance=status["instance"]) == 1
    assert during("jobs") == 1
    assert during("job_workers", **job) == during("job_world_size", **job) == 2
    assert during("job_rounds_total", **job) == 3
    assert during("job_longest_wait_seconds", **job) == 0
    for scope in ("", "job_"):
        for purpose, keys in [("weights", 1), ("optimizer_state", 2)]:
            assert during(f"{scope}memory_bytes", purpose=purpose) == keys * KEY_BYTES
        assert during(f"{scope}received_bytes_total") == pytest.approx(7 * KEY_BYTES, rel=0.02)
        assert during(f"{scope}sent_bytes_total") == pytest.approx(6 * KEY_BYTES, rel=0.02)
    assert sum(sample.value for sample in during.all("memory_bytes")) == total
    assert during.types["gradkv_sent_bytes"] == "counter"
    assert during.types["gradkv_memory_bytes"] == "gauge"

    server.wait_for(lambda status: not status["jobs"] and not status["memory"]["total"])
    after = Scrape(server)
    assert (after("jobs"), after("jobs_finished_total"), after("jobs_failed_total")) == (0, 1, 0)
    assert after("memory_peak_bytes") >= total
    assert after("sent_bytes_total") >= during("sent_bytes_total")
    assert after.all("job_workers") == []


def test_a_wait_and_a_failure_show(server):
    with job_on(server, workers=2) as stores:
        on_each(stores, lambda kv: kv.init("w", ONES))
        stores[0].push("w", ONES)
        status = server.wait_for(lambda status: status["jobs"][0]["waits"])
        assert Scrape(server)("job_longest_wait_seconds") > status["jobs"][0]["waits"][0]["seconds"]
        stores[1].close()
        with pytest.raises(gradkv.Error):
            stores[0].pull("w")
    server.wait_for(lambda status: status["failures"])
    assert Scrape(server)("jobs_failed_total") == 1


def test_staleness_shows(server):
    with job_on(server, workers=2, mode="async") as stores:
        on_each(stores, lambda kv: kv.init("w", ONES))
        on_each(stores, lambda kv: kv.set_optimizer(gradkv.SGD(lr=1)))
        for rank in (0, 1, 1, 1, 0):
            stores[rank].pushpull("w", ONES, out=np.empty_like(ONES))
        assert Scrape(server)("job_max_staleness") == 3


def test_a_hostile_name_stays_a_label(server):
    name = 'é"} 1\ngradkv_jobs 99\n# \\'
    with job_on(server, job=name, name=name):
        scrape = Scrape(server)
    assert scrape("jobs") == 1
    [sample] = scrape.all("job_workers")
    assert sample.labels["job_name"] == sample.labels["store"] == name.replace("\n", "\\x0a")


def test_jobs_whose_names_look_the_same_are_different_series(server):
    def join(rank, job):
        options = {"job": job, "name": "main", "timeout": HANG_TIMEOUT_S}
        gradkv.create("distributed", servers=server.address, rank=rank, world_size=2, **options)

    twins = ["a\n", "a\\x0a"]
    with ThreadPoolExecutor(2) as threads:
        for job in twins:
            threads.submit(join, 0, job)
        server.wait_for(lambda status: len(status["jobs"]) == 2)
        scrape = Scrape(server)  # They are still joining.
        server.kill()
    assert [sample.value for sample in scrape.all("job_workers", job_name=twins[1])] == [1, 1]
