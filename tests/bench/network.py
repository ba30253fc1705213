"""Times a round through servers: on shaped links, and on loopback.

The ways take turns within one run, so that the machine's noise falls on all alike. Each ends with
the right values, or the run fails. A missed target is reported, and does not fail it.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from network_peers import transformer_sizes

from support.namespaces import INTERFACE, Network, why_unavailable
from support.processes import Child
from support.servers import SERVER, Server

WARM_UP = 2
MEGABITS = 400
SHAPED_WORKERS = 4  # And as many servers.
LINK_TARGET = 0.85
GLOO_TARGET = 1.3
TCP_TARGET = 1.75
BF16_TARGET = 1.8
# Each way's speed over that of its peer.
HOSTED_TARGETS = {
    ("no spare", "all-reduce"): 1 / 1.05,
    ("no spare, bf16", "all-reduce"): 1.8,
    ("two spares", "all-reduce"): 1.15,
    ("step", "ddp step"): 1,
}
COMPRESSIONS = ["bf16", "fp16", "2bit"]
PEERS = str(Path(__file__).with_name("network_peers.py"))
TITLES = {
    "no spare": "pushpull with SGD, no spare host",
    "no spare, bf16": "the same, with bf16",
    "two spares": "the same, with two spare hosts",
    "round": "pushpull with SGD, on servers",
    **{name: f"the same, with {name}" for name in COMPRESSIONS},
    "all-reduce": "gloo all-reduce, no update",
    "step": "a training step, no spare host",
    "ddp step": "the same under DDP",
    "tcp in turn": "plain TCP, send then receive",
    "tcp overlapped": "plain TCP, overlapped echo",
    "update": "the update, on a local store",
}
VERDICT = {True: "met", False: "MISSED"}


class Loopback:
    ip = "127.0.0.1"
    prefix = ()


class Peer(Child):
    """A process of network_peers.py."""

    def __init__(self, host, role, **arguments):
        super().__init__(sys.executable, PEERS, role, json.dumps(arguments), prefix=host.prefix)

    def answer(self):
        if not (line := self.read_line()):
            sys.exit("A worker or an echo has failed. Its error is above.")
        return json.loads(line)


@contextlib.contextmanager
def job(worker_hosts, server_hosts, sizes, rendezvous=None, compressions=()):
    """The workers. Each server's host also has an echo for plain TCP."""
    with contextlib.ExitStack() as stack:
        servers, echoes = [], []
        for host in server_hosts:
            server = Server("--listen", f"{host.ip}:0", "--insecure", prefix=host.prefix)
            servers.append(stack.enter_context(server).address)
            echoes.append(stack.enter_context(Peer(host, "echo", ip=host.ip)).answer())
        shared = {"sizes": sizes, "servers": servers, "echoes": echoes, "rendezvous": rendezvous}
        shared["compressions"] = compressions
        workers = [
            stack.enter_context(Peer(host, "work", rank=rank, workers=len(worker_hosts), **shared))
            for rank, host in enumerate(worker_hosts)
        ]
        yield workers
        perform(workers, "finish")


def perform(workers, action):
    """The milliseconds from the first worker's start to the last one's end."""
    for worker in workers:
        worker.write_line(action)
    starts, ends = zip(*(worker.answer() for worker in workers), strict=True)
    return (max(ends) - min(starts)) * 1e3


def take_turns(workers, ways, repeats):
    times = {way: [] for way in ways}
    for _ in range(WARM_UP + repeats):
        for way in ways:
            if way == "all-reduce":
                perform(workers, "refill")
            if way.endswith("step"):  # A training loop leaves TCP no pause in which to slow down.
                perform(workers, way)
            times[way].append(perform(workers[:1] if way == "update" else workers, way))
    return {way: taken[WARM_UP:] for way, taken in times.items()}


def report(title, times):
    """Returns each way's median."""
    medians = {way: statistics.median(taken) for way, taken in times.items()}
    print(f"\n{title}\n  {'ms':34}{'median':>8}{'least':>8}{'most':>8}")
    for way, taken in times.items():
        print(f"  {TITLES[way]:34}{medians[way]:8.1f}{min(taken):8.1f}{max(taken):8.1f}")
    return medians


def shaped(repeats):
    size = 24 * 2**20
    sizes = transformer_sizes(size // 4, width=256)
    with Network(MEGABITS) as network, tempfile.TemporaryDirectory() as folder:
        hosts = [[network.add_host() for _ in range(SHAPED_WORKERS)] for _ in range(2)]
        with job(*hosts, sizes, f"file://{folder}/group", COMPRESSIONS) as workers:
            ways = ["no spare", "no spare, bf16", "two spares", "round", *COMPRESSIONS]
            ways += ["all-reduce", "tcp overlapped", "step", "ddp step"]
            times = take_turns(workers, ways, repeats)

    medians = report(
        f"{SHAPED_WORKERS} workers and up to {SHAPED_WORKERS} spare hosts "
        f"on {MEGABITS} Mbit/s links, {size >> 20} MiB in {len(sizes)} keys",
        times,
    )
    for (way, peer), target in HOSTED_TARGETS.items():
        gain = medians[peer] / medians[way]
        print(
            f"  {way}: {gain:.2f}x as fast as {peer} "
            f"(target: at least {target:.2f}x, {VERDICT[gain >= target]})"
        )
    once = size * 8 / MEGABITS / 1e3
    share, speed_up = once / medians["round"], medians["all-reduce"] / medians["round"]
    gain = medians["round"] / medians["bf16"]
    print(
        f"  on servers, a round reaches {share:.1%} of the link's rate, "
        f"at which it would take {once:.0f} ms "
        f"(target: at least {LINK_TARGET:.0%}, {VERDICT[share >= LINK_TARGET]})\n"
        f"  a round is {speed_up:.2f}x as fast as gloo's all-reduce "
        f"(target: at least {GLOO_TARGET}x, {VERDICT[speed_up >= GLOO_TARGET]})\n"
        f"  bf16 makes a round {gain:.2f}x as fast "
        f"(target: at least {BF16_TARGET}x, {VERDICT[gain >= BF16_TARGET]})",
        flush=True,
    )


def loopback(repeats):
    size = 100 * 2**20
    sizes = transformer_sizes(size // 4, width=512)
    tcp_ways = ["tcp in turn", "tcp overlapped"]
    for count, who in [(1, "1 worker and 1 server"), (2, "2 workers and 2 servers")]:
        with job([Loopback] * count, [Loopback] * count, sizes) as workers:
            times = take_turns(workers, ["round", *tcp_ways, "update"], repeats)

        medians = report(f"{who} on loopback, {size >> 20} MiB in {len(sizes)} keys", times)
        floor = min(tcp_ways, key=medians.get)
        ratio = (medians["round"] - medians["update"]) / medians[floor]
        print(
            f"  the floor is the faster TCP: {TITLES[floor].partition(', ')[2]}\n"
            f"  a round takes {ratio:.2f}x the floor, plus the update "
            f"(target: at most {TCP_TARGET}x, {VERDICT[ratio <= TCP_TARGET]})",
            flush=True,
        )


def main():
    parts = {"shaped": shaped, "loopback": loopback}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="one part alone (default: both)")
    parser.add_argument("--repeats", type=int, default=15, help="timed rounds of each way")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not Path(SERVER).exists():
        parser.error(f"{SERVER} is missing. Run `make build` first.")
    if arguments.part != "loopback" and (reason := why_unavailable(MEGABITS)):
        parser.error(f"{reason}. `--part loopback` needs none.")

    for ending in (signal.SIGTERM, signal.SIGHUP):  # So that the namespaces are removed.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    os.environ.update(
        OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=INTERFACE, GRADKV_SOCKET_IFNAME=INTERFACE
    )
    print(f"A transformer's fp32 gradients, there and back. {arguments.repeats} timed rounds.")
    for name in [arguments.part] if arguments.part else parts:
        parts[name](arguments.repeats)
    print("\nEvery way ended with the right values.")


if __name__ == "__main__":
    main()
