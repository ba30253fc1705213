"""Trains a fully connected net on scikit-learn's digits through gradkv, and a twin under DDP.

torchrun --standalone --nproc-per-node 2 client/examples/digits.py

With GRADKV_SERVERS=host:port,host:port and `--store distributed`, it trains through those servers.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import trange

import gradkv.torch

EPOCHS = 20
CALM_EPOCHS = 3
GLOBAL_BATCH = 64
LEARNING_RATE = 1e-3
MAX_GRAD_NORM = 1.0
THRESHOLD = 2e-3  # For 2bit: about the size of a large element of a gradient.
REQUIRED_ACCURACY = 0.95


def load_data() -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32)
    train_x, test_x, train_y, test_y = train_test_split(
        images, torch.tensor(labels), test_size=0.2, stratify=labels, random_state=0
    )
    return TensorDataset(train_x, train_y), TensorDataset(test_x, test_y)


def train_on(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[list[Tensor]]
) -> list[float]:
    """The ordinary loop, the same for gradkv and DDP. Returns each step's seconds."""
    seconds = []
    for images, labels in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.CrossEntropyLoss()(model(images), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    images, labels = data.tensors
    return float((model(images).argmax(dim=1) == labels).float().mean())


@torch.no_grad()
def largest_difference(model: nn.Module, twin: nn.Module) -> Tensor:
    ours, theirs = (parameters_to_vector(net.parameters()) for net in (model, twin))
    return (ours - theirs).abs().max()


def print_memory(store: gradkv.Store) -> None:
    for rank in range(store.num_workers):
        if rank == store.rank:
            for usage in store.memory():
                print(
                    f"worker {rank} store memory ({usage['place']}): "
                    f"{usage['total'] / 2**20:.2f} MiB, of which optimizer state "
                    f"{usage['optimizer_state'] / 2**20:.2f} MiB",
                    flush=True,
                )
        store.barrier()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="auto", help="the backend (default: %(default)s)")
    parser.add_argument("--mode", choices=["sync", "async"], help="async needs --store distributed")
    parser.add_argument(
        "--staleness", type=int, metavar="K", help="async, with no worker over K steps ahead"
    )
    parser.add_argument(
        "--compression", choices=["fp16", "bf16", "2bit"], help="needs --store distributed"
    )
    parser.add_argument(
        "--lockstep",
        action="store_true",
        help="compare every step with DDP's from the same weights, and not only the first",
    )
    return parser.parse_args()


def choose_store(arguments: argparse.Namespace) -> str | gradkv.Store:
    """The backend's name is enough, unless the store needs options."""
    name: str = arguments.store
    mode, staleness, compression = arguments.mode, arguments.staleness, arguments.compression
    if not mode and staleness is None and not compression:
        return name
    if compression == "2bit":
        compression = {"type": "2bit", "threshold": THRESHOLD}
    return gradkv.create(name, mode=mode or "sync", staleness=staleness, compression=compression)


def main() -> None:
    arguments = parse_arguments()
    store = choose_store(arguments)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )
    twin = copy.deepcopy(model)

    # All that gradkv needs: no wrapper around the model, and no process group.
    optimizer = gradkv.torch.DistributedOptimizer(
        torch.optim.RMSprop(model.parameters(), lr=LEARNING_RATE), model, store=store
    )
    rank, workers = optimizer.store.rank, optimizer.store.num_workers

    # The twin is here only to be compared with.
    alone = dist.HashStore() if workers == 1 else None  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=alone, rank=rank, world_size=workers)
    ddp = DistributedDataParallel(twin, gradient_as_bucket_view=True)
    ddp_optimizer = torch.optim.RMSprop(twin.parameters(), lr=LEARNING_RATE)

    train, test = load_data()
    sampler: DistributedSampler[int] = DistributedSampler(train, num_replicas=workers, rank=rank)
    loader = DataLoader(train, batch_size=GLOBAL_BATCH // workers, sampler=sampler)
    seconds, ddp_seconds = [], []
    difference = torch.zeros(())
    for epoch in (progress := trange(EPOCHS, unit="epoch", disable=rank != 0)):
        # No two runs in async are alike, and at the full rate one may end on a bad step.
        if optimizer.store.mode == "async" and epoch == EPOCHS - CALM_EPOCHS:
            for group in optimizer.param_groups + ddp_optimizer.param_groups:
                group["lr"] = LEARNING_RATE / 10
        sampler.set_epoch(epoch)
        batches = list(loader)
        # Two runs drift apart by rounding, so only steps from the same weights are compared.
        compared = len(batches) if arguments.lockstep else int(epoch == 0)
        for batch in batches[:compared]:
            twin.load_state_dict(model.state_dict())
            seconds += train_on(model, optimizer, [batch])
            ddp_seconds += train_on(ddp, ddp_optimizer, [batch])
            difference = difference.maximum(largest_difference(model, twin))
        seconds += train_on(model, optimizer, batches[compared:])
        ddp_seconds += train_on(ddp, ddp_optimizer, batches[compared:])
        progress.set_postfix_str(f"accuracy {accuracy(model, test):.1%}")

    if rank == 0:
        print(f"{'':18}{'held-out accuracy':>18}{'median step':>14}")
        for name, net, times in [
            (f"gradkv {optimizer.store.type}", model, seconds),
            ("DDP gloo", twin, ddp_seconds),
        ]:
            print(f"{name:18}{accuracy(net, test):18.1%}{statistics.median(times) * 1e3:11.2f} ms")
        print(f"largest difference from DDP's weights: {difference:.1e} (in one step)")
    print_memory(optimizer.store)
    dist.destroy_process_group()

    if accuracy(model, test) < REQUIRED_ACCURACY:
        sys.exit(f"the held-out accuracy is below {REQUIRED_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
