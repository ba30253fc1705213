"""Fine-tunes distilgpt2 with AdamW, warm-up and clipping, through gradkv or under DDP.

torchrun --standalone --nproc-per-node 2 client/examples/finetune_gpt2.py

`make demo-gpt2` runs it both ways, and compares the losses and each worker's memory.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradkv.torch import DistributedOptimizer

TEXT = Path("/usr/share/games/fortunes/literature")  # From Debian's fortunes-min.
BLOCK_TOKENS = 64
BLOCKS_PER_BATCH = 2
HELD_OUT_BLOCKS = 8
LEARNING_RATE = 1e-4
WARM_UP_STEPS = 5
MAX_GRAD_NORM = 1.0
LOSS_TOLERANCE = 1e-3
SHARE_TOLERANCE = 0.05  # Small tensors go whole to one worker.


class Report(TypedDict):
    """One worker's run."""

    losses: list[float]
    held_out: list[float]  # Before and after.
    step_seconds: float
    memory: dict[str, int]


def load_blocks(model_name: str, text: Path) -> Tensor:
    """The text as shuffled rows of tokens. A line with only "%" ends a passage."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    passages = tokenizer(text.read_text().split("\n%\n"), verbose=False)["input_ids"]
    tokens = torch.tensor([t for passage in passages for t in (*passage, tokenizer.eos_token_id)])
    blocks = tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS].view(-1, BLOCK_TOKENS)
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]


def loss_on(model: nn.Module, blocks: Tensor) -> Tensor:
    logits = model(blocks[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), blocks[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, blocks: Tensor) -> float:
    model.eval()
    return statistics.mean(loss_on(model, b).item() for b in torch.split(blocks, BLOCKS_PER_BATCH))


def measure_memory(optimizer: torch.optim.Optimizer) -> dict[str, int]:
    """In bytes. RSS counts a shared page in each process that maps it, and PSS divides it."""
    if isinstance(optimizer, DistributedOptimizer):
        state = sum(usage["optimizer_state"] for usage in optimizer.store.memory())
    else:
        state = sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())
    dist.barrier()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    sizes = {name: int(kibibytes) * 1024 for name, kibibytes, _ in map(str.split, lines)}
    dist.barrier()  # A worker that went ahead would change the others' PSS.
    return {"optimizer state": state, "PSS": sizes["Pss:"], "RSS": sizes["Rss:"]}


def fine_tune(arguments: argparse.Namespace) -> Report:
    rank, workers = dist.get_rank(), dist.get_world_size()
    blocks = load_blocks(arguments.model, arguments.text)
    held_out, blocks = blocks[:HELD_OUT_BLOCKS], blocks[HELD_OUT_BLOCKS:]
    if len(blocks) < workers * BLOCKS_PER_BATCH:
        sys.exit(f"{arguments.text} is too short for one step. Name a longer file with --text.")
    batches = torch.split(blocks[rank::workers], BLOCKS_PER_BATCH)
    model: nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model)
    before = evaluate(model, held_out)

    forward = model
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    if arguments.ddp:
        forward = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        optimizer = DistributedOptimizer(optimizer, model)
    warm_up = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS)
    )

    torch.manual_seed(rank)  # For the same dropout either way.
    model.train()
    losses, seconds = [], []
    for step in range(arguments.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_on(forward, batches[step % len(batches)])
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        warm_up.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        if rank == 0:
            print(f"step {step + 1:3}  loss {losses[-1]:.5f}", flush=True)

    memory = measure_memory(optimizer)  # While the gradients are still there.
    return Report(
        losses=losses,
        held_out=[before, evaluate(model, held_out)],
        step_seconds=statistics.median(seconds),
        memory=memory,
    )


def print_table(runs: dict[str, list[Report]]) -> None:
    print(f"{'':16}{'held-out loss':>16}{'median step':>13}", end="")
    print(f"{'optimizer state':>17}{'PSS':>11}{'RSS':>11}")
    for name, reports in runs.items():
        for rank, report in enumerate(reports):
            before, after = report["held_out"]
            state, pss, rss = (size / 2**20 for size in report["memory"].values())
            print(
                f"{name:7}worker {rank:<2}{before:7.3f} -> {after:5.3f}"
                f"{report['step_seconds']:11.2f} s{state:13.1f} MiB{pss:7.0f} MiB{rss:7.0f} MiB"
            )


def compare(ours: list[Report], ddps: list[Report]) -> None:
    """Exits with an error unless the losses agree, and the workers share the state evenly."""
    losses, expected = (torch.tensor([r["losses"] for r in run]) for run in (ours, ddps))
    if losses.shape != expected.shape:
        sys.exit("the runs differ in workers or steps. Start both with the same numbers.")
    difference = (losses - expected).abs().max().item()
    whole = ddps[0]["memory"]["optimizer state"]
    shares = [report["memory"]["optimizer state"] / whole for report in ours]
    print(f"largest difference from DDP's loss, on any worker and step: {difference:.1e}")
    print("each worker's share of the optimizer state:", ", ".join(f"{s:.1%}" for s in shares))
    if not difference <= LOSS_TOLERANCE:
        sys.exit(f"the loss is more than {LOSS_TOLERANCE} from DDP's")
    if any(abs(share * len(shares) - 1) > SHARE_TOLERANCE for share in shares):
        sys.exit("the workers do not share the optimizer state evenly")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the figures as JSON")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--ddp", action="store_true", help="train under DistributedDataParallel")
    way.add_argument("--compare", type=Path, metavar="FILE", help="the report of a run with --ddp")
    arguments = parser.parse_args(words)
    if not arguments.text.is_file():
        parser.error(f"there is no {arguments.text}. Install fortunes-min, or pass --text.")
    if arguments.compare and not arguments.compare.is_file():
        parser.error(f"there is no {arguments.compare}. Write it with --ddp --report.")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1.")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    mine = fine_tune(arguments)
    reports = [mine] * dist.get_world_size()
    dist.all_gather_object(reports, mine)
    if dist.get_rank() != 0:
        return
    if arguments.report:
        arguments.report.write_text(json.dumps(reports))
    if arguments.compare:
        ddps = json.loads(arguments.compare.read_text())
        print_table({"DDP": ddps, "gradkv": reports})
        compare(reports, ddps)
    else:
        print_table({"DDP" if arguments.ddp else "gradkv": reports})


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    dist.init_process_group("gloo")  # For DDP and the report: gradkv does not use it.
    try:
        run(arguments)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
