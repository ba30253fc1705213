"""Fine-tunes distilgpt2 with Hugging Face's Trainer, through gradkv or under DDP.

torchrun --standalone --nproc-per-node 2 client/examples/finetune_gpt2.py

`make demo-gpt2` runs it beside ZeroRedundancyOptimizer, and compares the losses and the memory.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradkv
import gradkv.transformers

TEXT = Path("/usr/share/games/fortunes/literature")  # From Debian's fortunes-min.
BLOCK_TOKENS = 64
BLOCKS_PER_BATCH = 2
HELD_OUT_BLOCKS = 8
LEARNING_RATE = 1e-4
WARM_UP_STEPS = 5
LOSS_TOLERANCE = 1e-3
SHARE_TOLERANCE, SPARE_BYTES = 0.05, 16 << 10  # Small tensors go whole to one worker.


class Report(TypedDict):
    """One worker's run."""

    losses: list[float]
    held_out: list[float]  # Before and after.
    step_seconds: float
    memory: dict[str, int]


def load_blocks(model_name: str, text: Path) -> Tensor:
    """The text as shuffled rows of tokens. A line with only "%" ends a passage."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    passages = tokenizer(text.read_text().split("\n%\n"), verbose=False)["input_ids"]
    tokens = torch.tensor([t for passage in passages for t in (*passage, tokenizer.eos_token_id)])
    blocks = tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS].view(-1, BLOCK_TOKENS)
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]


class Meter(transformers.TrainerCallback):  # type: ignore[misc]
    """Times the steps, and takes the memory in the last, while the gradients are still there."""

    def __init__(self, store: gradkv.Store | None) -> None:
        self.store = store
        self.times: list[float] = []
        self.memory: dict[str, int] = {}

    def on_optimizer_step(self, args: Any, state: Any, *_: Any, optimizer: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())
        if state.global_step + 1 == args.max_steps:
            self.memory = {"optimizer state": self.state_bytes(optimizer.optimizer)} | resident()

    def state_bytes(self, optimizer: Any) -> int:
        if self.store:
            return sum(usage["optimizer_state"] for usage in self.store.memory())
        state = getattr(optimizer, "optim", optimizer).state  # ZeRO has an optimizer inside.
        return sum(tensor.nbytes for entry in state.values() for tensor in entry.values())


def resident() -> dict[str, int]:
    """In bytes. RSS counts a shared page in each process that maps it, and PSS divides it."""
    dist.barrier()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    sizes = {name: int(kibibytes) * 1024 for name, kibibytes, _ in map(str.split, lines)}
    dist.barrier()  # A worker that went ahead would change the others' PSS.
    return {"PSS": sizes["Pss:"], "RSS": sizes["Rss:"]}


def load_model(name: str, lora: bool) -> Any:
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def fine_tune(arguments: argparse.Namespace, folder: str) -> Report:
    blocks = load_blocks(arguments.model, arguments.text)
    if len(blocks) < HELD_OUT_BLOCKS + dist.get_world_size() * BLOCKS_PER_BATCH:
        sys.exit(f"{arguments.text} is too short for one step. Name a longer file with --text.")
    data = [{"input_ids": block, "labels": block} for block in blocks]
    model = load_model(arguments.model, arguments.lora)
    settings = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=arguments.steps,
        per_device_train_batch_size=BLOCKS_PER_BATCH,
        per_device_eval_batch_size=BLOCKS_PER_BATCH,
        learning_rate=LEARNING_RATE,
        warmup_steps=WARM_UP_STEPS,
        logging_steps=1,
        eval_on_start=True,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    meter = Meter(None if arguments.ddp or arguments.zero else gradkv.create("auto"))
    given = {"train_dataset": data[HELD_OUT_BLOCKS:], "eval_dataset": data[:HELD_OUT_BLOCKS]}
    if meter.store:  # It would make its own store, and gets one so that the meter can read it.
        trainer = gradkv.transformers.Trainer(model, settings, store=meter.store, **given)
    else:
        trainer = transformers.Trainer(model, settings, **given)
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True  # DDP at its smallest.
    if arguments.zero:
        trained = [each for each in model.parameters() if each.requires_grad]
        options: Any = {"lr": LEARNING_RATE, "weight_decay": 0, "fused": True}
        trainer.optimizer = ZeroRedundancyOptimizer(trained, torch.optim.AdamW, **options)
        trainer.accelerator.device_placement = False  # That would ask it for a state_dict().
    trainer.add_callback(meter)

    trainer.train()
    trainer.evaluate()
    return Report(
        losses=[line["loss"] for line in trainer.state.log_history if "loss" in line],
        held_out=[line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line],
        step_seconds=statistics.median(b - a for a, b in pairwise(meter.times)),
        memory=meter.memory,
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
    states = [report["memory"]["optimizer state"] for report in ours]
    shares = [state / sum(states) for state in states]
    print(f"largest difference from DDP's loss, in any step: {difference:.1e}")
    print("each worker's share of the optimizer state:", ", ".join(f"{s:.1%}" for s in shares))
    if not difference <= LOSS_TOLERANCE:
        sys.exit(f"the loss is more than {LOSS_TOLERANCE} from DDP's")
    if max(states) > (1 + SHARE_TOLERANCE) * statistics.mean(states) + SPARE_BYTES:
        sys.exit("the workers do not share the optimizer state evenly")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the figures as JSON")
    parser.add_argument("--lora", action="store_true", help="train only adapters. It needs peft.")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--ddp", action="store_true", help="train under DistributedDataParallel")
    way.add_argument("--zero", action="store_true", help="the same, with ZeroRedundancyOptimizer")
    way.add_argument("--compare", type=Path, metavar="FILE", help="a report of either of those")
    arguments = parser.parse_args(words)
    if not arguments.text.is_file():
        parser.error(f"there is no {arguments.text}. Install fortunes-min, or pass --text.")
    if arguments.compare and not arguments.compare.is_file():
        parser.error(f"there is no {arguments.compare}. Write it with --ddp --report.")
    if arguments.steps < 2:
        parser.error("--steps must be at least 2.")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        mine = fine_tune(arguments, folder)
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
        print_table({"DDP" if arguments.ddp or arguments.zero else "gradkv": reports})


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    dist.init_process_group("gloo")
    try:
        run(arguments)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
