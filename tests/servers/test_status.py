"""gradkv status, on real servers with real jobs."""

import contextlib
import json
import re
import signal
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkv
from support.processes import HANG_TIMEOUT_S, refusal, run
from support.servers import GRADKV, Server
from support.threads import job_on, on_each

ONES = np.ones(1 << 18, "float32")  # 1 MiB.


@pytest.fixture(scope="module")
def _four_servers():
    with contextlib.ExitStack() as servers:
        yield [servers.enter_context(Server("--memory-limit", "128MiB")) for _ in range(4)]


@pytest.fixture
def servers(_four_servers):
    """Four, which have freed the last test's jobs."""
    for server in _four_servers:
        server.wait_for(lambda status: not status["jobs"] and not status["memory"]["total"])
    return _four_servers


def text(*servers):
    done = run(GRADKV, "status", *(server.address for server in servers))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def survey(*servers):
    return json.loads(run(GRADKV, "status", "--json", *(each.address for each in servers)).stdout)


def test_an_idle_server(start_server):
    server = start_server("--memory-limit", "6GiB")
    status = server.status()
    with gradkv.create("local") as kv:
        [fields] = kv.memory()
    assert status["memory"] == dict.fromkeys(fields, 0) | {"place": "host"}
    assert (status["jobs"], status["failures"]) == ([], [])
    assert (status["version"], status["memory_limit"]) == (gradkv.__version__, 6 << 30)
    assert re.search(rf"{server.address} +{status['instance']} ", text(server))
    assert re.search(r"6\.0 GiB +0%\n\nno jobs\n$", text(server))


def test_a_running_job(servers):
    server = servers[0]
    with job_on(server, workers=2, job="digits") as stores:
        on_each(stores, lambda kv: kv.init("w", ONES))
        on_each(stores, lambda kv: kv.set_optimizer(gradkv.Adam(lr=0.1)))
        for _ in range(3):
            on_each(stores, lambda kv: kv.pushpull("w", ONES, out=np.empty_like(ONES)))
        [job], shown = server.status()["jobs"], text(server)

    expected = {"job": "digits", "name": "main", "running": True, "mode": "sync", "staleness": None}
    expected |= {"world_size": 2, "sources": 2, "keys": 1, "rounds": 3, "waits": []}
    assert {field: job[field] for field in expected} == expected
    assert [worker["rank"] for worker in job["workers"]] == [0, 1]
    assert (job["memory"]["weights"], job["memory"]["optimizer_state"]) == (1 << 20, 2 << 20)
    assert re.fullmatch("[0-9a-f]{16}", job["attempt"])
    assert re.search(rf"attempt +{job['attempt']}\n", shown)
    assert 'job "digits", store "main": sync, running' in shown
    assert re.search(r"workers +2 of 2\n +rank 0 at .*127\.0\.0\.1", shown)
    assert re.search(r"rounds +3\n", shown)
    assert re.search(rf"{server.address} +1\.0 MiB +2\.0 MiB .* 128\.0 MiB +4%\n", shown)


def test_empty_names_are_shown_as_such(servers):
    with job_on(servers[0], job="", name=""):
        assert "job (unnamed), store (unnamed): " in text(servers[0])


def test_one_server_under_two_names_is_refused(servers):
    address = servers[0].address
    alias = address.replace("127.0.0.1", "localhost")
    message = refusal(GRADKV, "status", alias, servers[1].address, address)
    assert f"one server twice, as {alias} and as {address}" in message


def test_a_bound_on_staleness_of_zero_is_not_none(servers):
    with job_on(servers[0], staleness=0):
        [job] = servers[0].status()["jobs"]
        assert (job["mode"], job["staleness"]) == ("async", 0)
        assert "async with staleness 0" in text(servers[0])


def test_a_stalled_round_names_the_missing_rank_once_for_all_servers(servers):
    with job_on(*servers, workers=3) as stores:
        on_each(stores, lambda kv: kv.init("w", ONES))
        stores[0].push("w", ONES)
        stores[2].push("w", ONES)
        for server in servers:
            server.wait_for(lambda s: [wait["missing"] for wait in s["jobs"][0]["waits"]] == [[1]])
        [job], shown = survey(*servers)["jobs"], text(*servers)
        stores[1].push("w", ONES)

    [wait] = job["waits"]
    assert (wait["what"], wait["missing"]) == ('round 1 of "w"', [1])
    assert 0 < wait["seconds"] <= job["age_seconds"]
    assert len(re.findall(r'\d\.\d s for rank 1: round 1 of "w"\n', shown)) == 1


def test_a_stalled_join_names_the_missing_ranks(start_server):
    server = start_server()
    options = {"servers": server.address, "job": "late", "timeout": HANG_TIMEOUT_S}
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gradkv.create, "distributed", rank=1, world_size=3, **options)
        server.wait_for(lambda status: status["jobs"])
        shown = text(server)
        server.kill()
    for phrase in ("sync, joining", "1 of 3", "for ranks 0 and 2: join"):
        assert phrase in shown


def test_a_failure_is_kept_with_its_cause_and_names_cannot_drive_the_terminal(servers):
    name = "\x1b[2Jjob\nno jobs"
    with job_on(*servers, workers=2, job=name) as stores:
        on_each(stores, lambda kv: kv.init(name, ONES))
        stores[0].push(name, ONES)
        [job] = servers[0].wait_for(lambda status: status["jobs"][0]["waits"])["jobs"]
        running = text(*servers)
        stores[1].close()
        with pytest.raises(gradkv.Error) as caught:
            stores[0].pull(name)
    failure = servers[0].wait_for(lambda status: status["failures"])["failures"][-1]
    failed = text(servers[0])

    assert (failure["job"], failure["code"]) == (r"\x1b[2Jjob\x0ano jobs", caught.value.code)
    assert "rank 1" in failure["message"]
    assert failure["attempt"] == job["attempt"]
    assert f"attempt {job['attempt']}, " in failed
    assert f"{failure['code']}: {failure['message']}\n" in failed
    for shown in (running, failed):
        assert failure["job"] in shown
        assert "\x1b" not in shown


# https://github.com/tensorflow/tensorflow/issues/24953
def test_one_key_with_most_of_the_bytes_loads_four_servers_evenly(servers):
    sizes = [3_600_001, *range(3_100, 12_900, 196)]
    assert sizes[0] / sum(sizes) == pytest.approx(0.9, abs=0.002)
    keys, values = list(range(len(sizes))), [np.ones(size, "float32") for size in sizes]
    with job_on(*servers) as [kv]:
        kv.init(keys, values)
        kv.set_optimizer(gradkv.RMSProp(lr=0.1))
        kv.pushpull(keys, values, out=[np.empty_like(value) for value in values])
        status, shown = survey(*servers), text(*servers)

    assert [each["address"] for each in status["servers"]] == [each.address for each in servers]
    totals = [each["memory"]["total"] for each in status["servers"]]
    traffic = [each["jobs"][0]["received_bytes"] for each in status["servers"]]
    assert max(totals) / min(totals) < 1.02
    assert max(traffic) / min(traffic) < 1.02
    [job] = status["jobs"]
    assert (job["servers"], job["rounds"], job["received_bytes"]) == ([0, 1, 2, 3], 1, sum(traffic))
    assert job["memory"]["weights"] == pytest.approx(4 * sum(sizes), rel=0.001)
    assert (status["memory"]["total"], status["memory_limit"]) == (sum(totals), 512 << 20)
    assert "on 4 of its 4 servers" in shown
    table = shown.split("\n\n")[1].splitlines()[:6]
    assert table[-1].startswith("all ")
    assert len({len(line) for line in table}) == 1


def test_the_heavy_server_is_named(servers):
    with job_on(*servers) as [spread], job_on(servers[2]) as [heavy]:
        spread.init("w", ONES)
        heavy.init("w", ONES)
        status, shown = survey(*servers), text(*servers)
    totals = [each["memory"]["total"] for each in status["servers"]]
    ratio = totals.pop(2) / statistics.median(totals)
    assert ratio == pytest.approx(5, rel=0.1)
    assert status["imbalance"] == {"heaviest": 2, "ratio": pytest.approx(ratio)}
    assert [job["servers"] for job in status["jobs"]] == [[0, 1, 2, 3], [2]]
    assert f"imbalance ratio {ratio:.2f}: the total on {servers[2].address} " in shown


def test_servers_come_from_lists_or_the_environment(servers):
    a, b, c, d = (server.address for server in servers)
    env = {"GRADKV_SERVERS": f"{d}, {a},"}
    for words, asked in [([], [d, a]), ([f"{a},{b}", c], [a, b, c]), ([f"{b} {c}"], [b, c])]:
        status = json.loads(run(GRADKV, "status", *words, "--json", env=env).stdout)
        assert [each["address"] for each in status["servers"]] == asked
        assert status["imbalance"] is None


def test_servers_that_do_not_answer_are_named_and_the_rest_shown(
    servers, start_server, dead_address
):
    frozen = start_server()
    frozen.process.send_signal(signal.SIGSTOP)
    addresses = [dead_address, frozen.address, servers[0].address]
    command = (GRADKV, "status", "--timeout", "1", *addresses)
    plain, as_json = on_each([(), ("--json",)], lambda flags: run(*command, *flags))

    for done in (plain, as_json):
        assert done.returncode == 2
        assert [address in done.stderr for address in addresses] == [True, True, False]
    assert plain.stdout.count("no answer") == 2
    assert re.search(rf"{servers[0].address} .* 128\.0 MiB", plain.stdout)
    dead, silent, alive = json.loads(as_json.stdout)["servers"]
    assert (dead["address"], dead["error"]["code"]) == (dead_address, "unavailable")
    assert frozen.address in silent["error"]["message"]
    assert alive["memory_limit"] == 128 << 20


def test_bad_input_is_named(dead_address, private_network):
    assert "Usage: gradkv" in refusal(GRADKV)
    assert "stats" in refusal(GRADKV, "stats")
    assert "set GRADKV_SERVERS" in refusal(*private_network, GRADKV, "status")
    assert 'GRADKV_SERVERS has "node"' in refusal(GRADKV, "status", env={"GRADKV_SERVERS": "node"})
    assert f"{dead_address} twice" in refusal(GRADKV, "status", dead_address, dead_address)
    assert refusal(GRADKV, "status", dead_address).count(dead_address) == 1
    for timeout in ("0", "nan", "soon"):
        assert "--timeout" in refusal(GRADKV, "status", dead_address, "--timeout", timeout)


def test_output_that_cannot_be_written_is_an_error(servers):
    command = ("sh", "-c", '"$@" >/dev/full', "sh", GRADKV, "status", servers[0].address)
    assert "could not write" in refusal(*command)
