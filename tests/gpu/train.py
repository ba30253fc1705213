"""One worker of a PyTorch job on CUDA, which must end with the weights that torch.optim gives.

Each worker works out that reference by itself, from all the workers' batches.
"""

import argparse
import contextlib
import copy
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradkv
from gradkv.torch import DistributedOptimizer

RANK = int(os.environ.get("RANK", "0"))
WORKERS = int(os.environ.get("WORLD_SIZE", "1"))
STEPS = 4
DELAY_CYCLES = 30_000_000

# A large eps keeps the quotient from magnifying the rounding of a gradient near zero.
RULES = {
    "RMSprop": {"lr": 1e-3, "eps": 1e-2, "momentum": 0.5},
    "AdamW": {"lr": 1e-2, "eps": 1e-2, "weight_decay": 0.1},
    "NAdam": {"lr": 1e-2, "eps": 1e-2},  # The store has no rule for it.
}


@dataclass
class Case:
    name: str
    rule: str = "AdamW"
    dtype: torch.dtype = torch.float32
    max_norm: float | None = None
    passes: int = 1
    scales_loss: bool = False
    looks: bool = False
    sync_batch_norm: bool = False
    loop_on_side_stream: bool = False
    branch_on_side_stream: bool = False
    process_group: bool = False
    never_waits: bool = False
    edits_weights: bool = False
    graphed: bool = False


CASES = [
    Case("RMSprop", rule="RMSprop"),
    Case("AdamW with clipping", max_norm=0.5),
    Case("NAdam", rule="NAdam"),
    Case("bfloat16", dtype=torch.bfloat16),
    Case("accumulation under GradScaler", passes=2, scales_loss=True, max_norm=0.5),
    Case("reads and edits of gradients and state", looks=True, max_norm=0.5),
    Case("no wait for the GPU in a steady step", never_waits=True),
    Case("edits of the weights through .data", edits_weights=True),
    Case("a loop on a side stream", loop_on_side_stream=True),
    Case("a branch on a side stream", branch_on_side_stream=True, max_norm=0.5),
    Case("a layer replayed from a CUDA graph, on its stream", graphed=True, max_norm=0.5),
    Case("NCCL calls of the script's own in backward", process_group=True, max_norm=0.5),
    Case("SyncBatchNorm", process_group=True, sync_batch_norm=True),
]


def delay(*_):
    """Holds up the current stream, so that a store that does not wait for it reads too early."""
    if (
        torch.cuda.is_initialized()
        and torch.cuda.current_device() == RANK % torch.cuda.device_count()
    ):
        torch.cuda._sleep(DELAY_CYCLES)


class Model(nn.Module):
    """It has buffers, a channels_last weight, small keys, and several buckets of large ones."""

    def __init__(self, width):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten())
        self.widen = nn.Linear(8 * 6 * 6, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.branch = nn.Linear(width, 5, bias=False)
        self.head = nn.Linear(width, 5)

    def forward(self, x, side_stream=None, in_backward=None):
        x = self.widen(self.stem(x)).tanh()
        for layer in self.layers:
            x = layer(x).tanh()
            if in_backward:
                x.register_hook(in_backward)
        if side_stream is None:
            return self.branch(x) + self.head(x)
        side_stream.wait_stream(torch.cuda.current_stream())
        x.record_stream(
            side_stream
        )  # Its backward pass reads x there, after the host has freed it.
        with torch.cuda.stream(side_stream):
            branch = self.branch(x.detach())
            branch.register_hook(delay)
        torch.cuda.current_stream().wait_stream(side_stream)
        return branch + self.head(x)


def make_optimizer(rule, model):
    rest = [p for name, p in model.named_parameters() if not name.startswith("stem")]
    groups = [{"params": model.stem.parameters(), "lr": 3e-3}, {"params": rest}]
    return getattr(torch.optim, rule)(groups, **RULES[rule])


def all_reduce_something(gradient):
    dist.all_reduce(torch.ones(1000, device=gradient.device))


def loss_of(model, batch, **options):
    return (model(batch, **options).float() - 1).square().mean()


def finish_step(model, optimizer, case, scaler):
    scaler.unscale_(optimizer)
    if case.looks:
        if RANK == 0:
            assert model.widen.weight.grad.isfinite().all()
        model.layers[0].weight.grad[::2] = 0
        if state := optimizer.state.get(model.layers[1].weight):
            state["exp_avg"].mul_(0.5)
    if case.max_norm:
        nn.utils.clip_grad_norm_(model.parameters(), case.max_norm)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if case.edits_weights:
        model.layers[2].weight.data[::2].mul_(0.5)


def train(store, case, device):
    """Returns the backend that ran."""
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    model = Model(3001 if on_gpu else 301).to(device, case.dtype, memory_format=torch.channels_last)
    expected = copy.deepcopy(model)
    batches = torch.randn(STEPS, WORKERS, 16, 3, 8, 8).to(device, case.dtype)
    side = torch.cuda.Stream() if case.branch_on_side_stream else None
    hook = all_reduce_something if case.process_group else None
    if RANK > 0:
        nn.init.zeros_(model.widen.weight)  # Rank 0's must replace it.

    if case.sync_batch_norm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if case.graphed:
        example = torch.randn(16, 3001, device=device, requires_grad=True)
        torch.cuda.make_graphed_callables(model.layers[1], (example,))
    inner = make_optimizer(case.rule, model)
    optimizer = DistributedOptimizer(inner, model, store, overlap_forward=True)
    scaler = torch.amp.GradScaler(device.type, enabled=case.scales_loss)
    with optimizer.store as kv:
        for number, step in enumerate(batches):
            if case.never_waits and on_gpu:
                torch.cuda.set_sync_debug_mode("error" if number == STEPS - 1 else "default")
            for _ in range(case.passes):
                loss = loss_of(model, step[RANK], side_stream=side, in_backward=hook)
                delay()
                scaler.scale(loss).backward()
            finish_step(model, optimizer, case, scaler)
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
        for name, tensor in model.state_dict().items():
            mine = tensor.contiguous()
            first = kv.broadcast(name, mine, out=torch.empty_like(mine))
            assert torch.equal(mine, first), f"{name} differs between ranks 0 and {RANK}"
        kv.barrier()
        backend = kv.type

    reference = make_optimizer(case.rule, expected)
    for step in batches:
        parts = [step.flatten(0, 1)] if case.sync_batch_norm else list(step)
        for batch in parts * case.passes:
            scaler.scale(loss_of(expected, batch, side_stream=side) / len(parts)).backward()
        finish_step(expected, reference, case, scaler)
    # torch.optim keeps a bfloat16 model's state in bfloat16, and the store in float32.
    rtol, atol = (1e-4, 1e-5) if case.dtype == torch.float32 else (2e-2, 5e-3)
    torch.testing.assert_close(
        dict(model.named_parameters()), dict(expected.named_parameters()), rtol=rtol, atol=atol
    )
    return backend


def run_case(name, backend, case, device):
    emulate = device.type == "cpu"
    if not emulate and case is not CASES[0]:  # A script need not, so the first does without.
        torch.cuda.set_device(device)
    store = gradkv.create(name, devices=[f"emu:{RANK}"] if emulate else [device], timeout=30)
    side = case.loop_on_side_stream
    with torch.cuda.stream(torch.cuda.Stream()) if side else contextlib.nullcontext():
        ran = train(store, case, device)
    assert ran == backend, f'"{name}" ran as "{ran}"'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="emulated devices, CPU tensors")
    emulate = parser.parse_args().emulate

    if emulate:
        torch.set_num_threads(1)
        device, gpus = torch.device("cpu"), WORKERS
        cases = [case for case in CASES if "stream" not in case.name and not case.process_group]
    else:
        gpus, cases = torch.cuda.device_count(), CASES
        device = torch.device("cuda", RANK % gpus)
        torch.backends.cudnn.enabled = False  # It may round to TF32, and need not repeat itself.
        rendezvous = Path(tempfile.gettempdir(), os.environ["GRADKV_JOB"]).as_uri()
        dist.init_process_group("nccl", rendezvous, rank=RANK, world_size=WORKERS)

    runs = [(name, name, case) for name in ("device", "local") for case in cases]
    runs.append(("auto", "device", cases[0]))
    failures = 0
    for name, backend, case in runs:
        try:
            run_case(name, backend, case, device)
        except (AssertionError, RuntimeError, gradkv.Error):
            failures += 1
            print(f"{name}, {case.name}: FAILED on rank {RANK}\n{traceback.format_exc()}")
        else:
            if RANK == 0:
                print(f"{name}, {case.name}: matches torch.optim{' (emulated)' * emulate}")

    if not emulate:
        dist.destroy_process_group()
        opened = [index for index in range(gpus) if torch._C._cuda_hasPrimaryContext(index)]
        assert opened == [device.index], f"rank {RANK} has contexts on GPUs {opened}"
    if failures:
        sys.exit(f"{failures} of {len(runs)} runs failed on rank {RANK}")


if __name__ == "__main__":
    main()
