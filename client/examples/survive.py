"""Trains with periodic saves, and resumes by itself when torchrun restarts it.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 client/examples/survive.py FOLDER

Kill a worker while it runs: only the steps since the last save are repeated, and the end is the
same, bit for bit. With GRADKV_SERVERS=host:port and `--store distributed`, the same holds for a
server that is killed and started again.
"""

import argparse

import torch
from torch import Tensor, nn

import gradkv.torch

NUMBERS = 100
CLASSES = 7
GLOBAL_BATCH = 256


def make_model() -> nn.Module:
    return nn.Sequential(
        gradkv.torch.Embedding(NUMBERS, 16),
        nn.Flatten(),
        nn.Linear(2 * 16, 128),
        nn.BatchNorm1d(128),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(128, CLASSES),
    )


def make_batch(step: int, store: gradkv.Store) -> tuple[Tensor, Tensor]:
    """This rank's pairs of numbers, and their sums' remainders. They depend on the step alone."""
    generator = torch.Generator().manual_seed(step)
    pairs = torch.randint(NUMBERS, (GLOBAL_BATCH, 2), generator=generator)
    mine = pairs[store.rank :: store.num_workers]
    return mine, mine.sum(dim=1) % CLASSES


def resume(store: gradkv.Store, folder: str) -> int:
    """Loads the model, the optimizer's state and its hyperparameters. Returns the steps done."""
    try:
        return int(store.load(folder)["step"])
    except gradkv.Error as error:
        if error.code != "not_found":  # A damaged checkpoint is no reason to start again.
            raise
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where rank 0 keeps the checkpoint")
    parser.add_argument("--store", default="auto", help="the backend (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--save-every", type=int, default=200, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.save_every < 1:
        parser.error("--save-every must be 1 or more")

    torch.manual_seed(0)
    model = make_model()
    optimizer = gradkv.torch.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), lr=0.01), model, arguments.store
    )
    store = optimizer.store
    done = resume(store, arguments.folder)
    if store.rank == 0:
        print(f"starting after step {done}", flush=True)

    for step in range(done + 1, arguments.steps + 1):
        torch.manual_seed(step * store.num_workers + store.rank)  # For dropout.
        pairs, labels = make_batch(step, store)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pairs), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9995
        if store.rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step % arguments.save_every == 0 or step == arguments.steps:
            store.save(arguments.folder, {"step": step})


if __name__ == "__main__":
    main()
