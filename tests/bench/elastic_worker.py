"""One worker of elastic.py, which logs the time of each step."""

import itertools
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK = int(os.environ.get("RANK", "0"))
WIDTH, LAYERS, BATCH = 1024, 6, 64
SAVE_EVERY = 50  # For the torchrun restart, which loses the steps since.
TURNS, STEPS_IN_A_TURN = 40, 5


def make():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def step(forward, optimizer):
    optimizer.zero_grad()
    forward(torch.randn(BATCH, WIDTH)).square().mean().backward()
    nn.utils.clip_grad_norm_(forward.parameters(), 1.0)
    optimizer.step()


def in_store(**options):
    import gradkv.torch

    model, inner = make()
    store = gradkv.create("distributed", host_sum=False, **options)
    return model, gradkv.torch.DistributedOptimizer(inner, model, store)


# Each of these yields the number of steps done.


def under_gradkv(_):
    model, optimizer = in_store(min_workers=1)
    while True:
        step(model, optimizer)
        yield optimizer.step_number


def under_torchft(_):
    """With the settings of its own example."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    model, inner = make()
    group, store = torchft.ProcessGroupGloo(), dist.TCPStore("127.0.0.1", 0, is_master=True)
    manager = torchft.Manager(
        pg=group,
        state_dict=lambda: (model.state_dict(), inner.state_dict()),
        load_state_dict=lambda s: (model.load_state_dict(s[0]), inner.load_state_dict(s[1])),
        min_replica_size=1,
        replica_id=f"worker{RANK}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timedelta(seconds=10), torch.device("cpu")),
    )
    # With more than one bucket, a survivor fails an assertion in the hook of the second.
    forward = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=1000)
    optimizer = torchft.Optimizer(manager, inner)
    while True:
        done = manager.current_step()
        step(forward, optimizer)
        if manager.current_step() > done:
            yield manager.current_step()


def under_torchrun(folder):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(
        "gloo", store=attempt, rank=RANK, world_size=int(os.environ["WORLD_SIZE"])
    )
    (model, optimizer), done, path = make(), 0, folder / "checkpoint"
    if path.exists():
        weights, state, done = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for number in itertools.count(done + 1):
        step(forward, optimizer)
        if RANK == 0 and number % SAVE_EVERY == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), number), folder / "new")
            (folder / "new").rename(path)
        yield number


def take_turns(folder):
    jobs = [in_store(), in_store(min_workers=1)]

    def seconds(job):
        step(*job)
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            step(*job)
        return (time.perf_counter() - start) / STEPS_IN_A_TURN

    lines = [" ".join(str(seconds(job)) for job in jobs) for _ in range(TURNS)]
    if RANK == 0:
        (folder / "new").write_text("\n".join(lines))
        (folder / "new").rename(folder / "turns")


def lighthouse():
    from torchft.coordination import LighthouseServer

    address = os.environ["TORCHFT_LIGHTHOUSE"].removeprefix("http://")
    server = LighthouseServer(bind=address, min_replicas=1, join_timeout_ms=10_000)
    time.sleep(3600)
    server.shutdown()


def main():
    if (way := sys.argv[1]) == "lighthouse":
        return lighthouse()
    folder = Path(sys.argv[2])
    if way == "turns":
        return take_turns(folder)
    ways = {"gradkv": under_gradkv, "torchft": under_torchft, "torchrun": under_torchrun}
    with (folder / f"{RANK}-{os.getpid()}.log").open("w", buffering=1) as log:
        for done in ways[way](folder):
            print(time.monotonic(), done, file=log)


if __name__ == "__main__":
    main()
