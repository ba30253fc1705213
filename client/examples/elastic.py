"""Trains on digits while workers die and start again. Kill any, and run its command once more.

gradkv-server &
export GRADKV_SERVERS=127.0.0.1:29600 GRADKV_JOB=elastic WORLD_SIZE=3
for rank in 0 1 2; do RANK=$rank python client/examples/elastic.py & done
"""

import argparse

import torch
from digits import GLOBAL_BATCH, MAX_GRAD_NORM, accuracy, load_data
from torch import nn

import gradkv.torch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--min-workers", type=int, default=1)
    arguments = parser.parse_args()
    train, test = load_data()
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    store = gradkv.create("distributed", min_workers=arguments.min_workers)
    optimizer = gradkv.torch.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()), model, store
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    optimizer.share_with_joiners(schedule)
    first = optimizer.step_number  # A worker that joins late gets the job's.
    print(f"rank {store.rank} starts at step {first}", flush=True)

    for step in range(first, arguments.steps):
        seeded = torch.Generator().manual_seed(step)  # So a joiner draws what its rank would have.
        batch = torch.randint(len(train), (GLOBAL_BATCH,), generator=seeded)
        images, labels = train[batch[store.rank :: store.num_workers]]
        optimizer.zero_grad()
        nn.CrossEntropyLoss()(model(images), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        schedule.step()

    if store.rank == store.members[0]:
        print(
            f"accuracy {accuracy(model, test):.3f}, with ranks {store.members} at the end",
            flush=True,
        )
    store.barrier()  # Kubernetes stops the rest once enough have succeeded.
    store.close()


if __name__ == "__main__":
    main()
