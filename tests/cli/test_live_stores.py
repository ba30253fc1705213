"""What a running job's stores hold, beside its processes in `gradkv mem`."""

import contextlib
import ctypes
import json
import os
import struct
import subprocess
import sys
import uuid

import pytest
from live_support import BUILD, NO_PID, environment, gpu, mem, needs_fake_nvml, note, rows
from program import GRADKV

pytestmark = needs_fake_nvml

CUDA = BUILD / "fake_nvidia"
FIELDS = ("weights", "gradients", "optimizer_state", "staging", "cached", "total", "peak")

# Each `report` prints a value, and waits for the test to ask for the next.
PRELUDE = f"""
import json, os, sys

def report(value):
    print(json.dumps(value), flush=True)
    sys.stdin.readline()

def ledger(kv):
    return [{{field: place[field] for field in {FIELDS}}} for place in kv.memory()]
"""

JOB = """
import numpy as np
import gradkv

def start(type, size, **options):
    kv = gradkv.create(type, rank=0, world_size=1, **options)
    kv.init("w", np.ones(size, "float32"))
    kv.set_optimizer(gradkv.SGD(lr=1, momentum=0.9))
    return kv

first = start("device", 300_000, devices=["cuda:0", "cuda:1"])
tensors = [first.empty(300_000, device=index) for index in (0, 1)]
first.pull("w", out=tensors)
first.pushpull("w", tensors)
second = start("device", 70_000, devices=["cuda:1"])
host = start("local", 2**20)
report([ledger(first), ledger(second)])

if os.fork() == 0:
    report(os.getpid())
    os._exit(0)
os.wait()

extra = first.empty(2**20, device=0)
second.close()
host.close()
report(ledger(first))
"""


@contextlib.contextmanager
def running(program, **variables):
    """Gives the program's pid, and a function that returns its next report."""
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + program],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:

        def reports():
            while True:
                yield json.loads(process.stdout.readline())
                process.stdin.write(b"\n")

        try:
            yield process.pid, reports().__next__
        finally:
            process.kill()


def cuda_uuid(index):
    """As the fake CUDA driver has it."""
    return uuid.UUID(bytes=bytes([0xC0 + index]) * 16)


def machine(pid, cuda_indices=(0,)):
    """The process is on every GPU. NVML lists them in the order of `cuda_indices`."""
    lines = [f"count {len(cuda_indices)}"]
    for index, cuda in enumerate(cuda_indices):
        lines += gpu(index, 900, uuid=f"GPU-{cuda_uuid(cuda)}", compute=rows((pid, 900)))
    return lines


def stores(report):
    found = [entry["processes"][0]["store"] for entry in report["gpus"]]
    return [store and {field: store[field] for field in FIELDS} for store in found]


@pytest.mark.skipif(not (CUDA / "libnccl.so.2").exists(), reason="built without CUDA")
def test_a_jobs_stores_are_shown_on_their_gpus_whatever_cuda_calls_them():
    order = (2, 1, 3, 0)  # The fake CUDA cannot reorder its GPUs, so NVML does.
    libraries = {"LD_LIBRARY_PATH": str(CUDA), "GRADKV_NCCL": str(CUDA / "libnccl.so.2")}
    with running(JOB, CUDA_VISIBLE_DEVICES="3,1,0,2", **libraries) as (pid, next_report):
        first, [second] = next_report()
        assert all(first[0][field] > 0 for field in ("weights", "gradients", "optimizer_state"))
        both = {field: first[1][field] + second[field] for field in FIELDS}
        report = mem(machine(pid, order))
        assert stores(report) == [None, both, None, first[0]]
        on_host = note(report, "on the host: weights 4.0 MiB, gradients 0 B, optimizer state 4.0")
        assert on_host.startswith(f"Process {pid}:")

        forked = mem(machine(next_report(), order))
        assert (stores(forked), forked["notes"]) == ([None] * 4, [])

        later = next_report()
        assert later[0]["gradients"] > first[0]["gradients"]
        report = mem(machine(pid, order))
        assert (stores(report), report["notes"]) == ([None, later[1], None, later[0]], [])


def record(*figures, version=1):
    return struct.pack("=Q32s7Q", version, cuda_uuid(0).hex.encode(), *figures)


@contextlib.contextmanager
def publishing(contents):
    """This process holds a store's file, under two numbers."""
    with open(os.memfd_create("gradkv-usage"), "wb", buffering=0) as file:
        file.write(contents)
        with open(os.dup(file.fileno()), "wb"):
            yield


SOUND = (1, 2, 4, 8, 16, 31, 40)


def test_the_first_version_of_the_file_is_read_and_counted_once():
    with publishing(record(*SOUND)):
        assert stores(mem(machine(os.getpid()))) == [dict(zip(FIELDS, SOUND, strict=True))]


def test_a_store_on_a_mig_instance_is_shown_on_its_gpu():
    instance = ["0.mig 1", "0/1.memory 9 0 1", f"0/1.uuid MIG-{cuda_uuid(0)}"]
    with publishing(record(*SOUND)):
        assert stores(mem([*machine(os.getpid(), [5]), *instance]))[0]["total"] == 31


@pytest.mark.parametrize(
    "contents",
    [
        record(*SOUND, version=2),
        record(*SOUND)[:-1],
        record(1, 2, 4, 8, 16, 32, 40),
        record(1, 2, 4, 8, 16, 31, 30),
        record(2**63, 2**63, 0, 0, 5, 5, 5),
    ],
    ids=["newer", "short", "wrong-total", "wrong-peak", "overflow"],
)
def test_a_file_that_makes_no_sense_gives_a_note_and_no_figures(contents):
    with publishing(record(*SOUND)), publishing(contents):
        report = mem(machine(os.getpid()))
    assert stores(report) == [None]
    assert note(report, "figures cannot be read").startswith(f"Process {os.getpid()}:")


def test_a_pid_from_outside_the_container_gives_a_note():
    assert note(mem(machine(NO_PID)), "container").startswith(f"Process {NO_PID}:")


def test_a_note_names_eight_of_many_pids():
    pids = range(NO_PID, NO_PID + 12)
    report = mem(["count 1", *gpu(0, 900, compute=rows(*((pid, 75) for pid in pids)))])
    named = ", ".join(map(str, pids[:8]))
    assert note(report, "container").startswith(f"Processes {named} and 4 more:")


def test_a_process_that_may_not_be_inspected_gives_a_note():
    # PR_SET_DUMPABLE closes it to its own user, and root's reader drops CAP_SYS_PTRACE.
    prctl = ctypes.CDLL(None).prctl
    with running("import ctypes\nctypes.CDLL(None).prctl(4, 0)\nreport(0)") as (pid, next_report):
        next_report()
        done = subprocess.run(
            [GRADKV, "mem", "--json"],
            env=environment(machine(pid)),
            preexec_fn=lambda: prctl(24, 19, 0, 0, 0),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=True,
        )
    assert note(json.loads(done.stdout), "owner or root").startswith(f"Process {pid}:")
