"""A trace of DistributedOptimizer has one step for each step(), however many rounds that takes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.torch_training import adamw, loss_of, net, normalized_net, sgd, wrap
from support.torch_workers import on_workers, rank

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


@on_workers(2)
@pytest.mark.parametrize("use", ["nothing", "clipping", "a look"])
def test_gradients_are_fetched_only_for_a_look(tmp_path, use):
    path, model = tmp_path / "trace.json", net()
    with mock.patch.dict(os.environ, GRADKV_TRACE=str(path)):
        optimizer = wrap(model, adamw(model.parameters()))
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        if use == "clipping":
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        if use == "a look":
            model[0].weight.grad.mean()
        optimizer.step()
    optimizer.zero_grad()
    optimizer.store.close()
    torch.distributed.barrier()
    names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
    assert names.count("reduce") >= 6
    assert names.count("read") == (6 if use == "a look" else 0)
