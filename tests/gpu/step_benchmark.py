"""Times whole training steps of a GPT-2-shaped model on each GPU, with and without CPU offload.

Every way trains the same float32 model with AdamW and bfloat16 autocast. A way whose loss strays
from plain PyTorch's fails the run.
"""

import argparse
import gc
import importlib.util
import itertools
import os
import tempfile
import time
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import gradkv
from gradkv.torch import DistributedOptimizer

RANK = int(os.environ.get("RANK", "0"))
WORKERS = int(os.environ.get("WORLD_SIZE", "1"))
ADAMW = {"lr": 1e-4, "weight_decay": 0.1}
MAX_NORM = 1.0
WARM_UP, TIMED = 3, 8


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Gpt(nn.Module):
    def __init__(self, words, length, width, depth):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.norm(self.blocks(self.words(tokens[:, :-1]) + self.places.weight))
        logits = functional.linear(x, self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


# Each of these returns what runs the forward pass, and the optimizer.


def plain(model, _):
    return model, torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)


def ddp(model, exits):
    return DistributedDataParallel(model, gradient_as_bucket_view=True), plain(model, exits)[1]


def fsdp2(model, exits, offload=False):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    options = {"offload_policy": CPUOffloadPolicy()} if offload else {}
    for module in [*model.blocks, model]:  # Keeping the weights for backward is its faster setting.
        fully_shard(module, reshard_after_forward=False, **options)
    return plain(model, exits)


def torchao_offload(model, _):
    from torchao.optim import CPUOffloadOptimizer

    options = {"offload_gradients": True, "fused": True}
    return model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **options, **ADAMW)


def in_store(model, exits, backend, overlap):
    device = next(model.parameters()).device
    devices = [f"emu:{RANK}" if device.type == "cpu" else device]
    store = exits.enter_context(gradkv.create(backend, devices=devices))
    inner = torch.optim.AdamW(model.parameters(), **ADAMW)
    return model, DistributedOptimizer(inner, model, store, overlap_forward=overlap)


def measure(wrap, clips, make_model, tokens):
    """Returns the last loss, the seconds of a step, and the most bytes on the GPU.

    Only the ends of the timed steps wait for the GPU, so that each may overlap the next.
    """
    on_gpu = tokens.is_cuda
    synchronize = (torch.cuda if on_gpu else torch.cpu).synchronize
    with ExitStack() as exits:
        model = make_model()
        forward, optimizer = wrap(model, exits)
        for number, batch in enumerate(tokens):
            if number == WARM_UP:
                synchronize()
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats()
                start = time.perf_counter()
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=on_gpu):
                loss = forward(batch)
            loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
        synchronize()
        seconds = (time.perf_counter() - start) / TIMED
        places = optimizer.store.memory() if isinstance(optimizer, DistributedOptimizer) else []
        peak = sum(place["peak"] for place in places if place["place"] != "host")
        peak += torch.cuda.max_memory_allocated() if on_gpu else 0
    return loss.item(), seconds, peak


def bounds(device):
    """What limits any offload: the host's memory on all cores, and the bus."""
    first, second = (torch.ones(1 << 28, pin_memory=True) for _ in range(2))
    on_gpu = first.to(device)
    works = [(lambda: first.add_(second), 3), (lambda: first.copy_(on_gpu), 1)]
    memory, bus = (
        arrays * first.nbytes / min(timeit.repeat(work, number=1, repeat=5)) / 1e9
        for work, arrays in works
    )
    return f"the host's memory moves {memory:.0f} GB/s, and the bus {bus:.0f} GB/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="a small model, and no timings")
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step")
    parser.add_argument("--ways", default="", help="only those whose title has this text")
    arguments = parser.parse_args()
    emulate = arguments.emulate
    device = torch.device("cpu" if emulate else f"cuda:{RANK}")
    if not emulate:
        torch.cuda.set_device(device)
    rendezvous = Path(tempfile.gettempdir(), os.environ["GRADKV_JOB"] + "-steps").as_uri()
    transports = "gloo" if emulate else "cpu:gloo,cuda:nccl"
    dist.init_process_group(transports, rendezvous, rank=RANK, world_size=WORKERS)
    words, length, width, depth = (100, 8, 64, 2) if emulate else (50304, 1024, 2048, 18)

    def make_model():
        torch.manual_seed(0)
        with device:
            return Gpt(words, length, width, depth)

    # By title: how to make the optimizer, and whether the loop clips. torchao's cannot.
    ways = {"torch fused AdamW": (plain, True)} if WORKERS == 1 else {"DDP": (ddp, True)}
    for backend, overlap in itertools.product(["device", "local"], [False, True]):
        wrap = partial(in_store, backend=backend, overlap=overlap)
        ways[f"gradkv {backend}{', overlapped' * overlap}"] = (wrap, True)
    if not emulate:
        ways["FSDP2 offload"] = (partial(fsdp2, offload=True), True)
        if WORKERS > 1:
            ways["FSDP2"] = (fsdp2, True)
        elif importlib.util.find_spec("torchao"):
            ways["torchao offload, no clipping"] = (torchao_offload, False)
        else:
            print("torchao is not installed, so its offload is left out.")

    torch.manual_seed(RANK)
    tokens = torch.randint(words // 10, (WARM_UP + TIMED, arguments.batch, length + 1)).to(device)
    say = print if RANK == 0 else str
    say(f"{sum(p.numel() for p in make_model().parameters()):,} parameters, {WORKERS} workers")
    if WORKERS == 1 and not emulate:
        say(bounds(device))
    losses = []
    for title, (wrap, clips) in ways.items():
        if losses and arguments.ways not in title:
            continue
        loss, seconds, peak = measure(wrap, clips, make_model, tokens)
        figures = "emulated" if emulate else f"{seconds * 1e3:5.0f} ms {peak / 2**30:5.1f} GiB"
        say(f"{title:30}{figures}   loss {loss:.4f}")
        losses.append(loss)
        assert not clips or abs(loss - losses[0]) < 2e-3 * losses[0], f"{title} has another loss"
        gc.collect()
        torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
