"""Runs all that needs a real GPU. A step that is skipped, or that runs no test, is a failure.

`make gpu-check` gathers this program and what it runs in build/gpu-check. A copy of that folder
needs a driver, compute-sanitizer, and the build's version of Python with PyTorch and NumPy.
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
from pathlib import Path

HERE = Path(__file__).resolve().parent
STEP_SECONDS = 1800
CUDA_TESTS = "*cuda*"
NEED_TWO_GPUS = "*_cuda_1x2:*_cuda_2x1"
# Ragged ends and unaligned views, where a kernel would overrun, and the narrow dtypes.
SANITIZED_TESTS = ":".join(
    f"*{name}*/*cuda*"
    for name in ["EdgeLength", "UnalignedViews", "MasterWeightsFollow", "IntegersSum"]
)
EMULATED_TESTS = "*UnalignedViews*/device_emu_1x3"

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
    print(torch.cuda.get_device_name(index))
"""


class StepError(Exception):
    pass


def run_together(commands):
    """Runs (arguments, variables) pairs at once. The first to fail ends the others."""
    processes = []
    deadline = time.monotonic() + STEP_SECONDS
    try:
        for arguments, variables in commands:
            environment = os.environ | variables
            processes.append(subprocess.Popen(arguments, env=environment, start_new_session=True))
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses):
                raise StepError(f"exit status {next(filter(None, statuses))}")
            if None not in statuses:
                return
            if time.monotonic() > deadline:
                raise StepError(f"still running after {STEP_SECONDS} s")
            time.sleep(0.05)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def conformance(program, pattern, wrapper=()):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        flags = [f"--gtest_filter={pattern}", f"--gtest_output=json:{report}", "--gtest_brief=1"]
        run_together([([*wrapper, program, *flags], {})])
        suites = json.loads(report.read_text())["testsuites"]
    results = [test["result"] for suite in suites for test in suite["testsuite"]]
    if not results:
        raise StepError(f"no test matches {pattern}")
    if skipped := len(results) - results.count("COMPLETED"):
        raise StepError(f"{skipped} of {len(results)} tests were skipped")


def sanitize(program, pattern):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if tool is None:
        raise StepError("compute-sanitizer is not on the PATH")
    # NCCL probes with calls that may fail, and gradkv checks the result of each of its own.
    flags = ["--target-processes", "all", "--error-exitcode", "1", "--report-api-errors", "no"]
    conformance(program, pattern, [tool, *flags])


def worker_variables(workers, gpus):
    job = f"gpu-check-{uuid.uuid4().hex}"
    for rank in range(workers):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(workers), "GRADKV_JOB": job}
        variables |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(workers)}
        if gpus < workers:  # NCCL refuses two ranks on a GPU unless they seem to be on two hosts.
            variables |= {"NCCL_HOSTID": f"{job}-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
            variables |= {"NCCL_IB_DISABLE": "1"}
        yield variables


def python(script, flags, workers, gpus):
    arguments = [sys.executable, HERE / script, *flags]
    run_together((arguments, variables) for variables in worker_variables(workers, gpus))


def find_libraries():
    """The build's own, and PyTorch's NCCL for the C++ tests, which do not load PyTorch."""
    if (HERE / "lib").is_dir():
        paths = [str(HERE / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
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
    print(f"GPUs: {', '.join(names)}")
    return len(names)


def run_steps(steps):
    """Runs them all, since time on a GPU may be short. True if all passed."""
    failures = {}
    for title, step in steps.items():
        print(f"\n== {title}", flush=True)
        try:
            step()
        except (StepError, OSError) as error:
            failures[title] = error
    print()
    for title in steps:
        print(f"FAILED  {title}: {failures[title]}" if title in failures else f"passed  {title}")
    return not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conformance", type=Path, default=HERE / "conformance_test")
    parser.add_argument("--emulate", action="store_true", help="rehearse on emulated devices")
    arguments = parser.parse_args()
    suite, emulate = arguments.conformance.resolve(), arguments.emulate

    find_libraries()
    gpus = 2 if emulate else count_gpus()
    flags = ["--emulate"] if emulate else []
    if emulate:
        steps = {"conformance, in part": lambda: conformance(suite, EMULATED_TESTS)}
    else:
        os.environ["GRADKV_REQUIRE_GPU"] = "1"
        but = f"-{NEED_TWO_GPUS}" if gpus < 2 else ""
        steps = {
            "conformance": lambda: conformance(suite, CUDA_TESTS + but),
            "kernels against the CPU's bits": lambda: conformance(HERE / "device_test", "*/cuda"),
            "compute-sanitizer": lambda: sanitize(suite, SANITIZED_TESTS + but),
        }
    pair = "two workers" if gpus > 1 else "two workers on one GPU"
    steps["training, one worker"] = lambda: python("train.py", flags, 1, gpus)
    steps[f"training, {pair}"] = lambda: python("train.py", flags, 2, gpus)
    steps["kernel benchmark"] = lambda: python("update_benchmark.py", flags, 1, gpus)

    passed = run_steps(steps)
    if emulate:
        print("The devices were emulated: this says nothing about CUDA or NCCL.")
    elif gpus < 2:
        print(f"NOT RUN, with one GPU: the conformance tests that need two ({NEED_TWO_GPUS}).")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
