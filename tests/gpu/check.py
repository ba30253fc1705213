"""Runs all that needs a real GPU, the most telling steps first.

A step that runs no test, or that has no time left, is a failure. The folder that
`make gpu-check-folder` gathers needs a driver, compute-sanitizer, and the Python that it was built
for, with PyTorch, NumPy and pytest.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent

# Filters of the conformance suite, by what its factories need.
ONE_PROCESS = "*/device_cuda_1x1:*/offload_cuda_1x1"
SHARING_A_GPU = "*/local_cuda_2x1_one_gpu:*/distributed_gpu_2x1*"
NCCL_ON_ONE_GPU = "*/device_cuda_2x1_one_gpu"
TWO_GPUS = "*_cuda_1x2:*_cuda_2x1:*_gpu_ring_*"
# Ragged ends and unaligned views, where a kernel would overrun, and the narrow dtypes.
SANITIZED = ":".join(
    f"*{name}*/device_cuda_1x1"
    for name in ["EdgeLength", "UnalignedViews", "MasterWeightsFollow", "IntegersSum"]
)
EMULATED = "*UnalignedViews*/device_emu_1x3"

# One shard's failure must not end the others. The reports tell of it.
TO_THE_END = ["sh", "-c", '"$@"; test $? -le 1', "sh"]

# In a process of its own, so that this one holds no context.
PROBE = """
import sys
import gradkv
try:
    gradkv.create("device", devices=["cuda:0"], rank=0, world_size=1).close()
except gradkv.Error as error:
    sys.exit(error.message)
import torch
if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} cannot use the GPU. Install a build for this driver.")
for index in range(torch.cuda.device_count()):
    print(f"{torch.cuda.get_device_name(index)}, PyTorch {torch.__version__}")
"""


class StepError(Exception):
    pass


@dataclass
class Runner:
    """Runs one step's programs, until a deadline on time.monotonic()."""

    log: IO[str]
    deadline: float

    def together(self, commands):
        """Runs (arguments, variables) pairs at once. The first to fail ends the others."""
        processes = []
        try:
            for arguments, variables in commands:
                environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
                output = {"stdout": self.log, "stderr": self.log}
                processes.append(
                    subprocess.Popen(arguments, env=environment, start_new_session=True, **output)
                )
            while True:
                statuses = [process.poll() for process in processes]
                if any(statuses):
                    raise StepError(f"exit status {next(filter(None, statuses))}")
                if None not in statuses:
                    return
                if time.monotonic() > self.deadline:
                    raise StepError("it ran out of time")
                time.sleep(0.05)
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()

    def tests(self, program, pattern, wrapper=(), shards=1):
        """GoogleTest. Most of a test's time goes to starting CUDA, so shards run side by side."""
        with tempfile.TemporaryDirectory() as folder:
            reports = [Path(folder, f"{shard}.json") for shard in range(shards)]
            command = [*TO_THE_END, *wrapper, program]
            command += [f"--gtest_filter={pattern}", "--gtest_brief=1"]
            self.together(
                (
                    [*command, f"--gtest_output=json:{report}"],
                    {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": str(shard)},
                )
                for shard, report in enumerate(reports)
            )
            suites = [s for report in reports for s in json.loads(report.read_text())["testsuites"]]
        tests = [test for suite in suites for test in suite["testsuite"]]
        # One that lacks a GPU fails. The others skip only where they do not apply.
        tests = [test for test in tests if test["result"] == "COMPLETED"]
        if not tests:
            raise StepError(f"no test ran for {pattern}")
        if failed := sum("failures" in test for test in tests):
            raise StepError(f"{failed} of {len(tests)} tests failed")
        return f"{len(tests)} tests"

    def sanitized(self, program, pattern):
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        if tool is None:
            raise StepError("compute-sanitizer is not on the PATH")
        # NCCL probes with calls that may fail, and gradkv checks the result of each of its own.
        flags = ["--target-processes", "all", "--error-exitcode", "2", "--report-api-errors", "no"]
        return self.tests(program, pattern, [tool, *flags])

    def recipes(self, shards):
        """The PyTorch recipes beside DDP, with every tensor on the GPU."""
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command = [*TO_THE_END, *command, f"{HERE}/test_torch_recipes.py::test_recipe"]
        variables = {"GRADKV_TEST_PROGRAMS": str(HERE / "bin"), "PYTHONPATH": str(HERE)}
        with tempfile.TemporaryDirectory() as folder:
            reports = [Path(folder, f"{shard}.xml") for shard in range(shards)]
            self.together(
                (
                    [*command, f"--junit-xml={report}"],
                    variables | {"GRADKV_TEST_CUDA_SHARD": f"{shard}/{shards}"},
                )
                for shard, report in enumerate(reports)
            )
            cases = [case for r in reports for case in ElementTree.parse(r).iter("testcase")]
        cases = [case for case in cases if case.find("skipped") is None]
        if (failed := sum(len(case) > 0 for case in cases)) or not cases:
            raise StepError(f"{failed} of {len(cases)} cases failed")
        return f"{len(cases)} cases"

    def python(self, script, flags=(), workers=1, gpus=1):
        arguments = [sys.executable, HERE / script, *flags]
        self.together((arguments, variables) for variables in worker_variables(workers, gpus))


def worker_variables(workers, gpus):
    job = f"gpu-check-{uuid.uuid4().hex}"
    for rank in range(workers):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(workers), "GRADKV_JOB": job}
        variables |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(workers)}
        if gpus < workers:  # NCCL refuses two ranks on a GPU unless they seem to be on two hosts.
            variables |= {"NCCL_HOSTID": f"{job}-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
            variables |= {"NCCL_IB_DISABLE": "1"}
        yield variables


def real_steps(suite, gpus):
    """By name: the most seconds that each may take, and what it does with a Runner."""
    shards = min(len(os.sched_getaffinity(0)), 8)
    steps = {
        "training": (60, lambda run: run.python("train.py")),
        "training-two-ranks": (120, lambda run: run.python("train.py", workers=2, gpus=gpus)),
        "kernels": (30, lambda run: run.tests(HERE / "device_test", "*/cuda", shards=shards)),
        "conformance": (120, lambda run: run.tests(suite, ONE_PROCESS, shards=shards)),
        "update-benchmark": (60, lambda run: run.python("update_benchmark.py")),
        "step-benchmark": (240, lambda run: run.python("step_benchmark.py")),
        "nccl": (300, lambda run: run.tests(suite, NCCL_ON_ONE_GPU, shards=shards)),
        "lost-peer": (60, lambda run: run.python("lost_peer.py", workers=2, gpus=gpus)),
        "shared-gpu": (300, lambda run: run.tests(suite, SHARING_A_GPU, shards=shards)),
        "sanitizer": (90, lambda run: run.sanitized(suite, SANITIZED)),
        "memory": (40, lambda run: run.python("live_memory.py")),
        "cpu-kernels": (40, lambda run: run.tests(HERE / "unit_test", "*")),
    }
    if (HERE / "bin/gradkv-server").exists():  # A build without gRPC has none.
        steps["recipes"] = (600, lambda run: run.recipes(min(shards, 5)))
    if gpus > 1:
        steps["step-benchmark-all-gpus"] = (
            180,
            lambda run: run.python("step_benchmark.py", workers=gpus, gpus=gpus),
        )
        steps["two-gpus"] = (240, lambda run: run.tests(suite, TWO_GPUS, shards=shards))
    return steps


def emulated_steps(suite):
    flags = ["--emulate"]
    return {
        "training": (300, lambda run: run.python("train.py", flags)),
        "training-two-ranks": (300, lambda run: run.python("train.py", flags, 2, 2)),
        "conformance": (300, lambda run: run.tests(suite, EMULATED)),
        "update-benchmark": (300, lambda run: run.python("update_benchmark.py", flags)),
        "step-benchmark": (300, lambda run: run.python("step_benchmark.py", flags)),
        "step-benchmark-all-gpus": (300, lambda run: run.python("step_benchmark.py", flags, 2, 2)),
    }


def use_own_files():
    """The folder's libraries and programs, and PyTorch's NCCL for the tests that do not load it."""
    for variable, folder in [("LD_LIBRARY_PATH", HERE / "lib"), ("PATH", HERE / "bin")]:
        if folder.is_dir():
            paths = [str(folder), os.environ.get(variable)]
            os.environ[variable] = os.pathsep.join(filter(None, paths))
    if (server := HERE / "bin/gradkv-server").exists():
        os.environ["GRADKV_TEST_SERVER"] = str(server)
    if torch := importlib.util.find_spec("torch"):
        nccl = Path(torch.origin).parents[1] / "nvidia/nccl/lib/libnccl.so.2"
        if nccl.exists():
            os.environ.setdefault("GRADKV_NCCL", str(nccl))


def count_gpus():
    probe = subprocess.run(
        [sys.executable, "-c", PROBE], cwd=HERE, capture_output=True, text=True, check=False
    )
    if probe.returncode != 0:
        sys.exit(f"gpu-check cannot run: {probe.stderr.strip()}")
    names = probe.stdout.splitlines()
    print(*names, sep="\n")
    return len(names)


def run_steps(steps, folder, deadline):
    """Runs them all, whichever fail, and writes each result as it comes. True if all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    results = []
    for name, (limit, step) in steps.items():
        print(f"\n== {name}", flush=True)
        start, log = time.monotonic(), folder / f"{name}.log"
        try:
            with log.open("w") as output:
                if start >= deadline:
                    raise StepError("there was no time left for it")
                verdict, detail = "passed", step(Runner(output, min(deadline, start + limit)))
        except (StepError, OSError) as error:
            verdict, detail = "FAILED", error
        seconds = time.monotonic() - start
        results.append(f"{verdict}  {name} ({seconds:.0f} s)" + (f": {detail}" if detail else ""))
        (folder / "results.txt").write_text("\n".join(results) + "\n")
        print(log.read_text(errors="replace") + results[-1], flush=True)
    print("", *results, sep="\n")
    return all(result.startswith("passed") for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(real_steps(None, gpus=2))
    parser.add_argument("--only", nargs="+", choices=names, metavar="STEP", help=", ".join(names))
    parser.add_argument("--seconds", type=float, default=1500, help="for all steps together")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="a folder for logs")
    parser.add_argument("--conformance", type=Path, default=HERE / "conformance_test")
    parser.add_argument("--emulate", action="store_true", help="rehearse on emulated devices")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    suite = arguments.conformance.resolve()

    use_own_files()
    if arguments.emulate:
        steps = emulated_steps(suite)
    else:
        os.environ["GRADKV_REQUIRE_GPU"] = "1"
        steps = real_steps(suite, count_gpus())
    if absent := set(arguments.only or ()) - set(steps):
        sys.exit(f"gpu-check cannot run {', '.join(sorted(absent))} on these devices.")

    passed = run_steps({n: steps[n] for n in arguments.only or steps}, arguments.results, deadline)
    if arguments.emulate:
        print("The devices were emulated: this says nothing about CUDA or NCCL.")
    elif "two-gpus" not in steps:
        print("NOT RUN: two-gpus and step-benchmark-all-gpus, since there is one GPU.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
