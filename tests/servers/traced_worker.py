"""What test_tracing.py starts: `traced_worker.py SCENE [ARGUMENT...]`."""

import fcntl
import multiprocessing
import os
import resource
import signal
import sys
import time
import uuid

import numpy as np

import gradkv

STEPS, ELEMENTS, TINY_KEYS = 4, 100_000, 500
ODD_KEY = 'a "key"\\x41\n<é\U0001f600>'


def train(kv, before_step=lambda: None):
    keys = [ODD_KEY, *(f"tiny {i}" for i in range(TINY_KEYS))]
    weights = [np.zeros(ELEMENTS if key == ODD_KEY else 16, np.float32) for key in keys]
    kv.init(keys, weights)
    kv.set_optimizer(gradkv.SGD(lr=1.0))
    for _ in range(STEPS):
        before_step()
        kv.pushpull(keys, [np.ones_like(weight) for weight in weights], out=weights)
    assert all((weight == -STEPS * kv.num_workers).all() for weight in weights)


def straggle(backend, *servers):
    """Three processes that end with os._exit. Rank 1 falls asleep once the others are ready."""
    context = multiprocessing.get_context("fork")
    job, ready = uuid.uuid4().hex, context.Barrier(3)

    def work(rank):
        options = {"devices": [f"emu:{rank}"]} if backend == "device" else {}
        options |= {"servers": list(servers)} if servers else {}
        kv = gradkv.create(backend, rank=rank, world_size=3, job=job, timeout=30, **options)
        train(kv, lambda: (ready.wait(30), time.sleep(0.08 * (rank == 1))))

    ranks = [context.Process(target=work, args=(rank,)) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]


def alone(job="alone"):
    train(gradkv.create("local", job=job))


def two_stores_and_a_child():
    """The child outlives this process, until its standard input ends."""
    for job in ("first", "second"):
        with gradkv.create("local", job=job) as kv:
            train(kv)
    train(gradkv.create("local", job="third"))
    if os.fork() == 0:
        sys.stdin.read()


def killed():
    train(gradkv.create("local"))
    with open(os.environ["GRADKV_TRACE"]) as trace:
        while trace.read().count('"pushpull"') < STEPS:
            time.sleep(0.02)
            trace.seek(0)
    os.kill(os.getpid(), signal.SIGKILL)


def after(mishap):
    """Makes some calls after something has happened to the file."""
    kv = gradkv.create("local")
    kv.init("w", np.zeros(1))
    gradkv.create("local").close()  # Nothing is left to write.
    with open(os.environ["GRADKV_TRACE"], "r+b", buffering=0) as trace:
        end = trace.seek(-2, os.SEEK_END)
        if mishap == "a killed writer":
            trace.write(b',{"ph":"X","cat":"wa')
        elif mishap == "a stopped writer":
            fcntl.lockf(trace, fcntl.LOCK_EX, 1, 0)
        elif mishap == "a full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (end + 100, end + 100))
        elif mishap == "a long run":
            trace.seek((256 << 20) - 100)
            trace.write(b"\n]}")
        for _ in range(STEPS):
            kv.pull("w")
        kv.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
