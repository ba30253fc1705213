"""`gradkv mem` on live GPUs, as a fake NVML reports them."""

import ctypes.util
import json
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from live_support import MIB, NO_PID, environment, gpu, mem, memory, needs_fake_nvml, note, rows
from program import run

pytestmark = needs_fake_nvml

A, B, C, D = range(NO_PID, NO_PID + 4)
FIGURES = ("used_mib", "total_mib", "utilization_percent", "pcie_rx_mib_s", "pcie_tx_mib_s")

BUSY = [
    "count 2",
    f"name.{A} /usr/bin/python3 train.py",
    f"name.{B} /usr/lib/xorg/Xorg",
    f"name.{C} worker",
    *gpu(0, 9000, compute=rows((A, 8000), (D, 700)), graphics=rows((B, 200), (D, 700)), display=1),
    *gpu(1, 5100, compute=rows((A, 5000)), mps=rows((C, 90)), memory=f"{2**35} 7 {5100 * MIB + 9}"),
]
IDLE = ["count 2", *gpu(0), *gpu(1)]


def job(*failed):
    """Four equal ranks. `failed` has the lines of GPU 2, if it is not healthy."""
    healthy = [gpu(i, 4010, compute=rows((A + i, 4000))) for i in range(4)]
    names = [f"name.{A + i} python" for i in range(4)]
    return ["count 4", *names, *healthy[0], *healthy[1], *(failed or healthy[2]), *healthy[3]]


def many(count):
    return rows(*((A + i, 1 + i) for i in range(count)))


def causes(report):
    return [finding["cause"] for finding in report["findings"]]


def listed(entry):
    return [(process["pid"], process["used_mib"]) for process in entry["processes"]]


SCENARIOS = {
    "busy": (BUSY, "current"),
    "driver-with-v3": (BUSY, "v3"),
    "driver-with-v2": (BUSY, "v2"),
    "idle": (IDLE, "current"),
    "lost": (job("2.* !15"), "current"),
    "no-handle": (job("2.handle !999"), "current"),
    "container": (job("2.handle !4"), "current"),
    "wsl": (["count 1", *gpu(0, 900, compute=rows((A, None)), rx=None, tx=None)], "current"),
    "mig": (["count 1", *gpu(0, 90, mig=1, utilization=None, compute=rows((A, 77)))], "current"),
    "mig-hidden": (["count 1", *gpu(0, mig=1, memory="!4", compute="!4")], "current"),
    "unified": (["count 1", *gpu(0, memory=None)], "current"),
    "growing-list": (["count 1", *gpu(0, 9000, compute=[many(40), many(80)])], "current"),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_reads_what_nvidias_own_client_reads(name):
    reference = subprocess.run(
        [sys.executable, Path(__file__).with_name("nvml_reference.py")],
        env=environment(*SCENARIOS[name]),
        stdout=subprocess.PIPE,
        check=True,
    )
    ours = mem(*SCENARIOS[name])["gpus"]
    for entry, expected in zip(ours, json.loads(reference.stdout), strict=True):
        for side in (entry, expected):
            side["processes"].sort(key=lambda process: process["pid"])
        assert {key: entry[key] for key in expected} == expected


# nvidia-ml-py misreads the first of these drivers, and no longer has calls for the second.
@pytest.mark.parametrize(("driver", "more"), [("wide", ["entry_bytes 32"]), ("v1", [])])
def test_process_entries_of_other_lengths(driver, more):
    entry = mem([*BUSY, *more], driver)["gpus"][0]
    assert sorted(listed(entry)) == [(A, 8000), (B, 200), (D, 700)]


def test_a_list_that_outgrows_several_tries_is_read_whole():
    lists = [many(count) for count in (40, 100, 300, 301)]
    entry = mem(["count 1", *gpu(0, 50_000, compute=lists)])["gpus"][0]
    assert sorted(listed(entry)) == [(A + i, 1 + i) for i in range(301)]


def test_a_list_that_never_fits_is_given_up():
    report = mem(["count 1", *gpu(0, 5000, compute="!7")])
    assert note(report, "not all processes").startswith("GPU 0:")
    assert "no-process" not in causes(report)


# https://github.com/wookayin/gpustat/issues/141
def test_the_drivers_reserve_is_not_used_memory():
    report = mem(IDLE)
    assert [entry["used_mib"] for entry in report["gpus"]] == [0, 0]
    assert "no-process" not in causes(report)
    assert report["notes"] == []


def test_an_old_driver_counts_its_reserve_and_a_note_says_so():
    report = mem(IDLE, "v2")
    assert [entry["used_mib"] for entry in report["gpus"]] == [479, 479]
    assert note(report, "reserve").startswith("GPUs 0, 1:")


# https://github.com/wookayin/gpustat/issues/125
@pytest.mark.parametrize(
    ("line", "reason", "advice"),
    [
        ("2.* !15", "GPU is lost", "dmesg"),
        ("2.handle !15", "GPU is lost", "dmesg"),
        ("2.handle !4", "Insufficient Permissions", "container"),
    ],
)
def test_one_failed_gpu_is_flagged_and_the_others_are_reported(line, reason, advice):
    report = mem(job(line))
    assert [entry["used_mib"] for entry in report["gpus"]] == [4010, 4010, None, 4010]
    assert [report["gpus"][2][figure] for figure in FIGURES] == [None] * len(FIGURES)
    assert note(report, reason).startswith("GPU 2:")
    assert advice in note(report, reason)
    assert report["imbalance"]["ratio"] == 1
    assert report["findings"][0]["cause"] == ("unknown" if advice == "dmesg" else "balanced")


def test_mig_without_privileges_is_read_instance_by_instance():
    report = mem(
        [
            "count 1",
            *gpu(0, mig=1, memory="!4", compute="!4", graphics="!4", mps="!4", utilization=None),
            f"0/0.memory {memory(3000, total=20_000, reserved=0)}",
            f"0/0.compute {rows((A, 2990))}",
            f"0/4.memory {memory(500, total=10_000, reserved=0)}",
            f"0/4.compute {rows((B, 490))}",
        ]
    )
    [entry] = report["gpus"]
    assert [entry[figure] for figure in FIGURES[:3]] == [3500, 30_000, None]
    assert sorted(listed(entry)) == [(A, 2990), (B, 490)]
    assert note(report, "MIG instances").startswith("GPU 0:")


@pytest.mark.parametrize("answer", ["!3", "0 0 0"])
@pytest.mark.parametrize(("second", "used"), [(200, 3200), (None, None)])
def test_unified_memory_is_the_sum_of_the_processes(answer, second, used):
    report = mem(["count 1", *gpu(0, memory=answer, compute=rows((A, 3000), (B, second)))])
    assert [report["gpus"][0][figure] for figure in FIGURES[:2]] == [used, None]
    assert note(report, "shares the host's memory").startswith("GPU 0:")


def test_hidden_pids_are_separate_processes():
    lines = gpu(0, 700, compute=rows((0, 100), (0, 200)), graphics=rows((0, 400)))
    entry = mem(["count 1", *lines])["gpus"][0]
    assert sorted(listed(entry), key=str) == [(None, 100), (None, 200), (None, 400)]


@pytest.mark.parametrize(
    ("lines", "phrase"),
    [
        (["init !9"], "Driver Not Loaded"),
        (["init !18"], "reboot"),
        (["count 0"], "shows no GPU"),
        (["count !999"], "cannot count"),
        (None, "no NVIDIA driver"),
    ],
)
def test_without_a_driver_it_says_how_to_pass_a_file(lines, phrase):
    if lines is None and ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has a driver")
    done = run("mem", env=environment(lines) if lines else environment([], "none"))
    assert (done.returncode, done.stdout) == (2, "")
    assert phrase in done.stderr
    assert "gradkv mem gpus.txt" in done.stderr


def watch(lines, path, samples):
    options = ("--watch", "--samples", samples, "--interval", 0.01, "--record", path, "--json")
    done = run("mem", *options, env=environment(lines))
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_recording_reads_back_to_the_same_figures(tmp_path):
    path = tmp_path / "gpus.csv"
    path.write_text("an older recording\n")
    lines = [
        "count 3",
        *gpu(0, 1, memory=[memory(used) for used in (1000, 3000, 2000)], rx=123_456),
        *gpu(1, 1500, name='A "name", with; \x1b[31mmarks', utilization=None, tx=50),
        "2.handle !15",
    ]
    live = watch(lines, path, 3)
    assert [report["gpus"][0]["used_mib"] for report in live] == [1000, 3000, 2000]

    header, *cells = (line.split(", ") for line in path.read_text().splitlines())
    assert header[:3] == ["timestamp", "index", "name"]
    assert [row[4] for row in cells[::3]] == ["1000", "3000", "2000"]
    assert cells[0][1:] == ["0", "NVIDIA H100 80GB HBM3", "81559", "1000", "90", "120.563", "20"]
    assert cells[2][1:] == ["2", *["[N/A]"] * 6]
    assert "\x1b" not in path.read_text()
    times = [datetime.strptime(row[0], "%Y/%m/%d %H:%M:%S.%f") for row in cells[::3]]
    assert times[0] < times[2]
    assert abs(datetime.now() - times[0]) < timedelta(hours=2)

    saved = json.loads(run("mem", path, "--json").stdout)
    for read, seen in zip(saved["gpus"], live[-1]["gpus"], strict=True):
        assert [read[figure] for figure in FIGURES] == [seen[figure] for figure in FIGURES]
    assert saved["imbalance"] == live[-1]["imbalance"]


def test_a_gpu_that_fails_during_a_watch_keeps_no_old_figures(tmp_path):
    lines = gpu(0, 1, memory=[memory(900), "!15", memory(800)], compute=rows((A, 700)))
    live = watch(["count 1", *lines], tmp_path / "gpus.csv", 3)
    assert [report["gpus"][0]["used_mib"] for report in live] == [900, None, 800]
    assert [listed(report["gpus"][0]) for report in live] == [[(A, 700)], [], [(A, 700)]]
    assert ["is lost" in str(report["notes"]) for report in live] == [False, True, False]


def test_a_recording_that_cannot_be_written_is_an_error():
    done = run("mem", "--watch", "--samples", 1, "--record", "/dev/full", env=environment(IDLE))
    assert done.returncode == 2
    assert 'could not record to "/dev/full": No space left' in done.stderr
