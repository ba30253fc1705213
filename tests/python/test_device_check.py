"""The programs of `make gpu-check`, as far as they go without a GPU."""

import importlib
import io
import os
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from torch_support import on_workers, rank

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/gpu"
CONFORMANCE = ROOT / "build/cmake/tests/conformance/conformance_test"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(PROGRAMS)
    return importlib.import_module


def rehearse(program):
    """Runs it in this worker, which has spent the seconds that importing PyTorch takes."""
    path = str(PROGRAMS / program)
    with mock.patch("sys.argv", [path, "--emulate"]), redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


@on_workers(1, 2)
def test_the_training_run_on_emulated_devices():
    assert rehearse("train.py").count("emulated: matches torch.optim") == (6 if rank() == 0 else 0)


@on_workers(1)
def test_the_benchmark_on_emulated_devices_prints_no_timings():
    assert rehearse("update_benchmark.py").splitlines() == [
        f"{tensors} (emulated, scaled down): the weights match torch's"
        for tensors in ["ResNet-50's 161 tensors", "one tensor"]
    ]


def test_each_program_is_started_with_its_workers(load, monkeypatch, tmp_path, capfd):
    check = load("check")
    for name in ("train.py", "update_benchmark.py"):
        line = f"{name} {{sys.argv[1]}} {{os.getenv('RANK')}}/{{os.getenv('WORLD_SIZE')}}"
        (tmp_path / name).write_text(f'import os, sys; os.write(1, f"{line}\\n".encode())')
    monkeypatch.setattr(check, "HERE", tmp_path)
    monkeypatch.setattr(sys, "argv", ["check.py", "--emulate", f"--conformance={CONFORMANCE}"])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
        check.main()
    lines = capfd.readouterr().out.splitlines()
    assert ended.value.code == 0, lines
    assert sorted(line for line in lines if "--emulate" in line) == [
        "train.py --emulate 0/1",
        "train.py --emulate 0/2",
        "train.py --emulate 1/2",
        "update_benchmark.py --emulate 0/1",
    ]


def test_with_no_gpu_it_stops_at_once_and_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, PROGRAMS / "check.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "NVIDIA driver" in result.stderr or "without CUDA" in result.stderr


def test_a_step_that_runs_no_test_fails_and_the_next_still_runs(load, capsys):
    check = load("check")
    steps = {"none": lambda: check.conformance(CONFORMANCE, "NoSuchTest"), "next": lambda: None}
    assert not check.run_steps(steps)
    assert "FAILED  none: no test matches NoSuchTest\npassed  next" in capsys.readouterr().out


def test_a_skipped_test_fails_its_step(load):
    check = load("check")
    skips = """
import json, sys
suite = {"testsuite": [{"result": "COMPLETED"}, {"result": "SKIPPED"}]}
with open(sys.argv[3].partition("json:")[2], "w") as report:
    json.dump({"testsuites": [suite]}, report)
"""
    with pytest.raises(check.StepError, match="1 of 2 tests were skipped"):
        check.conformance("suite", "*", [sys.executable, "-c", skips])


def test_a_worker_that_fails_ends_its_peer(load):
    check = load("check")
    with pytest.raises(check.StepError, match="exit status 1"):
        check.run_together([(["sleep", "600"], {}), (["false"], {})])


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
