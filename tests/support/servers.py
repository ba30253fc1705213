"""Starts gradkv-server as a real process, and reads its status."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.processes import HANG_TIMEOUT_S, Child, run

PROGRAMS = Path(os.environ.get("GRADKV_TEST_PROGRAMS", Path(sys.executable).parent))
SERVER, GRADKV = (str(PROGRAMS / name) for name in ("gradkv-server", "gradkv"))


class Server(Child):
    """A running gradkv-server, on a free loopback port unless `flags` has --listen.

    `env` and `prefix` also hold for `status`. With `listen=None`, the server finds its own address.
    """

    def __init__(self, *flags, env=None, prefix=(), listen="127.0.0.1:0"):
        flags = [str(flag) for flag in flags]
        if listen and not any(flag.startswith("--listen") for flag in flags):
            flags += ["--listen", listen]
        self._env = env or {}
        self._prefix = tuple(prefix)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it.)
        streams = {"stdin": subprocess.DEVNULL, "stderr": self._log}
        super().__init__(SERVER, *flags, env=env, prefix=prefix, **streams)
        try:
            self.address = self.announced("listening on ")
        except BaseException:
            self.close()
            raise

    def announced(self, start):
        """What follows `start` on the next line of the server's standard output."""
        line = self.read_line(HANG_TIMEOUT_S)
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
        deadline = time.monotonic() + HANG_TIMEOUT_S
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
        return self.process.wait(HANG_TIMEOUT_S)

    def close(self):
        super().close()
        self._whole_log = self.log()
        self._log.close()

    kill = close


def addresses(servers):
    return [server.address for server in servers]


def job_of(status, name):
    (job,) = (job for job in status["jobs"] if job["job"] == name)
    return job


def await_workers(server, count):
    """Waits until so many have joined the server's jobs."""
    server.wait_for(lambda status: sum(len(job["workers"]) for job in status["jobs"]) == count)


def await_nothing_held(server):
    return server.wait_for(lambda status: not status["jobs"] and status["memory"]["total"] == 0)
