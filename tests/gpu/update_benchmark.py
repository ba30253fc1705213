"""Times the update on one GPU, beside a plain copy and PyTorch's optimizers.

The ways take turns within one run. gradkv must end with torch's weights, or the run fails. A missed
target is reported, and does not fail it.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import gradkv
from support.shapes import resnet50_sizes

LARGE = 1 << 26  # 256 MiB an array, so that no cache holds it.
LR = 1e-3
COPY_TARGET = 0.85

# The rule, its arrays of state, torch's kernels for it, and the target for the speed over those.
RULES = [("RMSprop", 1, "foreach", 2.0), ("AdamW", 2, "fused", 1.0)]


@dataclass
class Way:
    step: Callable
    moved: int  # Bytes read and written in a step.
    kernel: str = ""  # The name of the one to time. By default all count.
    kernel_seconds: list = field(default_factory=list)
    call_seconds: list = field(default_factory=list)


def make_ways(sizes, device, stores):
    """Returns the ways by title, and the pairs of weights that must end up equal."""
    initial = [torch.randn(size, device=device) for size in sizes]
    gradients = [torch.randn(size, device=device) for size in sizes]
    array = 4 * sum(sizes)
    source = torch.randn(LARGE if device.type == "cuda" else 1000, device=device)
    target = torch.empty_like(source)
    ways = {"copy": Way(lambda: target.copy_(source), 2 * source.nbytes)}
    pairs = []
    for rule, state, variant, _ in RULES:
        ours, theirs = ([tensor.clone() for tensor in initial] for _ in range(2))
        pairs.append((ours, theirs))

        # Any update reads the gradient, and reads and writes the weights and the state. That is
        # all that torch is counted for, though its foreach kernels make several passes.
        least = array * (1 + 2 + 2 * state)
        for weight, gradient in zip(theirs, gradients, strict=True):
            weight.grad = gradient
        optimizer = getattr(torch.optim, rule)(theirs, lr=LR, **{variant: True})
        ways[f"torch {variant} {rule}"] = Way(optimizer.step, least)

        place = "emu:0" if device.type == "cpu" else device
        kv = stores.enter_context(gradkv.create("device", devices=[place]))
        keys = list(range(len(sizes)))
        kv.init(keys, initial)
        kv.set_optimizer(getattr(gradkv, rule)(lr=LR))
        ways[f"gradkv {rule}"] = Way(
            lambda kv=kv, keys=keys, ours=ours: kv.pushpull(keys, gradients, out=ours),
            least + array,  # It writes the store's value, and also the caller's weights.
            "gradkv_update",
        )
    return ways, pairs


def time_call(way, wait):
    wait()
    start = time.perf_counter()
    way.step()
    wait()
    return time.perf_counter() - start


def time_kernels(way, wait, activity):
    with profile(activities=[activity]) as trace:
        way.step()
        wait()
    return sum(
        event.time_range.elapsed_us() / 1e6
        for event in trace.events()
        if event.device_type == DeviceType.CUDA
        and not event.is_user_annotation  # Such a range spans kernels that are counted already.
        and way.kernel in event.name
    )


def measure(ways, device, rounds):
    on_gpu = device.type == "cuda"
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    for way in 3 * list(ways.values()):  # The first steps allocate state, and do not read it.
        way.step()
    for _ in range(rounds):
        for way in ways.values():
            way.call_seconds.append(time_call(way, wait))
    for _ in range(rounds):  # Apart, because the profiler slows every launch.
        for title, way in ways.items():
            way.kernel_seconds.append(time_kernels(way, wait, activity))
            if on_gpu and not way.kernel_seconds[-1]:
                sys.exit(f"the profiler saw no kernel of {title}. KINETO_LOG_LEVEL=1 shows why.")


def report(ways):
    kernel = {title: statistics.median(way.kernel_seconds) for title, way in ways.items()}
    call = {title: statistics.median(way.call_seconds) for title, way in ways.items()}
    yield f"{'medians':24}{'MB moved':>10}{'kernel ms':>11}{'GB/s':>7}{'call ms':>11}{'GB/s':>7}"
    for title, way in ways.items():
        cells = (f"{t[title] * 1e3:11.3f}{way.moved / t[title] / 1e9:7.0f}" for t in (kernel, call))
        yield f"{title:24}{way.moved / 1e6:10.0f}{''.join(cells)}"
    yield "torch is counted for the fewest bytes that its rule needs; gradkv writes one more array."

    copy_bandwidth = ways["copy"].moved / kernel["copy"]
    for rule, _, variant, target in RULES:
        ours, theirs = f"gradkv {rule}", f"torch {variant} {rule}"
        shares = [ways[ours].moved / t[ours] / copy_bandwidth for t in (kernel, call)]
        yield verdict(f"{ours}, bandwidth over the copy's", shares, COPY_TARGET)
        speeds = [t[theirs] / t[ours] for t in (kernel, call)]
        yield verdict(f"{ours}, speed over {theirs}'s", speeds, target)


def verdict(title, ratios, target):
    kernel, call = (f"{ratio:.2f} ({'met' if ratio >= target else 'MISSED'})" for ratio in ratios)
    return f"{title}, target {target:.2f}: kernel {kernel}, whole call {call}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="small CPU tensors, no timings")
    emulate = parser.parse_args().emulate
    device = torch.device("cpu" if emulate else "cuda:0")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each profile logs its start and its end.
    torch.manual_seed(0)
    torch.set_num_threads(1)

    for title, sizes in [("ResNet-50's 161 tensors", resnet50_sizes()), ("one tensor", [LARGE])]:
        with ExitStack() as stores:
            scaled = [size // 1000 + 1 for size in sizes] if emulate else sizes
            ways, pairs = make_ways(scaled, device, stores)
            measure(ways, device, rounds=1 if emulate else 15)
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        where = "emulated, scaled down" if emulate else torch.cuda.get_device_name(device)
        print(f"{title} ({where}): the weights match torch's")
        if not emulate:
            print(*report(ways), "", sep="\n")


if __name__ == "__main__":
    main()
