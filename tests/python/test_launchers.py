"""Workers find their rank and their job in the variables that each launcher sets."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradkv
from support.errors import raises

WORKER = str(Path(__file__).with_name("launched_worker.py"))


def run(command, variables):
    """The reports of the workers that `command` starts."""
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=90, check=False
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def run_each(environments):
    with ThreadPoolExecutor(len(environments)) as threads:
        runs = threads.map(lambda variables: run([sys.executable, WORKER], variables), environments)
    return [report for (report,) in runs]


def reports_of(workers):
    return [{"rank": r, "workers": workers, "sum": int("1" * workers)} for r in range(workers)]


def by_rank(reports):
    return sorted(reports, key=lambda report: report.get("rank", -1))


def test_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", WORKER]
    assert by_rank(run(command, {})) == reports_of(2)


@pytest.mark.parametrize(
    "inherited", ["", "RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=3 MASTER_PORT=1", "WORLD_SIZE=3"]
)
def test_mpirun(inherited):
    if not shutil.which("ompi_info") or not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "--oversubscribe", "-n", "3", sys.executable, WORKER]
    assert by_rank(run(command, as_root | parse(inherited))) == reports_of(3)


SLURM = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0"


def run_inside(outer, inner):
    return run(["sh", "-c", f'{inner} "$@"; exit $?', "sh", sys.executable, WORKER], parse(outer))


def test_a_lone_worker_of_torchrun_inside_srun_stays_alone():
    assert run_inside(SLURM, "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none") == reports_of(1)


@pytest.mark.parametrize("inner", ["", "RANK=0 WORLD_SIZE=1"], ids=["at once", "as a default"])
def test_launchers_that_cannot_be_told_apart_are_both_named(inner):
    (report,) = run_inside(SLURM if inner else f"{SLURM} RANK=0 WORLD_SIZE=1", inner)
    assert report["code"] == "invalid_argument"
    assert 'WORLD_SIZE is 1, and SLURM_STEP_NUM_TASKS is "4"' in report["message"]


# Only `run` tells one job from another. It is a port, and so is `port`, which jobs share.
VARIABLES = {
    "plain": "RANK={rank} WORLD_SIZE={workers} GRADKV_JOB=job-{pid}-{run}",
    "address and port": "RANK={rank} WORLD_SIZE={workers} MASTER_ADDR=localhost MASTER_PORT={run}",
    "run id": "RANK={rank} WORLD_SIZE={workers} TORCHELASTIC_RUN_ID={pid}-{run}"
    " MASTER_ADDR=localhost MASTER_PORT={port}",
    "slurm": "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={workers} SLURM_JOB_ID={pid}"
    " SLURM_STEP_ID={run} SLURM_STEP_NUM_NODES=1",
    "dmlc": "DMLC_ROLE=worker DMLC_RANK={rank} DMLC_NUM_WORKER={workers}"
    " DMLC_PS_ROOT_URI=localhost DMLC_PS_ROOT_PORT={run}",
    "dmlc worker id": "DMLC_WORKER_ID={rank} DMLC_NUM_WORKER={workers}"
    " DMLC_PS_ROOT_URI=localhost DMLC_PS_ROOT_PORT={run}",
    "lightning": "LOCAL_RANK={rank} NODE_RANK=0 WORLD_SIZE={workers} MASTER_ADDR=127.0.0.1"
    " MASTER_PORT={run}",
    "mpich inside srun": "PMI_RANK={rank} PMI_SIZE={workers} SLURM_PROCID=0"
    " SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID={pid} SLURM_STEP_ID={run}",
    "torchrun inside srun": "RANK={rank} WORLD_SIZE={workers} MASTER_ADDR=localhost"
    " MASTER_PORT={run} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID={pid} SLURM_STEP_ID=0",
}


def parse(assignments):
    return dict(assignment.split("=") for assignment in assignments.split())


def export(monkeypatch, assignments):
    for name, value in parse(assignments).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("template", VARIABLES.values(), ids=VARIABLES)
def test_variables_tell_two_jobs_apart(template, ports):
    pid = os.getpid()
    environments = [
        parse(template.format(rank=rank, workers=workers, pid=pid, run=run, port=ports[0]))
        for workers, run in zip((2, 3), ports, strict=True)
        for rank in range(workers)
    ]
    assert run_each(environments) == reports_of(2) + reports_of(3)


@pytest.mark.parametrize(
    "assignments",
    [
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4",  # A batch script, outside any srun.
        "RANK= WORLD_SIZE=",
        "RANK=0 WORLD_SIZE=1",
        "MASTER_ADDR=localhost MASTER_PORT={port}",
    ],
)
def test_variables_that_name_no_other_worker_give_one(monkeypatch, assignments, ports):
    export(monkeypatch, assignments.format(port=ports[0]))
    with gradkv.create("local", timeout=5) as kv:
        assert (kv.rank, kv.num_workers) == (0, 1)


def test_arguments_override_variables(monkeypatch):
    export(monkeypatch, "RANK=3 WORLD_SIZE=4")
    with gradkv.create("local", rank=0, world_size=1, timeout=5) as kv:
        assert (kv.rank, kv.num_workers) == (0, 1)


@pytest.mark.parametrize("store", ["local", "auto"])
@pytest.mark.parametrize(
    ("assignments", "named"),
    [
        ("RANK=1", "WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK"),
        ("WORLD_SIZE=4 LOCAL_RANK=0 NODE_RANK=1", "init_process_group"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK"),
        ("OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID"),
        ("DMLC_NUM_WORKER=2", "DMLC_RANK"),
        ("RANK=0 WORLD_SIZE=2", "GRADKV_JOB"),
        ("RANK=one WORLD_SIZE=2 GRADKV_JOB=j", "RANK"),
        ("RANK=2 WORLD_SIZE=2 GRADKV_JOB=j", "2"),
    ],
)
def test_half_set_variables_never_mean_working_alone(monkeypatch, store, assignments, named):
    export(monkeypatch, assignments)
    with raises("invalid_argument", named):
        gradkv.create(store, timeout=5)


@pytest.mark.parametrize(
    "assignments",
    [
        "RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2",
    ],
)
def test_local_refuses_a_job_that_spans_hosts(monkeypatch, job, assignments):
    export(monkeypatch, assignments)
    with raises("invalid_argument", "host"):
        gradkv.create("local", job=job, timeout=5)
