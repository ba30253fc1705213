"""Named machines for the checks: network namespaces, each with its own name and processes."""

import contextlib
import os
import subprocess
import time

from support.processes import DIE_WITH_PARENT

TIMEOUT_S = 200  # Only a failing check waits this long.

# The mount is seen by that command alone.
ENTER = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec "$@"'
# When `unshare` is killed, so is all that the command has started.
CONFINE = ("unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")


class Cluster(contextlib.ExitStack):
    def __init__(self, network, folder):
        super().__init__()
        self._network, self._folder = network, folder
        self._hosts = {}
        self._logs = {}

    def add(self, *names):
        """Call it before any command starts."""
        self._hosts |= {name: self._network.add_host() for name in names}
        lines = [f"{host.ip} {name}\n" for name, host in self._hosts.items()]
        (self._folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def start(self, name, command, env=None, cwd=None):
        """Only PATH is inherited, so a variable that a file leaves out is missed."""
        log = self._folder / f"{len(self._logs)}-{name}.log"
        enter = ("sh", "-c", ENTER, "sh", self._folder / "hosts", name)
        with log.open("w") as output:
            process = subprocess.Popen(
                [*DIE_WITH_PARENT, *self._hosts[name].prefix, *CONFINE, *enter, *command],
                env={"PATH": os.environ["PATH"]} | (env or {}),
                cwd=cwd or self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        self._logs[process] = log
        return process

    def log(self, process):
        return self._logs[process].read_text()

    def finish(self, process):
        """Its output, once it has succeeded."""
        assert process.wait(TIMEOUT_S) == 0, self.log(process)
        return self.log(process)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def wait_for(self, process, text):
        deadline = time.monotonic() + TIMEOUT_S
        while text not in self.log(process):
            assert process.poll() is None, self.log(process)
            assert time.monotonic() < deadline, self.log(process)
            time.sleep(0.05)
