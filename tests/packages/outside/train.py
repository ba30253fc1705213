"""Usage: train.py SERVER. Trains on two workers with NumPy alone, and resumes half way."""

import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import gradkv

TARGETS = np.array([[1, 2, 3], [3, -2, 5]], np.float32)  # By rank.


def work(backend, options, folder, rank):
    with gradkv.create(backend, rank=rank, world_size=2, timeout=120, **options) as kv:
        weights = np.zeros(3, np.float32)
        kv.init("w", weights)
        kv.set_optimizer(gradkv.SGD(lr=0.1, momentum=0.5))
        try:
            first = kv.load(folder)["step"]
        except gradkv.Error as error:
            if error.code != "not_found":
                raise
            first = 0
        kv.pull("w", out=weights)
        for _ in range(3):
            kv.pushpull("w", weights - TARGETS[rank], out=weights)
        kv.save(folder, {"step": first + 3})
        return first, weights


expected, velocity = np.zeros(3), np.zeros(3)
for _ in range(6):
    velocity = 0.5 * velocity + (expected - TARGETS).sum(axis=0)
    expected = expected - 0.1 * velocity

for backend, options in ("local", {}), ("distributed", {"servers": sys.argv[1]}):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as ranks:
        for _ in range(2):
            job = {"job": uuid.uuid4().hex}
            results = list(ranks.map(partial(work, backend, options | job, folder), range(2)))
        for first, weights in results:
            assert first == 3
            np.testing.assert_allclose(weights, expected, rtol=1e-5, atol=1e-6)
print(gradkv.__file__)
