"""Handles, who keeps what alive, and the GIL."""

import gc
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gradkv
from support.errors import raises
from support.threads import on_each, stores_of

LENGTH = 50_000


def full(value):
    return np.full(LENGTH, value, "float32")


@pytest.fixture
def pair(job):
    with stores_of("local", 2, job=job, timeout=10) as stores:
        on_each(stores, lambda kv: kv.init("w", full(0)))
        yield stores


def test_a_handle_is_done_once_every_rank_has_pushed(pair):
    first, second = pair
    values = full(1)
    handle = first.pushpull("w", values, priority=3, wait=False)
    assert not handle.done()
    second.pushpull("w", full(2))
    handle.wait()
    handle.wait()
    assert handle.done()
    assert (values == 3).all()


def test_queued_handles_each_get_their_own_round(pair):
    first, second = pair
    values = [full(i) for i in range(5)]
    handles = [first.pushpull("w", v, priority=i, wait=False) for i, v in enumerate(values)]
    for i in range(5):
        second.push("w", full(10 * i))
    for i in reversed(range(5)):
        handles[i].wait()
        assert (values[i] == 11 * i).all()


def test_a_handle_raises_the_stores_failure(pair):
    first, second = pair
    handle = first.pushpull("w", full(1), wait=False)
    second.close()
    for _ in range(2):
        with raises("aborted", "rank 1"):
            handle.wait()
    assert handle.done()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_call_keeps_its_tensors_alive_with_no_handle_and_then_lets_go(pair, wrap):
    first, second = pair
    gradient, out = full(1), full(0)
    watched = [weakref.ref(gradient), weakref.ref(out)]
    first.pushpull("w", wrap(gradient), out=wrap(out), wait=False)
    del gradient, out
    gc.collect()
    assert all(ref() is not None for ref in watched)
    second.push("w", full(2))
    assert (first.pull("w") == 3).all()
    first.close()
    assert all(ref() is None for ref in watched)


def test_dropped_handles_do_not_pile_up_their_tensors(kv):
    kv.init("w", full(0))
    watched = []
    for _ in range(200):
        values = full(1)
        watched.append(weakref.ref(values))
        kv.pushpull("w", values, wait=False)
        kv.pull("w")
    assert sum(ref() is not None for ref in watched) < 100


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_finished_and_refused_calls_hold_no_reference(kv, wrap):
    values = full(1)
    before = sys.getrefcount(values)
    kv.init("w", wrap(values))
    kv.push("w", wrap(values))
    kv.pull("w", out=wrap(values))
    kv.pushpull("w", wrap(values))
    kv.pushpull("w", wrap(values), wait=False).wait()
    kv.broadcast("b", wrap(values), out=wrap(values))
    with raises("not_found"):
        kv.pushpull(["w", "nope"], [wrap(values), full(0)], wait=False)
    gc.collect()  # The error's traceback is a cycle that holds the arguments.
    assert sys.getrefcount(values) == before


def test_a_handle_keeps_its_store_open():
    kv = gradkv.create("local")
    kv.init("w", full(0))
    values = [full(1), full(2)]
    handle, watched = kv.pushpull("w", values, wait=False), weakref.ref(kv)
    del kv
    gc.collect()
    assert watched() is not None
    handle.wait()
    assert (values[0] == 3).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_empty_and_pulled_tensors_outlive_the_store(dtype):
    with gradkv.create("local") as kv:
        memory = torch.from_dlpack(kv.empty(LENGTH, dtype)).fill_(2)[1:]
        kv.init("w", memory)
        pulled = torch.from_dlpack(kv.pull("w"))
    del kv
    gc.collect()
    memory += 1
    assert (memory == 3).all()
    assert (pulled == 2).all()


BLOCKING_CALLS = {
    "init": lambda kv: kv.init("new", full(0)),
    "set_optimizer": lambda kv: kv.set_optimizer(gradkv.SGD()),
    "pushpull": lambda kv: kv.pushpull("w", full(1)),
    "pull": lambda kv: (kv.push("w", full(1)), kv.pull("w")),
    "wait": lambda kv: kv.pushpull("w", full(1), wait=False).wait(),
    "broadcast": lambda kv: kv.broadcast("b", full(1)),
    "barrier": lambda kv: kv.barrier(),
    "close": lambda kv: (kv.push("w", full(1)), kv.close()),
}


@pytest.mark.parametrize("call", BLOCKING_CALLS.values(), ids=BLOCKING_CALLS)
def test_a_blocked_call_lets_other_threads_run(pair, call):
    first, second = pair
    with ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(call, second)
        time.sleep(0.05)
        # Had it kept the GIL, this line would run only after its timeout.
        assert not blocked.done()
        call(first)
        blocked.result()
