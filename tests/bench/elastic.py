"""Steps done in a fixed time while workers are killed, beside torchft and a torchrun restart.

Three workers train on loopback. One is killed every 20 s, and starts again at once as a new
process. Then come plain and elastic steps with no fault, in turns.
"""

import argparse
import contextlib
import itertools
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from support.processes import HANG_TIMEOUT_S, Child
from support.servers import Server

WORKER = Path(__file__).with_name("elastic_worker.py")
WORKERS, EVERY_S = 3, 20
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def read(folder):
    """By process id: its rank, and the time and number of each of its steps."""
    logs = {}
    for path in folder.glob("*.log"):
        rank, pid = map(int, path.stem.split("-"))
        lines = path.read_text().split("\n")[:-1]
        logs[pid] = rank, [(float(when), int(step)) for when, step in map(str.split, lines)]
    return logs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def launch(way, folder, exits):
    """Returns what starts a rank again."""
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(WORKERS)}
    if way == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=100"]
        command += [f"--nproc-per-node={WORKERS}", "--master-addr=127.0.0.1"]
        command += [f"--master-port={free_port()}", WORKER, way, folder]
        agent = exits.enter_context(Child(*command, env=variables, **QUIET))
        exits.callback(lambda: (agent.process.terminate(), agent.process.wait(HANG_TIMEOUT_S)))
        return lambda rank: None
    if way == "torchft":
        variables["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{free_port()}"
        exits.enter_context(Child(sys.executable, WORKER, "lighthouse", env=variables, **QUIET))
    else:
        variables |= {"GRADKV_SERVERS": exits.enter_context(Server()).address}
        variables |= {"GRADKV_JOB": uuid.uuid4().hex}

    def start(rank):
        own = variables | {"RANK": str(rank)}
        exits.enter_context(Child(sys.executable, WORKER, way, folder, env=own, **QUIET))

    for rank in range(WORKERS):
        start(rank)
    return start


def with_faults(way, seconds):
    with contextlib.ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        restart = launch(way, folder, exits)
        deadline = time.monotonic() + HANG_TIMEOUT_S
        while sum(len(steps) > 5 for _, steps in read(folder).values()) < WORKERS:
            assert time.monotonic() < deadline, f"{way} did not start"
            time.sleep(0.1)
        start = time.monotonic()
        for number, at in enumerate(range(EVERY_S // 2, seconds, EVERY_S)):
            time.sleep(start + at - time.monotonic())
            victim = number % WORKERS
            living = {s[-1]: pid for pid, (rank, s) in read(folder).items() if rank == victim and s}
            os.kill(living[max(living)], signal.SIGKILL)
            restart(victim)
        time.sleep(start + seconds - time.monotonic())
        events = sorted((*each, rank) for rank, steps in read(folder).values() for each in steps)
    before = max(step for when, step, _ in events if when < start)
    events = [each for each in events if start <= each[0] < start + seconds]
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(events)]
    last = events[-1][1]
    batches = {(step, rank) for _, step, rank in events if before < step <= last}
    return last - before, len(batches), max(gaps)


def without_faults():
    with contextlib.ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        launch("turns", folder, exits)
        deadline = time.monotonic() + 600
        while not (folder / "turns").exists():
            assert time.monotonic() < deadline, "the turns did not end"
            time.sleep(0.5)
        turns = [
            tuple(map(float, line.split())) for line in (folder / "turns").read_text().splitlines()
        ]
    plain, elastic = (statistics.median(each) * 1e3 for each in zip(*turns, strict=True))
    low, middle, high = statistics.quantiles(b / a for a, b in turns)
    print(f"with no fault a plain step takes {plain:.1f} ms, and an elastic one {elastic:.1f} ms")
    print(f"turn by turn that is {middle:.3f} times as long [{low:.3f}, {high:.3f}]")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--ways", nargs="*", default=["gradkv", "torchft", "torchrun"])
    arguments = parser.parse_args()
    for way in arguments.ways:
        steps, batches, stall = with_faults(way, arguments.seconds)
        print(f"{way:9}{steps:5} steps and {batches:5} batches, with {stall:.2f} s for the longest")
    without_faults()


if __name__ == "__main__":
    main()
