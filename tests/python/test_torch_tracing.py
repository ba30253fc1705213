"""A trace of DistributedOptimizer has one step for each step(), however many rounds that takes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch_support import loss_of, normalized_net, on_workers, rank, sgd, wrap

GRADKV = Path(sys.executable).with_name("gradkv")


@on_workers(2)
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"average_grads": True}], ids=str)
@pytest.mark.parametrize("rule", [sgd, torch.optim.Adadelta])
def test_steps_are_the_optimizers(tmp_path, rule, options):
    path, model = tmp_path / "trace.json", normalized_net()
    with mock.patch.dict(os.environ, GRADKV_TRACE=str(path)):
        optimizer = wrap(model, rule(model.parameters()), **options)
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    optimizer.store.close()
    torch.distributed.barrier()
    if rank() == 0:
        [job] = json.loads(subprocess.check_output([GRADKV, "trace", "--json", path]))["jobs"]
        assert [each["steps"] for each in job["ranks"]] == [5, 5]
