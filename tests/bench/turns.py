"""For the benchmarks that run under torchrun: ways in turns, and the memory of all workers."""

import argparse
import ctypes
import gc
import json
import statistics
import time

import psutil
import torch
import torch.distributed as dist


def report(**figures):
    if dist.get_rank() == 0:
        print(json.dumps(figures), flush=True)


def in_turns(ways, turns):
    """By way: the quartiles of its time in ms, until the slower worker is done."""
    times = {name: [] for name in ways}
    for _ in range(turns + 2):
        for name, step in ways.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.all_reduce(taken := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
            times[name].append(1e3 * taken.item())
    return {name: [round(q, 1) for q in statistics.quantiles(t[2:])] for name, t in times.items()}


def held_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    dist.all_reduce(total := torch.tensor(psutil.Process().memory_full_info().pss))
    return total.item()


def parser_for(description, parts, turns):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--turns", type=int, default=turns)
    return parser


def run_part(parts, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    parts[options.part](options)
    dist.destroy_process_group()
