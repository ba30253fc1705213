"""Runs programs against the fake NVML. tests/fake_nvml/nvml.cc describes a scenario's lines."""

import json
import os
from pathlib import Path

import pytest
from program import run

BUILD = Path(__file__).resolve().parents[2] / "build/cmake/tests"
MIB = 2**20
NO_PID = 5_000_000  # From here on, Linux has no process.

needs_fake_nvml = pytest.mark.skipif(
    not (BUILD / "fake_nvml/current/libnvidia-ml.so.1").exists(),
    reason="built without the nvidia-nvml-dev package",
)


def gpu(index, used=0, **keys):
    """The lines of a healthy GPU, less or more `keys`. A list is for successive calls."""
    keys = {
        "name": "NVIDIA H100 80GB HBM3",
        "memory": memory(used),
        "utilization": 90 + index if used else 0,
        "rx": 1024 * (300 + index),
        "tx": 1024 * (20 + index),
        **keys,
    }
    return [
        f"{index}.{key} {value}"
        for key, values in keys.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None
    ]


def memory(used, total=81559, reserved=479):
    return f"{total * MIB} {reserved * MIB} {used * MIB}"


def rows(*processes):
    """A process list from (pid, MiB) pairs."""
    return " ".join(f"{pid} {2**64 - 1 if mib is None else mib * MIB}" for pid, mib in processes)


def environment(lines, driver="current"):
    folder = BUILD / "fake_nvml" / driver
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "FAKE_NVML": "\n".join(lines)}


def mem(lines, driver="current"):
    done = run("mem", "--json", env=environment(lines, driver))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def note(report, phrase):
    """The one note that has the phrase."""
    [found] = [text for text in report["notes"] if phrase in text]
    return found
