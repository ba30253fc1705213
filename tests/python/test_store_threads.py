"""Stores that threads share, in processes that multiprocessing started."""

import functools
import io
import multiprocessing
import threading
import time
import uuid

import numpy as np
import pytest
from tqdm import tqdm

import gradkv


def push_from_a_thread_that_outlives_the_target(rank, job, results):
    kv = gradkv.create("local", rank=rank, world_size=2, job=job, timeout=20)
    kv.init("w", np.zeros(2))

    def exchange():
        time.sleep(0.2)
        kv.push("w", np.ones(2))
        results.put(kv.pull("w").tolist())

    threading.Thread(target=exchange).start()


def wait_in_one_thread_and_push_late_in_another(rank, job, results):
    kv = gradkv.create("local", rank=rank, world_size=2, job=job, timeout=20)
    a, b = np.ones(1), np.ones(1)
    kv.init(["a", "b"], [a, b])
    if rank == 0:
        waiter = threading.Thread(target=kv.pushpull("a", a, wait=False).wait)
        waiter.start()
        time.sleep(1.5)  # Longer than the store takes to call a deadlock.
        kv.pushpull("b", b)
        waiter.join()
    else:
        kv.pushpull("b", b)
        kv.pushpull("a", a)
    results.put([a[0], b[0]])


def push_from_a_thread_whose_first_call_is_late(rank, job, results):
    kv = gradkv.create("local", rank=rank, world_size=2, job=job, timeout=20)
    arrays = {"a": np.ones(1), "b": np.ones(1)}
    kv.init(list(arrays), list(arrays.values()))
    first, late = "ab" if rank else "ba"
    timer = threading.Timer(2, kv.pushpull, (late, arrays[late]))
    timer.daemon = True
    timer.start()
    kv.pushpull(first, arrays[first])
    timer.join()
    results.put([each[0] for each in arrays.values()])


def wait_in_a_thread_during_a_long_backward_pass(rank, job, results):
    import torch

    kv = gradkv.create("local", rank=rank, world_size=2, job=job, timeout=20)
    a, b = np.ones(1), np.ones(1)
    kv.init(["a", "b"], [a, b])
    large = torch.ones(400, 400, requires_grad=True)
    loss = functools.reduce(torch.matmul, [large / 400] * 20).sum()
    waiter = threading.Thread(target=kv.pushpull, args=("a", a))
    if rank == 0:
        waiter.start()
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            loss.backward(retain_graph=True)
    kv.pushpull("b", b)
    waiter.join() if rank == 0 else waiter.run()
    results.put([a[0], b[0]])


def deadlock_beside_a_progress_bar_and_a_queue(rank, job, results):
    kv = gradkv.create("local", rank=rank, world_size=2, job=job, timeout=20)
    kv.init(["a", "b"], [np.ones(1), np.ones(1)])
    (feeder := multiprocessing.Queue()).put(0)
    with tqdm(file=io.StringIO()):
        assert threading.active_count() == 3
        with pytest.raises(gradkv.Error, match="deadlock"):
            kv.pushpull("ab"[rank], np.ones(1))
    feeder.get()
    results.put([2, 2])


@pytest.mark.parametrize(
    "target",
    [
        push_from_a_thread_that_outlives_the_target,
        wait_in_one_thread_and_push_late_in_another,
        push_from_a_thread_whose_first_call_is_late,
        wait_in_a_thread_during_a_long_backward_pass,
        deadlock_beside_a_progress_bar_and_a_queue,
    ],
)
def test_only_a_thread_that_may_call_keeps_a_wait_from_being_a_deadlock(target):
    context = multiprocessing.get_context("spawn")
    results, job = context.Manager().Queue(), uuid.uuid4().hex
    workers = [context.Process(target=target, args=(rank, job, results)) for rank in range(2)]
    for worker in workers:
        worker.start()
    try:
        assert [results.get(timeout=30) for _ in workers] == [[2, 2], [2, 2]]
    finally:
        for worker in workers:
            worker.join(30)
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize("key", [np.array("w"), bytearray(b"w")], ids=["array", "bytearray"])
def test_something_that_only_looks_like_a_list_of_keys_is_refused(key):
    with gradkv.create("local") as kv, pytest.raises(gradkv.Error, match="a str or an int"):
        kv.pull(key)
