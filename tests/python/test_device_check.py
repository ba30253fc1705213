"""The programs of `make gpu-check`, as far as they go without a GPU."""

import importlib
import io
import os
import re
import runpy
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from support.torch_workers import on_workers, rank, world_size

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/gpu"
CONFORMANCE = ROOT / "build/cmake/tests/conformance/conformance_test"


@pytest.fixture
def load():
    return lambda name: importlib.import_module(f"gpu.{name}")


def rehearse(program):
    """Runs it in this worker, which has spent the seconds that importing PyTorch takes."""
    path = str(PROGRAMS / program)
    with mock.patch("sys.argv", [path, "--emulate"]), redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


@on_workers(1, 2)
def test_the_training_run_on_emulated_devices():
    assert rehearse("train.py").count("matches torch.optim (emulated)") == (
        17 if rank() == 0 else 0
    )


@on_workers(1, 2, process_group=False)
def test_the_step_benchmark_on_emulated_devices_prints_no_timings():
    lines = rehearse("step_benchmark.py").splitlines()[1:]
    if rank() > 0:
        assert not lines
        return
    titles, losses = zip(*(line.split("emulated") for line in lines), strict=True)
    peer = "DDP" if world_size() > 1 else "torch fused AdamW"
    ours = [f"gradkv {name}{how}" for name in ("device", "local") for how in ("", ", overlapped")]
    assert list(map(str.strip, titles)) == [peer, *ours]
    assert len(set(losses)) == 1


@on_workers(1)
def test_the_benchmark_on_emulated_devices_prints_no_timings():
    assert rehearse("update_benchmark.py").splitlines() == [
        f"{tensors} (emulated, scaled down): the weights match torch's"
        for tensors in ["ResNet-50's 161 tensors", "one tensor"]
    ]


def test_the_chosen_programs_are_started_with_their_workers(load, monkeypatch, tmp_path):
    check = load("check")
    for name in ("train.py", "update_benchmark.py"):
        line = f"{name} {{sys.argv[1]}} {{os.getenv('RANK')}}/{{os.getenv('WORLD_SIZE')}}"
        (tmp_path / name).write_text(f'import os, sys; os.write(1, f"{line}\\n".encode())')
    monkeypatch.setattr(check, "HERE", tmp_path)
    steps = ["update-benchmark", "training-two-ranks", "conformance"]
    flags = ["--emulate", f"--conformance={CONFORMANCE}", "--only", *steps]
    monkeypatch.setattr(sys, "argv", ["check.py", *flags])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
        check.main()
    logs = {path.stem: path.read_text().splitlines() for path in tmp_path.glob("results/*")}
    assert ended.value.code == 0, logs
    assert [line.split()[:2] for line in logs.pop("results")] == [["passed", s] for s in steps]
    assert logs.keys() == set(steps)
    assert logs["update-benchmark"] == ["update_benchmark.py --emulate 0/1"]
    assert sorted(logs[steps[1]]) == ["train.py --emulate 0/2", "train.py --emulate 1/2"]


def test_with_no_gpu_it_stops_at_once_and_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, PROGRAMS / "check.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "NVIDIA driver" in result.stderr or "without CUDA" in result.stderr


def results_of(check, folder, seconds, **steps):
    limited = {name: (60, step) for name, step in steps.items()}
    passed = check.run_steps(limited, folder, time.monotonic() + seconds)
    lines = re.sub(r" \(\d+ s\)", "", (folder / "results.txt").read_text()).splitlines()
    assert passed == all(line.startswith("passed") for line in lines)
    return lines


def test_a_step_that_runs_no_test_fails_and_the_next_finds_that_written(load, tmp_path):
    assert results_of(
        load("check"),
        tmp_path,
        60,
        none=lambda run: run.tests(CONFORMANCE, "NoSuchTest"),
        next=lambda run: (tmp_path / "results.txt").read_text()[:6],
    ) == ["FAILED  none: no test ran for NoSuchTest", "passed  next: FAILED"]


def test_the_budget_ends_a_step_and_fails_those_after_it(load, tmp_path):
    assert results_of(
        load("check"),
        tmp_path,
        0.2,
        slow=lambda run: run.together([(["sleep", "600"], {})]),
        next=lambda run: None,
    ) == ["FAILED  slow: it ran out of time", "FAILED  next: there was no time left for it"]


@pytest.mark.parametrize(
    ("test", "verdict"),
    [
        ({"result": "SKIPPED"}, "passed  step: 2 tests"),
        ({"result": "COMPLETED", "failures": []}, "FAILED  step: 1 of 3 tests failed"),
    ],
)
def test_a_step_counts_the_tests_that_ran_in_all_shards(load, tmp_path, test, verdict):
    program = f"""
import json, os, sys
test = {test} if os.environ["GTEST_SHARD_INDEX"] == "1" else {{"result": "COMPLETED"}}
with open(sys.argv[4].partition("json:")[2], "w") as report:
    json.dump({{"testsuites": [{{"testsuite": [test]}}]}}, report)
"""
    wrapper = [sys.executable, "-c", program]
    assert results_of(
        load("check"), tmp_path, 60, step=lambda run: run.tests("suite", "*", wrapper, shards=3)
    ) == [verdict]


def test_a_worker_that_fails_ends_its_peer(load, tmp_path):
    commands = [(["sleep", "600"], {}), (["false"], {})]
    assert results_of(load("check"), tmp_path, 60, step=lambda run: run.together(commands)) == [
        "FAILED  step: exit status 1"
    ]


def test_ranks_that_share_a_gpu_seem_to_nccl_to_be_on_two_hosts(load):
    variables = load("check").worker_variables
    assert len({each["NCCL_HOSTID"] for each in variables(workers=2, gpus=1)}) == 2
    assert not any("NCCL_HOSTID" in each for each in variables(workers=2, gpus=2))


def test_the_benchmarks_ratios(load):
    benchmark = load("update_benchmark")
    figures = {  # Bytes, then seconds in the kernels and in the whole call.
        "copy": (1000, 1, 1),
        "torch foreach RMSprop": (1500, 6, 6),
        "gradkv RMSprop": (1800, 2, 4),
        "torch fused AdamW": (2100, 2, 6),
        "gradkv AdamW": (2400, 4, 5),
    }
    ways = {t: benchmark.Way(None, moved, "", [k], [c]) for t, (moved, k, c) in figures.items()}
    assert [line.partition(", target ")[2] for line in list(benchmark.report(ways))[-4:]] == [
        "0.85: kernel 0.90 (met), whole call 0.45 (MISSED)",
        "2.00: kernel 3.00 (met), whole call 1.50 (MISSED)",
        "0.85: kernel 0.60 (MISSED), whole call 0.48 (MISSED)",
        "1.00: kernel 0.50 (MISSED), whole call 1.20 (met)",
    ]
