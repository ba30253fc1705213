"""Times whole training steps on a large embedding table, under gradkv and under DDP over gloo.

The ways take turns within one run, so that the machine's noise falls on all alike. gradkv ends with
DDP's rows, or the run fails. A missed target is reported, and does not fail it.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradkv
import gradkv.torch

WORKERS = 2
WIDTH = 64
BATCH = 8192  # Rows that each worker looks up in a step.
LR = 0.1
WARM_UP = 5
TURN = 10  # Steps in a row, as in training: gradkv's step may end before its rows are updated.
SPEED_TARGET = 3.0
SIZE_TARGET = 0.5


class Way:
    """A table, its optimizer, and what they added to the workers' memory."""

    def __init__(self, title, rows, build):
        before = resident_bytes()
        self.title, self.rows = title, rows
        self.table, self.optimizer = build(rows)
        self.generator = torch.Generator().manual_seed(dist.get_rank())
        self.seconds = []
        self.first_ids = self.batch()
        self.step(self.first_ids, torch.zeros(BATCH, WIDTH))  # Makes the state and moves no row.
        self.look_up(self.first_ids)
        self.added_bytes = resident_bytes() - before

    def batch(self):
        return torch.randint(self.rows, [BATCH], generator=self.generator)

    def step(self, ids, gradient):
        self.optimizer.zero_grad()
        (self.table(ids) * gradient).sum().backward()
        self.optimizer.step()

    @torch.no_grad()
    def look_up(self, ids):
        return getattr(self.table, "module", self.table)(ids)

    def take_turn(self, steps):
        """Its mean time for a step, up to when the last one's rows can be read."""
        batches = [self.batch() for _ in range(steps)]
        gradient = torch.randn(BATCH, WIDTH, generator=self.generator)
        dist.barrier()
        start = time.perf_counter()
        for ids in batches:
            self.step(ids, gradient)
        self.look_up(batches[-1][:1])
        return max(gather(time.perf_counter() - start)) / steps


def gather(value):
    values = [None] * WORKERS
    dist.all_gather_object(values, value)
    return values


def kibibytes(path, field):
    return int(re.search(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.M)[1])


def resident_bytes():
    """Of all workers, as the kernel counts them: a page that two share counts half for each."""
    dist.barrier()
    return sum(gather(kibibytes("/proc/self/smaps_rollup", "Pss") << 10))


def under_ddp(rows):
    table = nn.Embedding.from_pretrained(torch.ones(rows, WIDTH), freeze=False, sparse=True)
    ddp = DistributedDataParallel(table, init_sync=False)
    return ddp, torch.optim.Adagrad(table.parameters(), lr=LR)


def under_gradkv(rows):
    table = gradkv.torch.Embedding(rows, WIDTH, initializer=gradkv.Constant(1))
    adagrad = torch.optim.Adagrad(table.parameters(), lr=LR)
    return table, gradkv.torch.DistributedOptimizer(adagrad, table, store="local")


def report(ways, ledgers):
    ddp, large, small = (statistics.median(way.seconds) for way in ways)
    print(f"\n{'':16}{'rows':>11}{'ms a step':>11}{'fastest':>9}{'slowest':>9}{'MiB in all':>12}")
    for way in ways:
        times = (statistics.median(way.seconds), min(way.seconds), max(way.seconds))
        columns = "{:11.2f}{:9.2f}{:9.2f}".format(*(1e3 * each for each in times))
        print(f"{way.title:16}{way.rows:11,}{columns}{way.added_bytes / 2**20:12,.0f}")
    once = 2 * ways[1].rows * WIDTH * 4
    change = abs(small - large) / large
    verdict = {True: "met", False: "MISSED"}
    print(
        f"\ngradkv is {ddp / large:.2f}x as fast as DDP "
        f"(target: at least {SPEED_TARGET}x, {verdict[ddp / large >= SPEED_TARGET]})\n"
        f"a table ten times smaller changes its step by {change:.0%} "
        f"(target: under {SIZE_TARGET:.0%}, {verdict[change < SIZE_TARGET]})\n"
        f"table and state take {once / 2**20:,.0f} MiB. gradkv's workers hold "
        f"{ways[1].added_bytes / once:.2f} times that and DDP's {ways[0].added_bytes / once:.2f} "
        f"(target: once, {verdict[ways[1].added_bytes < 1.1 * once]})\n"
        f"by gradkv's ledger: {' and '.join(f'{size / 2**20:,.0f}' for size in ledgers)} MiB"
    )


def work(rank, folder, rows, turns):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORKERS), GRADKV_JOB=Path(folder).name)
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()  # The default, but then it warns.
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=WORKERS)
    if rank == 0:
        print(
            f"Adagrad on rows of {WIDTH} fp32 values. {WORKERS} workers, one thread each, look up "
            f"{BATCH:,} rows each a step. torch {torch.__version__}. Medians of {turns} turns of "
            f"{TURN} steps.",
            flush=True,
        )
    ways = [
        Way("DDP over gloo", rows, under_ddp),
        Way("gradkv local", rows, under_gradkv),
        Way("gradkv local", rows // 10, under_gradkv),
    ]
    for way in ways:
        way.take_turn(WARM_UP)
    for _ in range(turns):
        for way in ways:
            way.seconds.append(way.take_turn(TURN))

    ids = torch.arange(0, rows, 7)
    expected = ways[0].look_up(ids)
    assert (expected != 1).any()
    torch.testing.assert_close(ways[1].look_up(ids), expected)
    ledgers = gather(sum(usage["total"] for usage in ways[1].optimizer.store.memory()))
    if rank == 0:
        report(ways, ledgers)
        print("gradkv ended with DDP's rows.")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--turns", type=int, default=15, help="timed turns of each way")
    arguments = parser.parse_args()
    if arguments.turns < 1 or arguments.rows < 10:
        parser.error("--turns must be at least 1, and --rows at least 10")
    needed = (WORKERS + 1.5) * 2 * arguments.rows * WIDTH * 4 + 2**30
    if needed > kibibytes("/proc/meminfo", "MemAvailable") << 10:
        parser.error(f"this needs {needed / 2**30:.0f} GiB of free memory. Pass fewer --rows.")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory(prefix="gradkv-bench-") as folder:
        torch.multiprocessing.spawn(work, (folder, arguments.rows, arguments.turns), nprocs=WORKERS)


if __name__ == "__main__":
    main()
