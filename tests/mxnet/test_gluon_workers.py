"""Several worker processes, and servers."""

import sys
import uuid

import gluon_worker
import mxnet as mx
import numpy as np
import pytest
from gluon_support import Job, assert_close

from support.errors import raises
from support.processes import Child
from support.servers import Server


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running.address


def test_two_workers_end_where_one_does_with_all_their_contexts(server, tmp_path):
    command = [sys.executable, gluon_worker.__file__, tmp_path, server]
    job = {"DMLC_NUM_WORKER": "2", "GRADKV_JOB": uuid.uuid4().hex}
    streams = {"stdin": None, "stdout": None}
    workers = [Child(*command, env=job | {"DMLC_RANK": rank}, **streams).process for rank in "01"]
    assert [worker.wait() for worker in workers] == [0, 0]
    for number, (_, optimizer, table, on_store) in enumerate(gluon_worker.CASES):
        first, second = (np.load(tmp_path / f"{number}-{rank}.npy") for rank in "01")
        theirs = Job("local", optimizer, table, update_on_kvstore=on_store).train(range(4))
        assert_close(first, second, 0)
        assert_close(first, theirs.weights())


def test_async_with_one_worker_is_sync(create, server):
    kv = create("dist", mode="async", servers=server)
    assert kv.type == "dist_async"
    ours, theirs = (Job(each, "adam-eager", "dense").train(range(4)) for each in (kv, "local"))
    assert_close(ours.weights(), theirs.weights())
    with raises("unimplemented", "dist_sync"):
        kv.set_optimizer(mx.optimizer.Ftrl())


def test_two_bit_compression_keeps_the_residual(create, server):
    kv = create("dist_sync", servers=server)
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.75})
    kv.init(0, mx.nd.zeros(50))
    residual, out = np.zeros(50), mx.nd.empty(50)
    for step in range(4):
        gradient = np.random.default_rng(step).integers(-8, 9, 50) / 8
        kv.pushpull(0, mx.nd.array(gradient), out)
        residual += gradient
        sent = 0.75 * np.sign(residual) * (abs(residual) >= 0.75)
        residual -= sent
        assert_close(out.asnumpy(), sent, 0)
