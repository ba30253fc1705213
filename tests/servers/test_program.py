"""gradkv-server as a program: its flags, its config file, its port and its signals."""

import os
import re
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import gradkv
from support.processes import DIE_WITH_PARENT, HANG_TIMEOUT_S, refusal, run
from support.servers import GRADKV, SERVER
from support.threads import job_on, on_each

ANY_PORT = ("--listen", "127.0.0.1:0")
CONFIG = """\
# Settings for a test.
listen = "127.0.0.1:0"
memory-limit = "48MiB"
max-jobs = 3
threads = 5
keepalive = 7.5
"""
CONFIGURED = "memory limit 48.0 MiB, max jobs 3, threads 5, keepalive 7.5 s"


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "server.toml").write_bytes(text.encode(encoding))
        return tmp_path / "server.toml"

    return write


@pytest.mark.parametrize("program", [SERVER, GRADKV])
def test_help_and_version(program):
    name = Path(program).name
    version, usage = run(program, "--version"), run(program, "--help")
    assert (version.returncode, version.stdout) == (0, f"{name} {gradkv.__version__}\n")
    assert usage.returncode == 0
    assert f"Usage: {name} " in usage.stdout


def test_defaults(start_server, private_network):
    server = start_server(prefix=private_network, listen=None)
    assert server.address == "127.0.0.1:29600"
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < server.status()["memory_limit"] <= 0.8 * ram
    assert "max jobs 64" in server.log()
    assert "keepalive 30 s" in server.log()


def test_the_default_threads_follow_the_cores_that_it_may_use(start_server):
    one_core = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
    assert "threads 1," in start_server(prefix=one_core).log()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--memory-limit", "plenty"], '--memory-limit is "plenty"'),
        (["--memory-limit", "16"], "Give a unit"),
        (["--max-jobs", "0"], "--max-jobs"),
        (["--threads", "two"], "--threads"),
        (["--keepalive", "0.5"], '--keepalive is "0.5"'),
        (["--metrics", "70000"], "--metrics"),
        (["--token-file", ""], "--token-file: it is empty"),
        (["--config", "absent.toml"], "No such file"),
        (["--memory"], "--memory"),
    ],
)
def test_a_bad_flag_is_named(flags, phrase):
    assert phrase in refusal(SERVER, *ANY_PORT, *flags)


@pytest.mark.parametrize("address", ["0", "127.0.0.1", "127.0.0.1:65536", "http://127.0.0.1:0"])
def test_a_bad_address_is_named(address):
    assert f'--listen has "{address}". Write HOST:PORT' in refusal(SERVER, "--listen", address)


def test_counts_are_decimal(start_server, config):
    server = start_server("--max-jobs", "010", "--config", config("threads = 09"))
    assert "max jobs 10, threads 9," in server.log()
    assert "--threads" in refusal(SERVER, *ANY_PORT, "--threads", "0x2")


def test_the_limits_reach_the_server(start_server):
    server = start_server("--memory-limit", "1MiB", "--max-jobs", "1")
    with job_on(server) as [kv]:
        with pytest.raises(gradkv.Error, match=re.escape(server.address)) as too_large:
            kv.init("w", np.zeros(1 << 20, "float32"))
        with pytest.raises(gradkv.Error, match="--max-jobs") as too_many, job_on(server):
            pass
    assert too_large.value.code == too_many.value.code == "resource_exhausted"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CONFIG, id="clean"),
        pytest.param("\ufeff" + CONFIG.partition("\n")[2], id="byte order mark"),
        pytest.param(CONFIG.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CONFIG.replace("\n", "\r"), id="CR"),
        pytest.param(CONFIG.replace("-", "_"), id="underscores"),
        pytest.param(CONFIG.replace(" ", "\xa0"), id="no-break spaces"),
        pytest.param(CONFIG.upper(), id="capitals"),
        pytest.param(CONFIG.replace('"', "").replace("48", "48 "), id="unquoted"),
        pytest.param(CONFIG.replace('"', "'").replace(" = ", "=").strip(), id="terse"),
        pytest.param(CONFIG.replace("\n", "  # Why, and = what.\n\n\t"), id="comments"),
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(start_server, config, text):
    server = start_server("--config", config(text), listen=None, env={"DMLC_ROLE": "server"})
    assert CONFIGURED in server.log()


def test_flags_win_over_the_config_file(start_server, config):
    server = start_server("--memory-limit", "5MB", "--config", config(CONFIG), "--threads", "2")
    assert server.status()["memory_limit"] == 5_000_000
    assert "max jobs 3, threads 2," in server.log()


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("memory-limt = 1GiB", '"memory-limt", which is not a setting'),
        ("threads: 2", "Write NAME = VALUE"),
        ("config = other.toml", '"config", which is not a setting'),
        ("version = 1", '"version", which is not a setting'),
        ("[server]\nthreads = 2", 'the section "server"'),
        ("threads = 2\nthreads = 3", "sets threads twice"),
        ("max_jobs = 2\nthreads = 1\nmax-jobs = 3", "sets max-jobs twice"),
        ("threads = many", "--threads"),
        ("insecure = perhaps", "--insecure"),
        ("token-file =", "--token-file: it is empty"),
        ('token-file = "a#b"', "A # starts a comment"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(config, text, phrase):
    message = refusal(SERVER, *ANY_PORT, "--config", config(text))
    assert "server.toml" in message
    assert phrase in message


def test_a_config_file_in_utf16_is_named_as_such(config):
    assert "is UTF-16" in refusal(SERVER, *ANY_PORT, "--config", config(CONFIG, "utf-16"))


@pytest.mark.parametrize("role", ["server", "scheduler"])
def test_mxnets_variables_give_the_address(start_server, role):
    env = {"DMLC_ROLE": role, "DMLC_PS_ROOT_URI": "127.0.0.2"}
    assert "DMLC_PS_ROOT_PORT is not set" in refusal(SERVER, env=env)
    env["DMLC_PS_ROOT_PORT"] = "0"
    assert start_server(env=env, listen=None).address.startswith("127.0.0.2:")
    assert start_server(env=env).address.startswith("127.0.0.1:")


# https://github.com/dmlc/ps-lite/issues/165
def test_a_busy_port_is_refused_and_its_server_goes_on(shared_server):
    message = refusal(SERVER, "--listen", shared_server.address)
    assert shared_server.address in message
    assert "in use" in message
    assert shared_server.status()["jobs"] == []


# https://github.com/dmlc/ps-lite/issues/165
def test_a_killed_server_can_restart_at_once_on_its_port(start_server):
    first = start_server()
    with grpc.insecure_channel(first.address) as channel:  # Leaves a connection in TIME_WAIT.
        grpc.channel_ready_future(channel).result(HANG_TIMEOUT_S)
        first.kill()
    with job_on(start_server("--listen", first.address)) as [kv]:
        kv.init("w", np.arange(3, dtype="float32"))
        assert kv.pull("w").tolist() == [0, 1, 2]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_its_workers_learn_why(start_server, stop):
    server = start_server("--metrics", "0")
    ones = np.ones(4, "float32")
    with ThreadPoolExecutor(1) as thread, job_on(server, workers=2) as stores:
        on_each(stores, lambda kv: kv.init("w", ones))
        waiting = thread.submit(stores[0].pushpull, "w", ones, out=np.empty_like(ones))
        server.wait_for(lambda status: status["jobs"][0]["waits"])
        server.process.send_signal(stop)
        assert server.process.wait(HANG_TIMEOUT_S) == 0
        for call in (waiting.result, stores[1].barrier):
            with pytest.raises(gradkv.Error, match=re.escape(server.address)) as caught:
                call()
            assert caught.value.code == "unavailable"
    assert f"stopping on {stop.name}" in server.log()


def test_it_outlives_the_reader_of_its_log():
    command = [*DIE_WITH_PARENT, SERVER, *ANY_PORT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        ready = server.stdout.readline()
        server.stderr.close()
        server.terminate()  # It logs that.
    assert ready.startswith(b"listening on ")
    assert server.returncode == 0


def test_it_raises_its_limit_on_descriptors(start_server):
    server = start_server(prefix=("prlimit", "--nofile=64:512"))
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (512, 512)


def test_standard_health_checks_work_without_the_token(start_server):
    server = start_server(env={"GRADKV_TOKEN": "secret"})  # Kubernetes' probes cannot send one.
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=HANG_TIMEOUT_S)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_standard_reflection_describes_the_service(shared_server):
    with grpc.insecure_channel(shared_server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "gradkv.v1.Store" in database.get_services()
        [service] = database.FindFileContainingSymbol("gradkv.v1.Store").service
    assert {method.name for method in service.method} == {"Exchange"}
