"""`gradkv plan` against the ledgers of real runs, whose GPUs are emulated."""

import contextlib
import os
import uuid

import numpy as np
import pytest
from plan_support import plan
from safetensors.numpy import save_file

import gradkv
from support.servers import Server
from support.threads import job_on, on_each

# A small transformer, with keys on both sides of the size at which they are cut.
LAYER = [(192, 576), (576,), (192, 192), (192,), (192, 768), (768,), (768, 192), (192,), (61, 97)]
SHAPES = {"embed": (5003, 192)} | {
    f"{layer}.{i}": shape for layer in range(4) for i, shape in enumerate(LAYER)
}
KEYS = list(SHAPES)

pytestmark = pytest.mark.parametrize(
    ("dtype", "gpus", "name", "optimizer"),
    [
        ("float32", 3, "adam", gradkv.Adam()),
        ("bfloat16", 4, "adamw", gradkv.AdamW(master_weights=True)),
        ("float16", 1, "momentum", gradkv.SGD(momentum=0.9)),
    ],
    ids=["float32", "bfloat16-master", "float16-alone"],
)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GRADKV_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "model.safetensors"
    save_file({key: np.zeros(shape, np.float32) for key, shape in SHAPES.items()}, path)
    return path


@pytest.fixture
def planned(model, dtype, gpus, name, optimizer):
    master = ["--master-weights"] if optimizer.master_weights else []
    return plan(model, "--dtype", dtype, *master, gpus=gpus, optimizer=name)


def create(backend, rank=0, world_size=1, job=None, **options):
    job = job or uuid.uuid4().hex
    return gradkv.create(backend, rank=rank, world_size=world_size, job=job, timeout=30, **options)


@contextlib.contextmanager
def workers(backend, gpus):
    job = uuid.uuid4().hex
    stores = on_each(range(gpus), lambda r: create(backend, r, gpus, job, devices=[f"emu:{r}"]))
    try:
        yield stores
    finally:
        on_each(stores, lambda kv: kv.close())


def train(stores, dtype, optimizer):
    """As DistributedOptimizer does. Returns each worker's ledger."""

    def work(kv):
        # NumPy has no bfloat16, so another store makes the tensors, outside this one's ledger.
        with create("local") as maker:
            weights, gradients = ([maker.empty(s, dtype) for s in SHAPES.values()] for _ in "wg")
        kv._native.init(KEYS, weights, kv.num_workers > 1, keeps_value=kv.type == "distributed")
        kv.set_optimizer(optimizer)
        for _ in range(2):
            kv._training_step(KEYS, gradients, weights)
        (ledger,) = kv.memory()
        return ledger

    return on_each(stores, work)


def near(figure):
    return pytest.approx(figure, rel=0.02)


def test_device(planned, dtype, gpus, optimizer):
    with workers("device", gpus) as stores:
        ledgers = train(stores, dtype, optimizer)
    found = planned["placements"]["device"]
    own = 2 * sum(map(np.prod, SHAPES.values())) * (4 if dtype == "float32" else 2)
    assert found["per_gpu_bytes"] == near([own + ledger["peak"] for ledger in ledgers])
    for part, ledger in zip(found["per_gpu_store"], ledgers, strict=True):
        ledger["staging"] += ledger["cached"]
        assert part == near({purpose: ledger[purpose] for purpose in part})


def test_local(planned, dtype, gpus, optimizer):
    with workers("local", gpus) as stores:
        ledgers = train(stores, dtype, optimizer)
    assert {ledger["place"] for ledger in ledgers} == {"host"}
    assert planned["placements"]["local"]["host_bytes"] == near(sum(x["peak"] for x in ledgers))


def test_distributed(planned, dtype, gpus, optimizer):
    with (
        Server() as first,
        Server() as second,
        job_on(first, second, workers=gpus, devices=["emu:0"], host_sum=True) as stores,
    ):
        ledgers = train(stores, dtype, optimizer)
        served = sum(server.status()["memory"]["peak"] for server in (first, second))
    found = planned["placements"]["distributed"]
    assert found["server_bytes"] == near(served)
    assert found["host_bytes"] == near(sum(ledger["peak"] for ledger in ledgers))
