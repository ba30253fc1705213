"""Faults that users have reported in other projects, tried on each backend.

Those that another test shows already have their link there: `git grep https://github.com tests`.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gradkv
from support.backends import BACKENDS
from support.processes import descriptors
from support.threads import on_each, stores_of
from support.workers import RestartableJob, call_all

FAKE_NVIDIA = Path(__file__).resolve().parents[2] / "build/cmake/tests/fake_nvidia"

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def addresses(backend, request):
    if backend != "distributed":
        return None
    return [server.address for server in request.getfixturevalue("server_pair")]


@pytest.fixture
def new_job(backend, addresses):
    """Makes the stores of a job, by rank, all in this process."""

    def make(workers, devices=1):
        places = [f"emu:{index}" for index in range(devices)] if backend == "device" else None
        return stores_of(backend, workers, name="store", servers=addresses, devices=places)

    return make


# https://github.com/apache/mxnet/issues/252
def test_keys_are_placed_by_size_and_alike_in_every_run(backend, new_job, request):
    lengths = [4096, 64, 2048, 64, 1024, 64, 4096, 64, 100_032, 64]  # Turns would be uneven.

    def bytes_by_owner(stores):
        if backend != "distributed":
            return [kv.memory()[0]["weights"] for kv in stores]
        servers = request.getfixturevalue("server_pair")
        return [server.status()["memory"]["weights"] for server in servers]

    def run():
        history = []
        with new_job(2) as stores:
            for key, length in enumerate(lengths):
                on_each(stores, lambda kv, key=key, length=length: kv.init(key, shape=length))
                history.append(bytes_by_owner(stores))
        if backend == "distributed":
            for server in request.getfixturevalue("server_pair"):
                server.wait_for(lambda status: not status["memory"]["total"])
        return history

    history = run()
    assert run() == history
    assert sum(history[-1]) == 4 * sum(lengths)
    assert all(abs(first - second) <= 4 * 4096 for first, second in history)


# https://github.com/pytorch/pytorch/issues/37359
def test_batches_of_3_and_1_give_the_gradient_of_all_4_samples(new_job):
    torch.manual_seed(0)
    inputs, targets, weight = torch.randn(4, 5), torch.randn(4), torch.randn(5)
    batches = [slice(0, 3), slice(3, 4)]

    def gradient(batch, reduction):
        w = weight.clone().requires_grad_()
        loss = torch.nn.functional.mse_loss(inputs[batch] @ w, targets[batch], reduction=reduction)
        return torch.autograd.grad(loss, w)[0]

    def step(kv):
        batch = batches[kv.rank]
        samples, total, out = torch.tensor([len(inputs[batch])]), torch.empty(5), torch.empty(5)
        kv.init(["samples", "total", "w"], [samples, torch.zeros(5), weight])
        kv.pushpull(["samples", "total"], [samples, gradient(batch, "sum")], out=[samples, total])
        kv.set_optimizer(gradkv.SGD(lr=1, rescale_grad=1 / samples.item()), "w")
        kv.pushpull("w", gradient(batch, "sum"), out=out)
        return total, out

    with new_job(2) as stores:
        for total, out in on_each(stores, step):
            torch.testing.assert_close(total, gradient(slice(4), "sum"))
            torch.testing.assert_close(out, weight - gradient(slice(4), "mean"))


# https://github.com/dmlc/dgl/pull/2030
def test_repeated_rows_are_summed_before_one_adagrad_update(new_job):
    torch.manual_seed(0)
    table = torch.nn.Embedding(5, 3, sparse=True)
    ids, rows = torch.tensor([1, 1, 3, 1]), torch.randn(2, 4, 3)

    def train(kv):
        own = [slice(0, 3), slice(3, 4)][kv.rank]
        kv.init("table", table.weight.detach())
        kv.set_optimizer(gradkv.AdaGrad(lr=0.5))
        for gradient in rows:
            kv.push_rows("table", ids[own], gradient[own])
        return kv.pull("table", out=torch.empty(5, 3))

    with new_job(2) as stores:
        results = on_each(stores, train)
    optimizer = torch.optim.Adagrad(table.parameters(), lr=0.5)
    for gradient in rows:
        optimizer.zero_grad()
        table(ids).backward(gradient)
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    for result in results:
        torch.testing.assert_close(result, table.weight)


# https://github.com/apache/mxnet/issues/12713
@pytest.mark.parametrize("devices", [1, 2])
def test_a_schedule_advances_once_a_step_on_any_number_of_devices(new_job, devices):
    """One schedule is the caller's, and AdaGrad's goes by the store's own count of steps."""
    weight = torch.zeros(3, requires_grad=True)
    reference = torch.optim.Adagrad([weight], lr=1, lr_decay=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(reference, step_size=4)
    with new_job(1, devices) as [kv]:
        kv.init("w", weight.detach())
        for step in range(6):
            kv.set_optimizer(gradkv.AdaGrad(lr=1 if step < 4 else 0.1, lr_decay=0.5))
            kv.push("w", [np.full(3, 1 / devices, "float32")] * devices)
            weight.grad = torch.ones(3)
            reference.step()
            scheduler.step()
            torch.testing.assert_close(kv.pull("w", out=torch.empty(3)), weight)


HOST_TENSORS_AND_GPUS_1_AND_2 = """
import ctypes, sys
import numpy as np
import gradkv

def gpus_ever_opened():
    census = (ctypes.c_uint64 * 16)()
    ctypes.CDLL("libcuda.so.1").FakeNvidiaCensus(census)
    return [gpu for gpu in range(64) if census[0] >> gpu & 1]

def train(**options):
    with gradkv.create(backend, servers=servers or None, **options) as kv:
        places = options.get("devices", [])
        tensors = [source.empty(50_000, device=place) for place in places] or [values.copy()]
        kv.broadcast("fill", values, out=tensors)
        kv.init("w", tensors[0])
        kv.set_optimizer(gradkv.Adam())
        kv.pushpull("w", tensors)
        kv.save(folder)
        kv.load(folder)
        kv.barrier()

backend, folder, *servers = sys.argv[1:]
values = np.ones(50_000, "float32")
if backend != "device":
    train()
    assert gpus_ever_opened() == []
with gradkv.create("device", devices=["cuda:1", "cuda:2"]) as source:
    train(devices=["cuda:1", "cuda:2"])
print(gpus_ever_opened())
"""


# https://github.com/apache/mxnet/issues/6575
@pytest.mark.skipif(not (FAKE_NVIDIA / "libnccl.so.2").exists(), reason="built without CUDA")
def test_no_gpu_gets_a_context_unasked(backend, addresses, tmp_path):
    variables = {
        "LD_LIBRARY_PATH": str(FAKE_NVIDIA),
        "GRADKV_NCCL": str(FAKE_NVIDIA / "libnccl.so.2"),
    }
    program = [sys.executable, "-c", HOST_TENSORS_AND_GPUS_1_AND_2]
    done = subprocess.run(
        [*program, backend, tmp_path, *(addresses or [])],
        env=os.environ | variables | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.stdout == "[1, 2]\n", done.stderr


# https://github.com/bytedance/byteps/issues/264
def test_workers_that_end_normally_leave_no_process_and_no_address(backend, tmp_path):
    """There is no scheduler. A server is a service: it frees the job, and ends when told."""
    with RestartableJob(backend, tmp_path, workers=2, servers=1) as job:
        job.create_store()
        call_all(job.workers, "init")
        assert call_all(job.workers, "step") == [[2], [2]]
        inodes = {name[8:-1] for w in job.workers for name in descriptors(w) if "socket:" in name}
        assert inodes

        assert on_each(job.workers, lambda worker: worker.exit()) == [0, 0]
        for worker in job.workers:
            with pytest.raises(ProcessLookupError):
                os.killpg(worker.process.pid, 0)
        rows = Path("/proc/net/unix").read_text().splitlines()
        assert not inodes & {row.split()[6] for row in rows}
        job.await_empty_servers()
        for server in job.servers:
            assert (server.status()["jobs_finished"], server.stop()) == (1, 0)
            host, port = server.address.split(":")
            socket.create_server((host, int(port))).close()
