"""`gradkv bench`. Its server shares its stderr, so `run` returns only once both are gone."""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support.processes import DIE_WITH_PARENT, HANG_TIMEOUT_S, refusal, run
from support.servers import GRADKV, SERVER, Server

SMALL = ("bench", "--params", "300001", "--rounds", "3")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
FAKE_NVIDIA = Path(__file__).resolve().parents[2] / "build" / "cmake" / "tests" / "fake_nvidia"
THREE_GPUS = {
    "LD_LIBRARY_PATH": str(FAKE_NVIDIA),
    "GRADKV_NCCL": str(FAKE_NVIDIA / "libnccl.so.2"),
    "FAKE_NVIDIA_GPUS": "3",
    "CUDA_VISIBLE_DEVICES": "0,1,2",
}
ON_THE_CPU = [("local", "shared"), ("local", "ordinary"), ("distributed", "ordinary")]


def bench(*flags, env=NO_GPU, program=GRADKV):
    done = run(program, *SMALL, "--json", *flags, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def ways(report):
    return [(result["backend"], result["memory"]) for result in report["results"]]


def skipped(report):
    return {entry["backend"]: entry["reason"] for entry in report["skipped"]}


def test_every_backend_is_timed_or_accounted_for():
    report = bench("--workers", 3, "--optimizer", "adamw")
    assert ways(report) == ON_THE_CPU
    assert list(skipped(report)) == ["device"]
    assert (report["parameters"], report["rounds"]) == (300001, 3)
    assert report["optimizer"].startswith("AdamW(")
    for result in report["results"]:
        assert result["replicas"] == 3
        for times in result["ms"], result["floor_ms"]:
            assert 0 < times["min"] <= times["median"] <= times["max"]


def test_the_table_has_a_row_for_the_floor_and_for_each_way():
    done = run(GRADKV, "bench", "--params", 1, "--workers", 1, "--rounds", 1, env=NO_GPU)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"^memory floor( +\d+\.\d\d){3}$", done.stdout, re.M)
    assert len(re.findall(r"^(local|distributed), .*( +\d+\.\d\d){4}$", done.stdout, re.M)) == 3
    assert "\ndevice was not timed: " in done.stdout


def test_a_jobs_variables_are_ignored(tmp_path):
    missing = str(tmp_path / "missing")
    with Server() as server:
        launcher = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "x", "DMLC_ROLE": "server"}
        job = {"GRADKV_SERVERS": server.address, "GRADKV_HOST_SUM": "x"}
        job |= dict.fromkeys(("GRADKV_TLS_CA", "GRADKV_TOKEN_FILE", "GRADKV_SOCKET_DIR"), missing)
        report = bench(env=NO_GPU | launcher | job)
        assert ways(report) == ON_THE_CPU
        assert server.address not in report["servers"]


def test_named_servers_get_the_token_and_keep_nothing():
    token = {"GRADKV_TOKEN": "a-token-for-this-test"}
    with Server(env=token) as one, Server(env=token) as two:
        flags = ("--servers", f"{one.address},{two.address}")
        assert bench(*flags, env=NO_GPU | token)["servers"] == [one.address, two.address]
        for server in one, two:
            assert server.wait_for(lambda status: not status["jobs"])["memory"]["peak"] > 0
        assert "token" in refusal(GRADKV, *SMALL, *flags, env=NO_GPU)


def test_the_server_is_found_beside_the_program_or_on_the_path(tmp_path):
    nowhere = NO_GPU | {"PATH": str(tmp_path)}
    assert ways(bench(env=nowhere)) == ON_THE_CPU
    alone = shutil.copy(GRADKV, tmp_path)
    assert ways(bench(program=alone, env=NO_GPU | {"PATH": str(Path(SERVER).parent)})) == ON_THE_CPU
    assert "not beside this program" in skipped(bench(program=alone, env=nowhere))["distributed"]
    (tmp_path / "gradkv-server").symlink_to(shutil.which("false"))
    assert "did not start" in skipped(bench(program=alone, env=nowhere))["distributed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_server_too(number):
    command = [*DIE_WITH_PARENT, "env", "--default-signal", GRADKV, "bench", "--params", "1M"]
    with subprocess.Popen(
        [*command, "--rounds", "10000"], stderr=subprocess.PIPE, env=os.environ | NO_GPU
    ) as process:
        try:
            deadline = time.monotonic() + HANG_TIMEOUT_S
            while len(os.listdir(f"/proc/{process.pid}/task")) == 1:  # The server comes first.
                assert time.monotonic() < deadline
                time.sleep(0.01)
            process.send_signal(number)
            process.communicate(timeout=HANG_TIMEOUT_S)
        finally:
            process.kill()
    assert process.returncode == -number


@pytest.mark.skipif(not (FAKE_NVIDIA / "libnccl.so.2").exists(), reason="built without CUDA")
def test_one_worker_drives_every_visible_gpu():
    report = bench(env=THREE_GPUS)
    assert ways(report) == [*ON_THE_CPU, ("device", "gpu")]
    assert report["results"][-1]["replicas"] == 3


class Corrupter(socketserver.BaseRequestHandler):
    """Relays to a server, and negates each float32 on the way there that is a little under 1."""

    def handle(self):
        with socket.create_connection(self.server.target) as far, contextlib.suppress(OSError):
            while True:
                source = select.select([self.request, far], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is far:
                    self.request.sendall(data)
                else:
                    far.sendall(re.sub(rb"(?<=\0\0[\x70-\x7c])\x3f", b"\xbf", data))


def test_a_wrong_result_gives_no_time():
    with Server() as server, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Corrupter) as relay:
        relay.target = ("127.0.0.1", int(server.address.split(":")[1]))
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        flags = ("--params", 5000, "--servers", f"127.0.0.1:{relay.server_address[1]}")
        try:
            message = refusal(GRADKV, "bench", *flags, env=NO_GPU)
        finally:
            relay.shutdown()
    assert re.search(r'under "distributed", weight \d+ is', message)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--params", "50T", r"need about .* Give --params \d+M or fewer"),
        ("--params", "0", "not a count above zero"),
        ("--workers", "0", "--workers is 0. Give a number from 1 to 64"),
        ("--rounds", "0", "--rounds is 0"),
        ("--optimizer", "shampoo", "Choose sgd"),
        ("--servers", ",", "--servers is empty"),
    ],
)
def test_a_bad_flag_is_refused(flag, value, message):
    assert re.search(message, refusal(GRADKV, "bench", flag, value))
