"""Starts gradkv-server as a real process, and makes sure that none outlives its test."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradkv

PROGRAMS = Path(os.environ.get("GRADKV_TEST_PROGRAMS", Path(sys.executable).parent))
SERVER, GRADKV = (str(PROGRAMS / name) for name in ("gradkv-server", "gradkv"))
PATIENCE_S = 30  # Only a failing test waits this long.

# The kernel kills the server when the thread that started it ends, even by SIGKILL. Python's
# preexec_fn could ask for the same, but is not safe in a process with threads.
DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")


def run(*command, env=None):
    """Runs a program to its end. `env` is added to this process's environment."""
    return subprocess.run(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )


class Server:
    """A running gradkv-server, on a free loopback port unless `flags` has --listen.

    `env` is added to its environment, and `prefix`, such as `ip netns exec a`, goes before its
    command. Both also hold for `status`. With `listen=None`, the server finds its own address.
    Start it from a thread that outlives it.
    """

    def __init__(self, *flags, env=None, prefix=(), listen="127.0.0.1:0"):
        flags = [str(flag) for flag in flags]
        if listen and not any(flag.startswith("--listen") for flag in flags):
            flags += ["--listen", listen]
        self._env = env or {}
        self._prefix = tuple(prefix)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it.)
        self.process = subprocess.Popen(
            [*self._prefix, *DIE_WITH_PARENT, SERVER, *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | self._env,
        )
        try:
            self.address = self.announced("listening on ")
        except BaseException:
            self.kill()
            raise

    def announced(self, start):
        """What follows `start` on the next line of the server's standard output."""
        ready = select.select([self.process.stdout], [], [], PATIENCE_S)[0]
        line = self.process.stdout.readline().decode() if ready else ""
        assert line.startswith(start), f"the server printed {line!r}, and logged:\n{self.log()}"
        return line.removeprefix(start).strip()

    def status(self, env=None):
        """What `gradkv status --json` says of this server."""
        command = (*self._prefix, GRADKV, "status", "--json", self.address)
        done = run(*command, env=self._env | (env or {}))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["servers"][0]

    def wait_for(self, condition):
        """The first status for which `condition` holds."""
        deadline = time.monotonic() + PATIENCE_S
        while not condition(status := self.status()):
            assert time.monotonic() < deadline, f"the status is still {status}"
            time.sleep(0.02)
        return status

    def log(self):
        """Its standard error so far."""
        if self._log.closed:
            return self._whole_log
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def kill(self):
        """Sends SIGKILL, which ends a process that SIGSTOP has frozen too."""
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self._whole_log = self.log()
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def refusal(*command, env=None):
    """The message of a program that must exit with 2 and print nothing else."""
    done = run(*DIE_WITH_PARENT, *command, env=env)
    assert (done.returncode, done.stdout) == (2, ""), done
    return done.stderr


def on_each(items, call):
    """Calls `call` on all of `items` at once, as collective calls need. Returns the results."""
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))


@contextlib.contextmanager
def job_on(*servers, workers=1, **options):
    """The stores of a new job, by rank, all in this process."""
    options = {"job": uuid.uuid4().hex, "name": "main", "timeout": PATIENCE_S, **options}
    options |= {"servers": [server.address for server in servers], "world_size": workers}
    stores = on_each(
        range(workers), lambda rank: gradkv.create("distributed", rank=rank, **options)
    )
    try:
        yield stores
    finally:
        on_each(stores, lambda store: store.close())
