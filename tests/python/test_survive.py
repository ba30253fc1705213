"""The example that survives, under torchrun, with a worker or a server killed from outside."""

import contextlib
import fcntl
import io
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
from safetensors.torch import load_file

from support.processes import DIE_WITH_PARENT
from support.servers import Server
from support.torch_training import bits
from support.torch_workers import run_on_workers

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = str(ROOT / "client/examples/survive.py")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
STEPS, SAVE_EVERY, KILLED_AFTER = 260, 20, 47
PIPE_BYTES = 4096  # About 190 lines. The run cannot get further ahead of the test, and so not end.


def command(folder, store):
    options = [f"--store={store}", f"--steps={STEPS}", f"--save-every={SAVE_EVERY}"]
    return [EXAMPLE, str(folder), *options]


def run_unbroken(argv):
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(EXAMPLE, run_name="__main__")
    return out.getvalue()


def contents(folder):
    return {
        (file.name, key): bits([tensor])
        for file in folder.rglob("*.safetensors")
        for key, tensor in load_file(file).items()
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    output, _ = run_on_workers(2, run_unbroken, {"argv": command(folder, "local")})
    losses = dict(re.findall(r"^step (\d+): loss (\S+)$", output, re.M))
    assert float(losses[str(STEPS)]) < float(losses["1"]) / 2
    return losses, contents(folder)


def assert_survives(kill, store, folder, unbroken, env=None):
    ours, theirs = os.pipe()
    fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    torchrun = [*DIE_WITH_PARENT, *TORCHRUN, "--nproc-per-node=2", "--max-restarts=1"]
    with subprocess.Popen(
        torchrun + command(folder, store), stdout=theirs, env=os.environ | (env or {})
    ) as agent:
        os.close(theirs)
        try:
            with open(ours, "rb", buffering=0) as pipe:
                output = b""
                while not (line := pipe.readline()).startswith(b"step %d:" % KILLED_AFTER):
                    assert line, "the run ended early"
                    output += line
                kill(psutil.Process(agent.pid).children())
                output += line + pipe.read()
            assert agent.wait() == 0
        finally:
            agent.terminate()

    _, first, second = output.decode().split("starting after step ")
    reached = int(re.findall(r"^step (\d+)", first, re.M)[-1])
    resumed = int(second.split()[0])
    assert reached < STEPS
    last_saves = {reached // SAVE_EVERY, (reached - 1) // SAVE_EVERY}  # It may have died in one.
    assert resumed in {SAVE_EVERY * count for count in last_saves}
    losses, tensors = unbroken
    repeated = re.findall(r"^step (\d+): loss (\S+)$", second, re.M)
    assert repeated == list(losses.items())[resumed:]
    assert len(tensors) > 20
    assert contents(folder) == tensors


def test_a_killed_worker_costs_the_steps_since_the_last_save(tmp_path, unbroken):
    def kill(workers):
        (victim,) = (worker for worker in workers if worker.environ().get("RANK") == "1")
        victim.send_signal(signal.SIGKILL)

    assert_survives(kill, "local", tmp_path, unbroken)


def test_so_does_a_server_that_is_killed_and_restarted(tmp_path, unbroken):
    with contextlib.ExitStack() as servers:
        spared, victim = servers.enter_context(Server()), Server()

        def kill(_):
            victim.kill()
            servers.enter_context(Server(listen=victim.address))

        servers.callback(victim.kill)
        env = {"GRADKV_SERVERS": f"{spared.address},{victim.address}"}
        assert_survives(kill, "distributed", tmp_path, unbroken, env)
