"""The machine that the benchmark runs on: what it is, and keeping to two cores and loopback."""

import atexit
import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BARE_LOOP = ROOT / "build/cmake/tests/libbare_loop.so"
MXNET_PYTHON = ROOT / "build/mxnet/bin/python"
DEEPSPEED = ROOT / "build/deepspeed"
CORES = 2


def output_of(*command):
    """Its first line, or nothing if it cannot run."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.partition("\n")[0]


def remove_at_exit(folder):
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def available_bytes():
    """The host's, or less in a container."""
    available = psutil.virtual_memory().available
    for folder, limit, used, cache in (
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        cgroup = Path("/sys/fs/cgroup", folder)
        with contextlib.suppress(OSError, ValueError):  # No such cgroup, or no limit.
            most, taken = (int((cgroup / name).read_text()) for name in (limit, used))
            stats = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
            available = min(available, most - taken + int(stats.get(cache, 0)))
    return available


def has_only_loopback():
    addresses = psutil.net_if_addrs()
    families = {each.family for name in addresses.keys() - {"lo"} for each in addresses[name]}
    return not families & {socket.AF_INET, socket.AF_INET6}


def confine():
    """Starts this program again in a network namespace of its own, where the system allows it."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    if has_only_loopback():
        return
    user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    script = 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"'
    prefix = ["unshare", "--net", *user, "sh", "-c", script, "sh"]
    if output_of(*prefix, "echo", "works"):
        os.execvp(prefix[0], [*prefix, *sys.orig_argv])


def describe():
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    mxnet = next(MXNET_PYTHON.parents[1].glob("lib/*/site-packages/mxnet-*.dist-info"), None)
    deepspeed = next(DEEPSPEED.glob("deepspeed-*.dist-info"), None)
    hardware = {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "huge_pages": setting.read_text().strip() if setting.exists() else None,
        "load_at_start": os.getloadavg()[0],
    }
    versions = {name: importlib.metadata.version(name) for name in ("gradkv", "torch", "numpy")}
    versions |= {
        "commit": output_of("git", "describe", "--always", "--dirty") or None,
        "python": platform.python_version(),
        "linux": platform.release(),
        "mpi": output_of("mpirun", "--version").removeprefix("mpirun ") or None,
        "mxnet": mxnet and mxnet.stem.removeprefix("mxnet-"),
        "deepspeed": deepspeed and deepspeed.stem.removeprefix("deepspeed-"),
    }
    return {"hardware": hardware, "versions": versions}
