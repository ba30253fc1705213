"""The shell scripts in deploy/, with stubs for the system's commands."""

import os
import subprocess
from pathlib import Path

import pytest

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def run(folder, command, stubs, **variables):
    """Returns the lines that the stubs have written to $LOG."""
    for name, body in stubs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    variables |= {"PATH": f"{folder}:{os.environ['PATH']}", "LOG": str(folder / "log")}
    subprocess.run(command, env=variables, check=True, timeout=30)
    return (folder / "log").read_text().splitlines()


@pytest.mark.parametrize(
    ("array", "named"),
    [({}, "7"), ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "7_3")],
)
def test_the_slurm_script_signals_its_own_task_alone(tmp_path, array, named):
    stubs = {
        "scontrol": "echo node",
        "srun": "echo listening on 0.0.0.0:1",
        "scancel": 'echo "$@" >>"$LOG"',
    }
    command = ["bash", DEPLOY / "slurm/train.sbatch", "true"]
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node", "SERVERS": "1"}
    assert run(tmp_path, command, stubs, **job, **array) == [f"--signal=INT {named}"]


def test_the_slurm_script_starts_no_server_unless_asked(tmp_path):
    stubs = {
        "scontrol": "echo a; echo b",
        "srun": 'echo "$MASTER_ADDR [$GRADKV_SERVERS] ${#GRADKV_TOKEN} $*" >>"$LOG"',
    }
    command = ["bash", DEPLOY / "slurm/train.sbatch", "train"]
    (step,) = run(tmp_path, command, stubs, SLURM_JOB_ID="7", SLURM_JOB_NODELIST="a,b")
    assert step.startswith("a [] 64 ")
    assert step.endswith("--nodelist=a,b --ntasks=4 --ntasks-per-node=2 train")


@pytest.mark.parametrize(("offered", "chosen"), [("14 18 20 19", 20), ("19 22 23", 22)])
def test_install_deps_asks_for_a_clang_that_the_system_has(tmp_path, offered, chosen):
    stubs = {
        "apt-cache": f'test -e "$LOG" && printf "clang-tidy-%s\\n" {offered}',  # Once updated.
        "apt-get": 'echo "$@" >>"$LOG"',
        "dpkg-query": "exit 1",
        "sudo": 'exec "$@"',
    }
    _, install = run(tmp_path, [DEPLOY / "install-deps.sh", "--dev"], stubs)
    asked = [word for word in install.split() if "clang" in word or "llvm" in word]
    assert len(asked) == 5
    assert all(f"-{chosen}" in word for word in asked)
