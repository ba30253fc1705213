"""v1/ was saved by the first release that could save, and every later one must open it.

It holds PARTS after three steps. Never make it again: a new format gets a folder beside it.
"""

from pathlib import Path

import numpy as np
import zoo
from checkpoint_support import Job, on_each_backend, shares
from zoo import OTHER_DTYPES, Part

FOLDER = Path(__file__).with_name("v1")
METADATA = {"step": 3, "note": "naïve"}
PARTS = [
    Part("sgd", "SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    Part("unpushed", "SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}, steps=range(3, 6)),
    Part("rmsprop", "RMSprop", {"lr": 0.1, "alpha": 0.8, "momentum": 0.7, "centered": True}),
    Part(
        "table", "Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 2.0}, (9, 2), rows=True
    ),
    Part("float16", "Adam", {"betas": (0.9, 0.5), "amsgrad": True}, dtype="float16", master=True),
    Part("bfloat16", "AdamW", {"lr": 0.1}, dtype="bfloat16", master=True, steps=range(0, 6, 2)),
    Part("__metadata__", shape=()),
    Part("empty", shape=(0, 2)),
    *(Part(dtype, shape=(3,), dtype=dtype) for dtype in OTHER_DTYPES),
]


@on_each_backend
def test_version_1_opens_and_training_goes_on(placement, servers):
    with Job(placement, servers) as job:
        assert job.load(FOLDER) == METADATA
        zoo.expect_as_torch(job.each(zoo.arrays, PARTS)[-1], 3, PARTS)
        job.each(zoo.train, range(3, 6), PARTS)
        zoo.expect_as_torch(job.each(zoo.arrays, PARTS)[-1], 6, PARTS)


@on_each_backend
def test_version_1_keeps_its_rule_for_later_keys(placement, servers):
    """That is SGD(lr=2, clip_gradient=0.25)."""

    def body(kv):
        kv.load(FOLDER)
        kv.init("later", np.zeros(2, np.float32))
        kv.push("later", shares(kv, np.array([0.125, 3], np.float32)))
        return kv.pull("later").tolist()

    with Job(placement, servers) as job:
        assert job.agreed(body) == [-0.25, -0.5]
