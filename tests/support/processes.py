"""Child processes that never outlive their parent, and what /proc says of them."""

import contextlib
import ctypes
import multiprocessing.connection
import os
import re
import select
import subprocess
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
HANG_TIMEOUT_S = 30  # Only a failing test waits this long.

# The kernel kills the child when the thread that started it ends, even by SIGKILL. Python's
# preexec_fn could ask for the same, but is not safe in a process with threads.
DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")


class Child:
    """A process that reads and writes lines, unless `streams` gives it other than pipes.

    `env` is added to its environment, and `prefix`, such as `ip netns exec a`, goes before its
    command. Start it from a thread that outlives it.
    """

    def __init__(self, *command, env=None, prefix=(), **streams):
        self.process = subprocess.Popen(
            [str(word) for word in (*prefix, *DIE_WITH_PARENT, *command)],
            bufsize=0,  # Or `has_output` would miss a line that is already in a buffer.
            env=os.environ | python_path() | (env or {}),
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **streams},
        )

    def write_line(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    def has_output(self, within_s=0):
        return bool(select.select([self.process.stdout], [], [], within_s)[0])

    def read_line(self, within_s=None):
        """Empty if the process has ended, or has written nothing in time."""
        return self.process.stdout.readline().decode() if self.has_output(within_s) else ""

    def exit(self):
        """Ends its input, and returns its exit status."""
        self.process.stdin.close()
        return self.process.wait(HANG_TIMEOUT_S)

    def close(self):
        """Sends SIGKILL, which ends a process that SIGSTOP has frozen too."""
        with self.process:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def python_path():
    """The variable that lets a child import this package."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])
    return {"PYTHONPATH": os.pathsep.join(paths)}


def run(*command, env=None):
    """Runs a program to its end. `env` is added to this process's environment."""
    return subprocess.run(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=HANG_TIMEOUT_S,
        check=False,
    )


def refusal(*command, env=None):
    """The message of a program that must exit with 2 and print nothing else."""
    done = run(*DIE_WITH_PARENT, *command, env=env)
    assert (done.returncode, done.stdout) == (2, ""), done
    return done.stderr


class WorkerFailed(RuntimeError):
    """A worker raised, or did not reply in time."""


def gather_replies(connections, timeout_s):
    """The results, in order, of workers that each send a traceback or None, and a result.

    It stops at the first failure, as the other workers may then wait for ever.
    """
    results = [None] * len(connections)
    waiting = {connection: index for index, connection in enumerate(connections)}
    deadline = time.monotonic() + timeout_s
    while waiting:
        ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
        if not ready:
            raise WorkerFailed(f"workers {list(waiting.values())} took over {timeout_s} s")
        for connection in ready:
            index = waiting.pop(connection)
            failure, results[index] = connection.recv()
            if failure:
                raise WorkerFailed(f"worker {index}: {failure}")
    return results


def state_of(pid):
    """As in ps: T is stopped, and Z is dead."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def status_field(child, name):
    text = Path(f"/proc/{child.process.pid}/status").read_text()
    return int(re.search(rf"^{name}:\s+(\d+)", text, re.MULTILINE)[1])


def resident_bytes(child, field="VmRSS"):
    """As the kernel counts them. VmHWM is the most so far."""
    return status_field(child, field) << 10


def cpu_seconds(child):
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(child.process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def shared_mappings(child):
    rows = [row.split() for row in Path(f"/proc/{child.process.pid}/maps").read_text().split("\n")]
    return [row[5] for row in rows if row[1:2] == ["rw-s"]]


def descriptors(child):
    """What it has open, apart from the standard streams."""
    targets = []
    for entry in Path(f"/proc/{child.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            targets += [os.readlink(entry)] * (int(entry.name) > 2)
    return targets


def unix_sockets():
    """The name of each named Unix socket, by inode. Abstract ones start with @."""
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return {f"socket:[{row[6]}]": row[7] for row in rows if len(row) > 7}


def socket_names(child):
    sockets = unix_sockets()
    return {sockets[target] for target in descriptors(child) if target in sockets}
