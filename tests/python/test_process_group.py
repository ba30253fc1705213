"""A process group says who trains together, whatever the environment says or lacks."""

import os
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import gradkv
from support.torch_training import net, refused, wrap
from support.torch_workers import on_workers, rank


@on_workers(2)
@pytest.mark.parametrize("variables", [{}, {"RANK": "0", "WORLD_SIZE": "1"}], ids=str)
def test_workers_that_only_the_process_group_knows_of_rendezvous(variables):
    mine = rank()
    with mock.patch.dict(os.environ, variables, clear=True):
        for identity in ({}, {"rank": mine, "world_size": 2}):
            with gradkv.create("local", timeout=30, **identity) as kv:
                kv.init("w", values := np.array([10**mine]))
                kv.pushpull("w", values)
                assert (kv.rank, kv.num_workers, values.item()) == (mine, 2, 11)
        assert wrap(net()).store.num_workers == 2


@on_workers(2)
def test_local_still_refuses_a_group_that_spans_hosts():
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"), refused("invalid_argument", "one host"):
        gradkv.create("local")


@on_workers(2, process_group=False)
def test_a_store_that_is_older_than_the_group_does_not_train_alone(tmp_path):
    mine = rank()
    with mock.patch.dict(os.environ, clear=True):
        early, chosen = gradkv.create("local"), gradkv.create("local", rank=0, world_size=1)
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=mine, world_size=2)
    try:
        for use in (lambda: wrap(net(), store=early), lambda: early.init("w", np.zeros(1))):
            with refused("failed_precondition", "process group has 2 workers, and the store 1"):
                use()
        assert wrap(net(), store=chosen).store is chosen
        dist.barrier()  # The other rank may still be connecting.
    finally:
        dist.destroy_process_group()
