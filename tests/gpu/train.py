"""One worker of a PyTorch job on CUDA, which must end with the weights that torch.optim gives.

Each worker works out that reference by itself, from all the workers' batches.
"""

import argparse
import contextlib
import copy
import os

import torch
from torch import nn

import gradkv
from gradkv.torch import DistributedOptimizer

RANK = int(os.environ.get("RANK", "0"))
WORKERS = int(os.environ.get("WORLD_SIZE", "1"))
STEPS = 4
DELAY_CYCLES = 100_000_000

# A large eps keeps the quotient from magnifying the rounding of a gradient near zero.
RULES = {
    "RMSprop": {"lr": 1e-3, "eps": 1e-2, "momentum": 0.5},
    "AdamW": {"lr": 1e-2, "eps": 1e-2, "weight_decay": 0.1},
}


def make_model(device):
    """It has buffers, a channels_last weight, small keys, and one that is cut among owners."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()]
    layers += [nn.Linear(8 * 6 * 6, 301), nn.Tanh(), nn.Linear(301, 5)]
    return nn.Sequential(*layers).to(device, memory_format=torch.channels_last)


def make_optimizer(rule, model):
    groups = [{"params": model[:2].parameters(), "lr": 3e-3}, {"params": model[2:].parameters()}]
    return getattr(torch.optim, rule)(groups, **RULES[rule])


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def train(store, rule, device):
    """Returns the backend that ran."""
    model = make_model(device)
    expected = copy.deepcopy(model)
    batches = torch.randn(STEPS, WORKERS, 16, 3, 8, 8).to(device)
    if RANK > 0:
        nn.init.zeros_(model[4].weight)  # Rank 0's must replace it.

    optimizer = DistributedOptimizer(make_optimizer(rule, model), model, store)
    for step in batches:
        optimizer.zero_grad()
        loss = loss_of(model, step[RANK])
        if device.type == "cuda":  # A store that does not wait for this stream reads too early.
            torch.cuda._sleep(DELAY_CYCLES)
        loss.backward()
        optimizer.step()

    reference = make_optimizer(rule, expected)
    for step in batches:
        reference.zero_grad()
        for batch in step:
            (loss_of(expected, batch) / WORKERS).backward()
        reference.step()

    torch.testing.assert_close(
        dict(model.named_parameters()), dict(expected.named_parameters()), rtol=1e-4, atol=1e-5
    )
    with optimizer.store as kv:
        for name, tensor in model.state_dict().items():
            mine = tensor.contiguous()
            first = kv.broadcast(name, mine, out=torch.empty_like(mine))
            assert torch.equal(mine, first), f"{name} differs between ranks 0 and {RANK}"
        kv.barrier()
        return kv.type


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true", help="emulated devices, CPU tensors")
    emulate = parser.parse_args().emulate

    streams = {"default stream": contextlib.nullcontext}
    if emulate:
        torch.set_num_threads(1)
        device, gpus = torch.device("cpu"), WORKERS
    else:
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", RANK % gpus)
        torch.cuda.set_device(device)
        torch.backends.cudnn.enabled = False  # It may round to TF32, and need not repeat itself.
        streams["side stream"] = lambda: torch.cuda.stream(torch.cuda.Stream())

    chosen = "device" if gpus >= WORKERS else "local"
    for name, backend in [("device", "device"), ("local", "local"), ("auto", chosen)]:
        for stream, on_stream in streams.items():
            for rule in RULES:
                store = gradkv.create(name, devices=[f"emu:{RANK}"]) if emulate else name
                with on_stream():
                    ran = train(store, rule, device)
                assert ran == backend, f'"{name}" ran as "{ran}"'
                if RANK == 0:
                    where = "emulated" if emulate else stream
                    print(f"{name}, {rule}, {where}: matches torch.optim", flush=True)

    if not emulate:
        opened = [index for index in range(gpus) if torch._C._cuda_hasPrimaryContext(index)]
        assert opened == [device.index], f"rank {RANK} has contexts on GPUs {opened}"


if __name__ == "__main__":
    main()
