"""Times one exchange and update of ResNet-50's gradients between two workers, five ways.

The ways take turns within one run, so that the machine's noise falls on all alike. Each ends with
torch's weights, or the run fails. A missed target is reported, and does not fail it.
"""

import argparse
import ctypes
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import gradkv
import gradkv.torch

WORKERS = 2
LR = 1e-3
WARM_UP = 2
BARE_LOOP_TARGET = 1.5
LIBRARY = Path(__file__).resolve().parents[2] / "build/cmake/tests/libbare_loop.so"


class Rule(NamedTuple):
    title: str
    name: str  # In torch.optim and in gradkv.
    options: dict
    target: float  # Times as fast as gloo and torch.


RULES = [
    Rule("RMSprop", "RMSprop", {"lr": LR}, 5.0),
    Rule("SGD with momentum", "SGD", {"lr": LR, "momentum": 0.9}, 3.5),
    Rule("AdamW", "AdamW", {"lr": LR}, 3.5),
]


class Way(NamedTuple):
    title: str
    weights: list
    step: Callable
    prepare: Callable = lambda: None  # Stands for backward, and is not timed.


def resnet50_sizes():
    sizes = []

    def convolution(inputs, outputs, kernel):  # With its BatchNorm's weight and bias.
        sizes.extend([outputs * inputs * kernel * kernel, outputs, outputs])

    convolution(3, 64, 7)
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            convolution(inputs, width, 1)
            convolution(width, width, 3)
            convolution(width, 4 * width, 1)
            if block == 0:
                convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    sizes.extend([1000 * inputs, 1000])
    assert (len(sizes), sum(sizes)) == (161, 25_557_032)
    return sizes


def clones(tensors):
    return [tensor.clone() for tensor in tensors]


def shared_clones(kv, tensors):
    return [torch.from_dlpack(kv.empty(tensor.shape)).copy_(tensor) for tensor in tensors]


def gather(value):
    values = [None] * WORKERS
    dist.all_gather_object(values, value)
    return values


def gloo_and_torch(rule, variant, initial, gradients):
    """One all-reduce of a flat buffer, which the optimizer reads in place. Halving is not timed."""
    weights = clones(initial)
    flat = torch.empty(sum(len(weight) for weight in weights))
    for weight, view in zip(weights, flat.split([len(w) for w in weights]), strict=True):
        weight.grad = view
    options = {"for-loop": {"foreach": False}}.get(variant, {variant: True})
    optimizer = getattr(torch.optim, rule.name)(weights, **rule.options, **options)

    def prepare():
        for weight, gradient in zip(weights, gradients, strict=True):
            torch.div(gradient, WORKERS, out=weight.grad)

    def step():
        dist.all_reduce(flat)
        optimizer.step()

    return Way(f"gloo all-reduce + torch ({variant})", weights, step, prepare), optimizer


def fastest_variant(rule, initial, gradients):
    def seconds(variant):
        way, optimizer = gloo_and_torch(rule, variant, initial, gradients)
        return median_seconds([way._replace(step=optimizer.step)], 5)[0]

    variants = ["for-loop", "foreach"] + (["fused"] if rule.name != "RMSprop" else [])
    return min(variants, key=seconds)


def pushpull(title, kv, rule, weights, gradients):
    keys = list(range(len(weights)))
    kv.init(keys, weights)
    kv.set_optimizer(getattr(gradkv, rule.name)(**rule.options, rescale_grad=1 / WORKERS))
    return Way(title, weights, lambda: kv.pushpull(keys, gradients, out=weights))


def distributed_optimizer(kv, rule, initial, gradients):
    model = torch.nn.ParameterList(clones(initial))
    inner = getattr(torch.optim, rule.name)(model.parameters(), **rule.options)
    optimizer = gradkv.torch.DistributedOptimizer(inner, model, store=kv)

    def prepare():
        optimizer.zero_grad()
        torch.autograd.backward(list(model), gradients)

    return Way("DistributedOptimizer.step", list(model), optimizer.step, prepare)


def place_in_file(tensor):
    """The inode of the file behind a `kv.empty` tensor, and the tensor's offset in it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return int(inode), int(offset, 16) + tensor.data_ptr() - start
    raise AssertionError("the tensor is in no mapping")


def map_store_file(inode):
    """The store maps another worker's memory only once it needs it, so this maps all of it."""
    for entry in os.scandir("/proc/self/fd"):
        if "memfd:" in os.readlink(entry) and entry.stat().st_ino == inode:
            return np.frombuffer(mmap.mmap(int(entry.name), 0), np.uint8)
    raise AssertionError("kv.empty's memory is not a memfd that this process holds")


def bare_loop(rule, weights, gradients):
    """Each worker updates its half of every tensor. The rows of `slices` are C++'s Slice."""
    rank = dist.get_rank()
    sizes = np.array([len(weight) for weight in weights])
    middles = sizes // 32 * 16  # On a cache line's edge.
    begins, lengths = (0 * sizes, middles) if rank == 0 else (middles, sizes - middles)
    state = [[torch.zeros(length) for length in lengths] for _ in range(2)]
    places = np.array(
        [row for kind in (gradients, weights) for row in gather([place_in_file(t) for t in kind])]
    )
    (inode,) = np.unique(places[..., 0])
    memory = map_store_file(inode)
    shared = memory.ctypes.data + places[..., 1]
    private = [[tensor.data_ptr() for tensor in row] for row in state]
    slices = np.vstack([shared + 4 * begins, private, lengths]).T.copy()

    function = getattr(ctypes.CDLL(str(LIBRARY)), f"Bare{rule.name}")
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_float, ctypes.c_int]
    function.restype = None
    steps = 0

    def step(_keep_alive=(state, memory)):
        nonlocal steps
        steps += 1
        function(slices.ctypes.data, len(slices), LR, steps)

    return Way("bare loop, same memory", weights, step)


def median_seconds(ways, rounds):
    """Each way's median step. A step lasts until the slower worker is done."""
    seconds = torch.empty(WARM_UP + rounds, len(ways), dtype=torch.float64)
    for row in seconds:
        for column, way in enumerate(ways):
            way.prepare()
            dist.barrier()
            start = time.perf_counter()
            way.step()
            row[column] = time.perf_counter() - start
            dist.barrier()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return [statistics.median(column) for column in seconds[WARM_UP:].T.tolist()]


def check(ways):
    for way in ways[1:]:
        for actual, expected in zip(way.weights, ways[0].weights, strict=True):
            if not torch.allclose(actual, expected, rtol=1e-5, atol=1e-6):
                raise AssertionError(f"{way.title} did not give torch's weights")


def report(rule, ways, seconds, state_bytes, torch_state_bytes):
    gloo, store, *_, bare = seconds
    print(f"\n{rule.title:38}{'ms':>7}{'speed-up':>10}")
    for way, taken in zip(ways, seconds, strict=True):
        print(f"  {way.title:36}{taken * 1e3:7.1f}{gloo / taken:9.2f}x")
    verdict = {True: "met", False: "MISSED"}
    print(
        f"  kv.empty is {gloo / store:.2f}x as fast as gloo + torch "
        f"(target: at least {rule.target}x, {verdict[gloo / store >= rule.target]})\n"
        f"  kv.empty takes {store / bare:.2f}x the bare loop's time "
        f"(target: at most {BARE_LOOP_TARGET}x, {verdict[store / bare <= BARE_LOOP_TARGET]})\n"
        f"  optimizer state per worker: {' and '.join(f'{size:,}' for size in state_bytes)} bytes "
        f"(torch: {torch_state_bytes:,} on each)",
        flush=True,
    )


def measure(rule, initial, gradients, create, rounds):
    variant = fastest_variant(rule, initial, gradients)
    baseline, optimizer = gloo_and_torch(rule, variant, initial, gradients)
    with create() as kv, create() as plain_kv, create() as torch_kv:
        shared = shared_clones(kv, gradients)
        ways = [
            baseline,
            pushpull("pushpull, kv.empty memory", kv, rule, shared_clones(kv, initial), shared),
            pushpull("pushpull, ordinary tensors", plain_kv, rule, clones(initial), gradients),
            distributed_optimizer(torch_kv, rule, initial, gradients),
            bare_loop(rule, shared_clones(kv, initial), shared),
        ]
        seconds = median_seconds(ways, rounds)
        check(ways)
        state_bytes = gather(sum(usage["optimizer_state"] for usage in kv.memory()))
    torch_state_bytes = sum(
        tensor.nbytes
        for state in optimizer.state.values()
        for name, tensor in state.items()
        if name != "step"
    )
    if dist.get_rank() == 0:
        report(rule, ways, seconds, state_bytes, torch_state_bytes)


def work(rank, folder, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=WORKERS)
    sizes = resnet50_sizes()
    torch.manual_seed(0)
    initial = [torch.randn(size) for size in sizes]
    torch.manual_seed(1 + rank)
    gradients = [torch.randn(size) for size in sizes]

    def create():
        return gradkv.create("local", rank=rank, world_size=WORKERS, job=Path(folder).name)

    if rank == 0:
        print(
            f"ResNet-50: {len(sizes)} tensors, {sum(sizes):,} fp32 values. {WORKERS} workers, one "
            f"thread each. torch {torch.__version__}. Medians of {rounds} rounds."
        )
    for rule in RULES:
        measure(rule, initial, gradients, create, rounds)
    if rank == 0:
        print("\nEvery way ended with torch's weights.")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each way")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    if not LIBRARY.exists():
        parser.error(f"{LIBRARY} is missing. Run `make build` first.")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory(prefix="gradkv-bench-") as folder:
        torch.multiprocessing.spawn(work, (folder, rounds), nprocs=WORKERS)


if __name__ == "__main__":
    main()
