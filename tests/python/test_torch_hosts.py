"""Workers of several hosts find each other through PyTorch's store."""

import os
import uuid
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import gradkv
from support.torch_training import refused
from support.torch_workers import on_workers, rank, two_hosts


def assert_sums(store):
    with store:
        store.init("w", values := np.array([10**store.rank]))
        store.pushpull("w", values)
        assert (store.type, values.item()) == ("distributed", 11)


@pytest.mark.parametrize("backend", ["auto", "distributed"])
@on_workers(2)
def test_the_groups_numbers_may_be_given_by_hand(backend):
    with two_hosts():
        assert_sums(gradkv.create(backend, rank=rank(), world_size=2, timeout=20))


@on_workers(2, process_group=False)
def test_so_may_the_launchers(ports, job):
    with two_hosts(MASTER_PORT=str(ports[0])):
        assert_sums(gradkv.create(rank=rank(), world_size=2, job=job, timeout=20))


@on_workers(2, process_group=False)
def test_under_srun_a_later_process_group_shares_the_port(ports):
    mine, master = rank(), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ports[0])}
    srun = {"SLURM_PROCID": str(mine), "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    srun |= {"SLURM_JOB_ID": str(ports[0]), "SLURM_STEP_ID": "0"}
    loopback = {"GRADKV_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, master | srun | loopback, clear=True):
        store = gradkv.create(timeout=20)
        dist.init_process_group("gloo", rank=mine, world_size=2)
    try:
        assert_sums(store)
    finally:
        dist.destroy_process_group()


@on_workers(2)
def test_ranks_may_differ_in_host_sum():
    with two_hosts():
        assert_sums(gradkv.create(host_sum=None if rank() else False, timeout=20))


@on_workers(2)
def test_a_rank_with_a_token_takes_no_secret_from_pytorchs_store(job):
    variables, code, phrase, timeout = [
        ({}, "deadline_exceeded", "rank 1 had not joined.*GRADKV_SOCKET_IFNAME", 0.5),
        ({"GRADKV_TOKEN": uuid.uuid4().hex}, "invalid_argument", "GRADKV_TOKEN on every rank", 20),
    ][rank()]
    with two_hosts(**variables), refused(code, phrase):
        gradkv.create("distributed", job=job, timeout=timeout)
