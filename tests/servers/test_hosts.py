"""Jobs that name no server, so that each host runs its own."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.namespaces import network_or_skip
from support.processes import HANG_TIMEOUT_S, TESTS, Child, run
from support.servers import GRADKV
from support.workers import TOKEN, Launcher, call_all

DEMO = TESTS.parent / "client/examples/digits.py"
LENGTH = 600_000

both_backends = pytest.mark.parametrize("backend", ["distributed", "device"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job(Launcher):
    """Workers with no PyTorch. Hosts differ by GROUP_RANK, unless they have namespaces."""

    def spawn_hosts(self, sizes, hosts=None, **variables):
        master = {"MASTER_ADDR": hosts[0].ip if hosts else "127.0.0.1", "MASTER_PORT": free_port()}
        shared = TOKEN | master | ({} if hosts else {"GRADKV_SOCKET_IFNAME": "lo"})
        workers = []
        for host, size in enumerate(sizes):
            for _ in range(size):
                own = {"RANK": len(workers), "WORLD_SIZE": sum(sizes)}
                own |= {} if hosts else {"GROUP_RANK": host, "LOCAL_WORLD_SIZE": size}
                env = {name: str(value) for name, value in (shared | own | variables).items()}
                workers += self.spawn(1, hosts[host].prefix if hosts else (), env)
        return workers

    def ask_to_create(self, workers, backend, **options):
        for rank, worker in enumerate(workers):
            devices = {"devices": [f"emu:{rank}"]} if backend == "device" else {}
            worker.send("create", **{"type": backend, "job": self.job, **devices, **options})

    def train(self, workers, backend="distributed", **options):
        self.ask_to_create(workers, backend, **options)
        assert [worker.result() for worker in workers] == [None] * len(workers)
        call_all(workers, "init", length=LENGTH, shared=False)
        assert call_all(workers, "step") == [[len(workers)]] * len(workers)
        return workers

    def servers(self, prefix=()):
        """This job on each server that `gradkv status` finds by itself."""
        done = run(*prefix, GRADKV, "status", "--json", env=TOKEN)
        jobs = [job for each in json.loads(done.stdout)["servers"] for job in each.get("jobs", [])]
        return [job for job in jobs if (job["job"], job["name"]) == (self.job, "0")]


@pytest.fixture
def job():
    with Job() as launcher:
        yield launcher


@pytest.fixture
def network():
    with network_or_skip() as made:
        yield made


@pytest.mark.parametrize(("compression", "width"), [(None, 4), ("bf16", 2)])
def test_only_other_hosts_shares_cross_a_socket(job, compression, width):
    workers = job.train(job.spawn_hosts([2, 2]), compression=compression)
    before = job.servers()
    assert [server["memory"]["weights"] for server in before] == pytest.approx(
        [2 * LENGTH] * 2, 0.01
    )
    assert call_all(workers, "step") == [[8]] * 4
    for old, new in zip(before, job.servers(), strict=True):
        for traffic in ("received_bytes", "sent_bytes"):
            assert new[traffic] - old[traffic] == pytest.approx(width * LENGTH / 2, 0.01)


@pytest.mark.parametrize(("spares", "shares"), [(1, [1, 1, 1, 2]), (3, [1, 1, 1])])
def test_spare_servers_take_the_share_that_evens_out_the_links(job, start_server, spares, shares):
    servers = [start_server(env=TOKEN) for _ in range(spares)]
    workers = job.spawn_hosts([1, 1, 1], GRADKV_SERVERS=",".join(s.address for s in servers))
    job.train(workers, colocate=True)
    held = job.servers() if spares < 3 else [server.status()["jobs"][0] for server in servers]
    expected = [4 * LENGTH * share / sum(shares) for share in shares]
    assert [server["memory"]["weights"] for server in held] == pytest.approx(expected, 0.01)


@both_backends
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_host_is_named_on_the_others(job, backend, victim):
    workers = job.train(job.spawn_hosts([1, 1, 1]), backend)
    for worker in workers:
        worker.send("step_to", last=10**6)
    deadline = workers.pop(victim).kill()
    for worker in workers:
        worker.expect_error("unavailable", f"rank {victim} died", "127.0.0.1", by=deadline)


@both_backends
def test_a_worker_that_has_finished_serves_its_shards_until_all_have(job, backend):
    first, last = job.train(job.spawn_hosts([1, 1]), backend)
    first.process.stdin.close()
    with pytest.raises(subprocess.TimeoutExpired):
        first.process.wait(0.5)
    assert last.call("pull") == [2]
    last.send("step")
    last.expect_error("aborted", "rank 0 closed the store")
    assert first.process.wait(HANG_TIMEOUT_S) == 0


@both_backends
def test_a_worker_that_exits_with_a_failure_does_not_wait_for_the_others(job, backend):
    first, _ = job.train(job.spawn_hosts([1, 1]), backend)
    first.send("exit", status=3)
    assert first.process.wait(HANG_TIMEOUT_S) == 3


def test_a_forked_child_does_not_hide_the_death_of_a_worker_that_only_serves(job):
    first, last = job.train(job.spawn_hosts([1, 1]))
    last.call("fork_sleeper")
    last.call("close")
    deadline = last.kill()
    first.send("pull")
    first.expect_error("unavailable", "rank 1 died", by=deadline)


def test_ctrl_c_ends_a_worker_that_only_serves(job):
    first, _ = job.train(job.spawn_hosts([1, 1]))
    first.process.stdin.close()
    time.sleep(0.5)
    first.signal(signal.SIGINT)
    first.process.wait(HANG_TIMEOUT_S)


def test_a_caller_without_the_secret_is_turned_away(job):
    port = free_port()
    first, _ = job.spawn_hosts([1, 1], MASTER_PORT=port)
    _, stranger = job.spawn_hosts([1, 1], MASTER_PORT=port, GRADKV_TOKEN="another")
    job.ask_to_create([first, stranger], "distributed")
    stranger.expect_error("permission_denied", f"rank 0's server 127.0.0.1:{port}", "GRADKV_TOKEN")
    first.expect_blocked()


@pytest.mark.parametrize(
    ("variables", "phrases"),
    [
        ({"MASTER_ADDR": ""}, ["MASTER_ADDR is not set", "gradkv-server", "GRADKV_SERVERS"]),
        ({"MASTER_PORT": "http"}, ["MASTER_PORT", "http"]),
        ({"MASTER_ADDR": "192.0.2.1", "GRADKV_TOKEN": ""}, ["GRADKV_TOKEN is not set"]),
        ({"GRADKV_SOCKET_IFNAME": "none0"}, ['GRADKV_SOCKET_IFNAME is "none0"', "lo"]),
        ({"GRADKV_TLS_CA": "ca.pem"}, ["no TLS", "gradkv-server"]),
    ],
)
def test_settings_that_cannot_work_are_named(job, private_network, variables, phrases):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "RANK": "0", "WORLD_SIZE": "2"}
    workers = job.spawn(1, private_network, TOKEN | master | variables)
    job.ask_to_create(workers, "distributed")
    workers[0].expect_error("invalid_argument", *phrases)


@pytest.mark.parametrize(("memory", "chosen"), [("1GiB", "device"), ("2MiB", "distributed")])
def test_auto_takes_device_if_it_fits(job, capfd, memory, chosen):
    workers = job.spawn_hosts([1, 1], GRADKV_EMU_MEMORY=memory)
    for rank, worker in enumerate(workers):
        worker.send("create", type="auto", job=job.job, devices=[f"emu:{rank}"])
    assert [worker.result() for worker in workers] == [None, None]
    call_all(workers, "init", length=LENGTH, shared=False)
    assert call_all(workers, "step") == [[2], [2]]
    why = (
        f'auto chose "{chosen}": the job spans hosts, and the tensors are on 2 GPUs, and the shards'
    )
    assert why in capfd.readouterr().err


def test_a_trace_has_each_hosts_server(job, tmp_path):
    workers = job.train(job.spawn_hosts([1, 1], GRADKV_TRACE=tmp_path / "trace.json"))
    for worker in workers:
        worker.process.stdin.close()
    assert [worker.process.wait(HANG_TIMEOUT_S) for worker in workers] == [0, 0]
    summary = run(GRADKV, "trace", tmp_path / "trace.json").stdout
    assert len(set(re.findall(r"server 127\.0\.0\.1:\d+", summary))) == 2, summary


def test_hosts_are_counted_where_the_launcher_does_not(job, network):
    hosts = [network.add_host(), network.add_host()]
    job.train(job.spawn_hosts([2, 1], hosts), "auto")
    assert [server["sources"] for server in job.servers(hosts[1].prefix)] == [2, 2]


def test_a_host_that_cannot_be_reached_is_named_on_all(job, network):
    hosts = [network.add_host() for _ in range(3)]
    subprocess.run([*hosts[1].prefix, "ip", "route", "add", "unreachable", hosts[2].ip], check=True)
    workers = job.spawn_hosts([1, 1, 1], hosts, GRADKV_JOIN_WAIT=5)
    job.ask_to_create(workers, "distributed")
    for worker in workers:
        reply = worker.expect_error("unavailable", "GRADKV_SOCKET_IFNAME")
        assert re.search(r"cannot reach rank [12]'s server 192\.0\.2\.[23]:\d+", reply["message"])


def test_the_demo_needs_only_torchrun(network, tmp_path):
    hosts = [network.add_host(), network.add_host()]
    logs = [tmp_path / f"node{node}.log" for node in range(2)]
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2"]
    torchrun += [f"--master-addr={hosts[0].ip}", "--master-port=29500"]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}  # For the demo's twin under DDP.

    def start(node):
        with logs[node].open("w") as log:
            command = (*torchrun, f"--node-rank={node}", DEMO)
            return Child(*command, env=env, prefix=hosts[node].prefix, stdout=log, stderr=log)

    with start(0) as first, start(1) as second:
        statuses = [child.process.wait(10 * HANG_TIMEOUT_S) for child in (first, second)]
    output = logs[0].read_text()
    assert statuses == [0, 0], output + logs[1].read_text()
    assert 'auto chose "distributed": the job spans hosts' in output
    assert float(re.search(r"DDP's weights: (\S+) \(in one step\)", output)[1]) < 1e-6
