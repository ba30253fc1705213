"""Runs the fuzzers of a build, and says how far each got. See `make fuzz`.

What they learn stays in BUILD/fuzz/NAME/corpus for the next run. An input that fails is saved
beside that, and `BUILD/tests/fuzz/NAME_fuzzer FILE` repeats the failure.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import seeds


def fuzz(program, folder, limits):
    target = folder.name
    for part in ("corpus", "seeds"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds.SEEDS[target]()):
        (folder / "seeds" / str(number)).write_bytes(seed)
    (folder / "dictionary").write_text(seeds.dictionary(target))

    command = [program, "corpus", "seeds", "-dict=dictionary", "-max_len=8192", "-timeout=60"]
    with (folder / "log").open("w") as log:
        child = subprocess.Popen([*command, *limits], cwd=folder, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
    log = (folder / "log").read_text(errors="replace")
    if status != 0:
        print(f"{log[-8000:]}\n{target}: FAILED. The input and the log are in {folder}.")
        return False
    edges = re.findall(r"cov: (\d+)", log)[-1]
    runs, seconds = re.findall(r"Done (\d+) runs in (\d+)", log)[-1]
    print(
        f"{target}: no finding in {int(runs):,} inputs and {seconds} s "
        f"({usage.ru_utime + usage.ru_stime:.0f} s of CPU), which reached {int(edges):,} edges",
        flush=True,
    )
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("build", type=Path)
    parser.add_argument("targets", nargs="*", default=list(seeds.SEEDS))
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--seconds", type=int, help="for each, from a random seed")
    length.add_argument("--inputs", type=int, help="for each, from a fixed seed")
    options = parser.parse_intermixed_args()
    build = options.build.resolve()
    if options.seconds:
        limits = [f"-max_total_time={options.seconds}"]
    else:
        limits = [f"-runs={options.inputs}", "-seed=1"]

    def run(target):
        return fuzz(build / f"tests/fuzz/{target}_fuzzer", build / "fuzz" / target, limits)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(run, options.targets))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
