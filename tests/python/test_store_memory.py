"""What the store holds: one copy of the state, spread evenly, and no more as steps go by."""

import gc
import math
import resource

import numpy as np
import pytest
import torch

import gradkv
from support.errors import raises
from support.threads import on_each_worker

PURPOSES = ["weights", "gradients", "optimizer_state", "staging", "cached"]


def resnet50_shapes():
    def convolution(outputs, inputs, size):
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def host(kv):
    (usage,) = kv.memory()
    assert usage["place"] == "host"
    return usage


def test_the_report_has_the_documented_fields_and_adds_up(kv):
    values = kv.empty(100_000, "float16")
    values[:] = 1
    kv.init("w", values)
    kv.set_optimizer(gradkv.Adam(master_weights=True))
    kv.pushpull("w", values)
    usage = host(kv)
    assert set(usage) == {"place", *PURPOSES, "total", "peak"}
    assert usage["peak"] >= usage["total"] == sum(usage[purpose] for purpose in PURPOSES)
    assert [usage[purpose] for purpose in PURPOSES[:3]] == pytest.approx([6e5, 2e5, 8e5], rel=0.01)


@pytest.mark.parametrize("workers", [2, 3])
def test_resnet50s_state_is_held_once_and_evenly(workers):
    shapes = resnet50_shapes()
    model_bytes = 4 * sum(map(math.prod, shapes))
    assert (len(shapes), model_bytes) == (161, 4 * 25_557_032)

    def body(kv):
        tensors = [kv.empty(shape) for shape in shapes]
        for tensor in tensors:
            tensor.fill(1)
        kv.init(range(161), tensors)
        kv.set_optimizer(gradkv.AdamW())
        kv.pushpull(range(161), tensors)
        return host(kv)

    usages = on_each_worker(workers, body)
    for purpose, copies in [("weights", 1), ("optimizer_state", 2)]:
        held = [usage[purpose] for usage in usages]
        assert copies * model_bytes <= sum(held) <= copies * model_bytes * 1.001
        assert max(held) <= min(held) * 1.02
    # Memory from `empty` is used where it lies.
    assert all(usage["peak"] - usage["total"] < model_bytes / 100 for usage in usages)
    assert all(usage["staging"] + usage["cached"] < model_bytes / 100 for usage in usages)


@pytest.mark.parametrize("way", ["empty", "ordinary", "push then pull"])
def test_a_steady_step_allocates_nothing(way):
    # Past the size up to which malloc keeps freed memory, so a hidden copy would fault again.
    lengths = [10, 5000, 9_000_000]

    def page_faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def body(kv):
        tensors = [kv.empty(n) if way == "empty" else np.empty(n, "float32") for n in lengths]
        for tensor in tensors:
            tensor.fill(1)
        kv.init(lengths, tensors)

        def steps(count):
            for step in range(count):
                kv.set_optimizer(gradkv.RMSProp(lr=0.1 / (step + 1)))
                if way == "push then pull":
                    kv.push(lengths, tensors)
                    kv.pull(lengths, out=tensors)
                else:
                    kv.pushpull(lengths, tensors)
            kv.barrier()
            usage = host(kv)
            return usage["total"], usage["peak"]

        warm, faults = steps(3), page_faults()
        assert steps(5) == warm
        assert page_faults() - faults < 500

    on_each_worker(2, body)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_empty_memory_counts_until_its_last_view_goes(kv, dtype):
    view = torch.from_dlpack(kv.empty(100_000, dtype))[5:10]
    gc.collect()
    assert host(kv)["gradients"] == pytest.approx(100_000 * view.element_size(), rel=0.01)
    del view
    assert host(kv)["gradients"] == 0


@pytest.mark.parametrize("limit", [2**20, "1MiB"])
def test_memory_limit_refuses_what_would_pass_it(limit):
    with gradkv.create("local", memory_limit=limit) as kv:
        with raises("resource_exhausted", "memory_limit", "1.0 MiB"):
            kv.init("w", np.zeros(300_000, "float32"))
        kv.init("w", np.zeros(150_000, "float32"))
        with raises("resource_exhausted", "memory_limit"):
            kv.set_optimizer(gradkv.RMSProp())
        with raises("resource_exhausted", "memory_limit"):
            kv.empty(150_000)
        assert host(kv)["optimizer_state"] == host(kv)["gradients"] == 0


def test_more_than_the_host_has_is_refused(kv):
    with raises("resource_exhausted", "TiB"):
        kv.empty(2**46)
