"""Rank 1 dies while rank 0's GPU waits for it in NCCL. Rank 0 must get an error, and its GPU."""

import os
import time

import pytest
import torch
from torch import nn

import gradkv
from gradkv.torch import DistributedOptimizer

RANK = int(os.environ["RANK"])
NOTICE_SECONDS = 2


def main():
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    model = nn.Sequential(*(nn.Linear(3000, 3000) for _ in range(4))).cuda()
    optimizer = DistributedOptimizer(torch.optim.AdamW(model.parameters()), model, "device")

    def step():
        model(torch.randn(8, 3000, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    optimizer.store.barrier()
    if RANK == 1:
        torch.cuda._sleep(10**10)  # So its collectives are issued, and never run.
        step()
        os._exit(0)

    start = time.monotonic()
    with pytest.raises(gradkv.Error, match="rank 1") as caught:
        step(), torch.cuda.synchronize(), step()
    seconds = time.monotonic() - start
    print(f"after {seconds:.2f} s: {caught.value}")
    assert seconds < NOTICE_SECONDS + 1  # And the time of rank 1's last step.
    assert all(each.isfinite().all() for each in model.parameters())


if __name__ == "__main__":
    main()
