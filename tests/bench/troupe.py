"""Starts the processes that a way runs in, and passes them commands."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import machine
import psutil

PATIENCE_S = 600
PLAYER = str(Path(__file__).with_name("player.py"))
# Or torch.optim's temporaries would be mapped anew, and fault page by page, in every step.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": 0,
    "MALLOC_TRIM_THRESHOLD_": 2**36,
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Unavailable(Exception):
    """Says why a way cannot run here."""


class Troupe:
    """`commands` are pairs of a command line and its variables. They start `players` players."""

    def __init__(self, runtime, players, commands):
        self._folder = tempfile.TemporaryDirectory(prefix="gradkv-bench-")
        self._log = Path(self._folder.name, "log")
        self._processes, self._players = [], []
        tail = [PLAYER, runtime, str(players), self._folder.name]
        try:
            with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
                listener.bind(f"{self._folder.name}/socket")
                listener.listen()
                for command, variables in commands:
                    added = {name: str(value) for name, value in (ALLOCATOR | variables).items()}
                    process = subprocess.Popen(
                        ["setpriv", "--pdeathsig", "KILL", *command, *tail],
                        env=os.environ | added,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                    )
                    self._processes.append(process)
                self._accept(listener, players)
        except BaseException:
            self.close()
            raise

    def _accept(self, listener, players):
        deadline = time.monotonic() + PATIENCE_S
        while len(self._players) < players:
            if wait([listener], 0.1):
                self._players.append(Connection(listener.accept()[0].detach()))
            elif time.monotonic() > deadline or any(p.poll() is not None for p in self._processes):
                raise Unavailable(f"it did not start: {' '.join(self._last_words().split())}")

    def _last_words(self):
        return self._log.read_text(errors="replace")[-600:]

    def call(self, *command):
        """Every player's answer, in no order."""
        for player in self._players:
            player.send(command)
        answers, waiting = [], list(self._players)
        while waiting:
            if not (ready := wait(waiting, PATIENCE_S)):
                raise RuntimeError(f"{command[:2]} took over {PATIENCE_S} s")
            try:
                failure, answer = ready[0].recv()
            except (EOFError, ConnectionError):
                failure = f"A worker died. Its output ends:\n{self._last_words()}"
            if failure:
                raise RuntimeError(f"{command[:2]} failed.\n{failure}")
            answers.append(answer)
            waiting.remove(ready[0])
        return answers

    def _family(self):
        parents = [psutil.Process(p.pid) for p in self._processes if p.poll() is None]
        return parents + [child for parent in parents for child in parent.children(recursive=True)]

    def resident_bytes(self):
        """Of all its processes, servers included. A page that two share counts half for each."""
        self.call("trim")
        text = "".join(Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in self._family())
        return sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", text, re.M))) << 10

    def close(self):
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            process.wait()
        for player in self._players:
            player.close()
        self._folder.cleanup()


def torch_troupe(workers):
    commands = [([sys.executable], {"BENCH_RANK": rank}) for rank in range(workers)]
    return Troupe("ways_torch", workers, commands)


def mpi_troupe(workers, single_copy):
    if not shutil.which("mpirun") or "Open MPI" not in machine.output_of("mpirun", "--version"):
        raise Unavailable("Open MPI's mpirun is not on the PATH. Install openmpi-bin.")
    _require_private_network()
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["-n", str(workers), sys.executable]
    files = tempfile.mkdtemp(prefix="gradkv-bench-", dir="/dev/shm")  # A killed job leaves them.
    machine.remove_at_exit(files)
    variables = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_btl_vader_single_copy_mechanism": single_copy,
        "OMPI_MCA_btl_vader_backing_directory": files,
        "OMPI_MCA_orte_tmpdir_base": files,
    }
    return Troupe("ways_mpi", workers, [(command, variables)])


def mxnet_local_troupe(_workers, engine):
    """One process has a context for each worker, as that store is meant to be used."""
    variables = {
        "threads in an operator": {"OMP_NUM_THREADS": 2},
        "operators side by side": {"MXNET_CPU_WORKER_NTHREADS": 2},
        "naive": {"OMP_NUM_THREADS": 2, "MXNET_ENGINE_TYPE": "NaiveEngine"},
    }[engine]
    return Troupe("ways_mxnet", 1, [(_mxnet_python(), variables | {"BENCH_RANK": 0})])


def mxnet_dist_troupe(workers, servers):
    """In the scheduler and the servers, `import mxnet` never returns."""
    python = _mxnet_python()
    _require_private_network()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": port,
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_WORKER": workers,
        "DMLC_NUM_SERVER": servers,
        "BENCH_RANK": 0,  # The scheduler gives out the ranks.
    }
    roles = ["scheduler", *["server"] * servers, *["worker"] * workers]
    return Troupe("ways_mxnet", workers, [(python, job | {"DMLC_ROLE": role}) for role in roles])


def _mxnet_python():
    if not machine.MXNET_PYTHON.exists():
        raise Unavailable(
            "MXNet is not in build/mxnet. `make bench` puts it there on x86-64 with Python 3.11 "
            "or older."
        )
    return [str(machine.MXNET_PYTHON)]


def _require_private_network():
    if not machine.has_only_loopback():
        raise Unavailable(
            "it may listen on every interface, and no private network namespace could be made. "
            "Run as root, or allow user namespaces."
        )
