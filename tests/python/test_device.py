"""The `device` backend through the Python API, on emulated devices."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from test_store_optimizers import MOST_STATE, OPTIONS, label, noise

import gradkv
from support.errors import raises
from support.torch_training import assert_ranks_agree, bits
from support.torch_workers import on_workers, rank, world_size

MIB = 1 << 20
LENGTHS = [1, 7, 33_001]  # Two go whole to an owner, and one is cut with a ragged end.
PURPOSES = ["weights", "gradients", "optimizer_state", "staging", "cached"]


def emulated(count, first=0):
    return [f"emu:{first + index}" for index in range(count)]


def create(devices, backend="device", **options):
    return gradkv.create(backend, devices=emulated(devices), timeout=30, **options)


def floats(size):
    return np.ones(size // 4, np.float32)


def step(kv, size):
    kv.pushpull("w", [floats(size) for _ in kv.memory()])


def train_against_torch(kv, name, options, dtype=torch.float32):
    """Returns one device's weights, once all of this worker's are seen to hold the same bits."""
    devices, keys = len(kv.memory()), list(range(len(LENGTHS)))
    expected = [noise(0, length, dtype).float() for length in LENGTHS]
    reference = getattr(torch.optim, name)(expected, **options)
    kv.init(keys, [weights.to(dtype) for weights in expected])
    kv.set_optimizer(getattr(gradkv, name)(**options, master_weights=True))
    outs = [[torch.empty(length, dtype=dtype) for _ in range(devices)] for length in LENGTHS]
    for number in range(3):
        mine = []
        for weights in expected:
            # Sixteenths sum exactly, so the ring's order cannot matter.
            seeds = range(100 * number, 100 * number + devices * kv.num_workers)
            everyone = [(noise(seed + 1, len(weights), dtype) * 16).round() / 16 for seed in seeds]
            weights.grad = sum(gradient.float() for gradient in everyone)
            mine.append(everyone[kv.rank * devices :][:devices])
        kv.pushpull(keys, mine, out=outs)
        reference.step()
    for copies, weights in zip(outs, expected, strict=True):
        rtol = 1e-5 + torch.finfo(dtype).eps / 2
        torch.testing.assert_close(copies[0].float(), weights, rtol=rtol, atol=2e-6)
        assert len(set(bits(copies))) == 1
    return [copies[0] for copies in outs]


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=label)
def test_rules_match_torch(name, options, devices):
    with create(devices) as kv:
        train_against_torch(kv, name, options)


@pytest.mark.parametrize("devices", [8, 16])
def test_many_devices_match_torch(devices):
    with create(devices) as kv:
        train_against_torch(kv, "RMSprop", {})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), MOST_STATE, ids=label)
def test_sixteen_bit_keys_match_torch(name, options, dtype):
    with create(3) as kv:
        train_against_torch(kv, name, options, dtype)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("name", "options"), MOST_STATE, ids=label)
@on_workers(2, 3)
def test_rules_match_torch_across_processes(name, options, devices):
    with gradkv.create("device", devices=emulated(devices, rank() * devices), timeout=30) as kv:
        assert_ranks_agree(train_against_torch(kv, name, options))


# https://github.com/apache/mxnet/issues/8861
def test_one_huge_key_among_small_ones_leaves_no_heavy_device():
    sizes = [8 * MIB] + [400 * (index + 1) for index in range(40)]
    keys = list(range(len(sizes)))
    with create(8) as kv:
        kv.init(keys, [floats(size) for size in sizes])
        kv.set_optimizer(gradkv.RMSProp())
        kv.pushpull(keys, [[floats(size) for _ in range(8)] for size in sizes])
        memory = kv.memory()
    assert [usage["place"] for usage in memory] == emulated(8)
    for purpose in ("weights", "optimizer_state"):
        assert sum(usage[purpose] for usage in memory) == sum(sizes)
    for usage in memory:
        assert usage["total"] == sum(usage[purpose] for purpose in PURPOSES)
    peaks = [usage["peak"] for usage in memory]
    assert max(peaks) <= 1.02 * min(peaks)


def test_the_report_names_the_heavy_device():
    with create(3) as kv:
        held = [kv.empty(n * MIB, "uint8", device=f"emu:{i}") for i, n in enumerate([1, 3, 1])]
        header, *rows, ratio, note = kv.memory_report().splitlines()
    assert header.split() == ["rank", "place", *PURPOSES, "total", "peak"]
    for row, place, tensor in zip(rows, emulated(3), held, strict=True):
        assert re.match(rf" *0 +{place} +0 B +{len(tensor) // MIB}(\.0+)? MiB ", row), row
    assert ratio.startswith("imbalance ratio 3.00: the peak on emu:1")
    assert "emulated" in note


@on_workers(2)
def test_one_rank_alone_reports_on_all():
    with gradkv.create("device", devices=[f"emu:{rank()}"], timeout=30) as kv:
        kv.init("w", floats(2 * MIB))
        if rank() == 1:
            rows = re.findall(r"^ *(\d) +(emu:\d) +1(?:\.0+)? MiB ", kv.memory_report(), re.M)
            assert rows == [(str(index), f"emu:{index}") for index in range(world_size())]
        kv.barrier()


def test_trim_frees_the_cache_and_reset_peak_forgets_it():
    with create(2) as kv:
        kv.init("w", floats(MIB))
        step(kv, MIB)
        before = kv.memory()
        assert kv.trim() == sum(usage["cached"] for usage in before) > 0
        assert kv.trim() == 0
        for old, new in zip(before, kv.memory(), strict=True):
            assert new == old | {"cached": 0, "total": MIB // 2}
        kv.reset_peak()
        assert [usage["peak"] for usage in kv.memory()] == [MIB // 2] * 2
        step(kv, MIB)
        assert_array_equal(kv.pull("w"), 2 * floats(MIB))


def test_empty_takes_memory_on_the_device_that_is_named():
    with create(2) as kv:
        first, second = kv.empty(100), kv.empty(100, device="emu:1")
        assert [usage["gradients"] for usage in kv.memory()] == [400, 400]
        first[:], second[:] = 1, 2
        kv.init("w", first)
        kv.pushpull("w", [first, second])
        assert_array_equal([first, second], 3)
        del second
        assert [usage["gradients"] for usage in kv.memory()] == [400, 0]
        with raises("invalid_argument", "emu:2", "emu:0 or emu:1"):
            kv.empty(100, device="emu:2")


@pytest.fixture(params=["memory_limit", "GRADKV_EMU_MEMORY"])
def small(request, monkeypatch):
    """Makes stores that have 4 MiB on each device, in one way or the other."""
    if request.param == "memory_limit":
        return lambda *arguments: create(*arguments, memory_limit="4MiB")
    monkeypatch.setenv("GRADKV_EMU_MEMORY", "4MiB")
    return create


def test_a_key_that_does_not_fit_is_refused_with_advice_that_holds(small):
    with small(2) as kv:
        with raises("resource_exhausted", "emu:0", "asked for 5", "on 3 such GPUs", '"local"'):
            kv.init("w", floats(10 * MIB))
        kv.init("w", floats(MIB))
        step(kv, MIB)
        assert_array_equal(kv.pull("w"), 2 * floats(MIB))
    with small(3) as kv:
        kv.init("w", floats(10 * MIB))
        step(kv, 10 * MIB)
        assert_array_equal(kv.pull("w"), 3 * floats(10 * MIB))
        assert max(usage["peak"] for usage in kv.memory()) <= 4 * MIB


def test_a_rule_that_does_not_fit_is_refused_and_the_old_one_kept(small):
    with small(2) as kv:
        kv.init("w", floats(3 * MIB))
        kv.set_optimizer(gradkv.SGD(lr=1))
        with raises("resource_exhausted", "out of memory on emu:0", "need 9"):
            kv.set_optimizer(gradkv.Adam(), reset=True)
        step(kv, 3 * MIB)
        assert_array_equal(kv.pull("w"), -floats(3 * MIB))


def test_a_bad_capacity_is_named(monkeypatch):
    monkeypatch.setenv("GRADKV_EMU_MEMORY", "plenty")
    with raises("invalid_argument", "GRADKV_EMU_MEMORY", "plenty"):
        create(1)


@pytest.mark.parametrize("backend", ["device", "local", "auto"])
@pytest.mark.parametrize(
    ("devices", "phrase"),
    [
        ([], "empty"),
        (["gpu:0"], '"gpu:0"'),
        (["emu:-1"], '"emu:-1"'),
        (["emu:"], '"emu:"'),
        ([torch.device("cpu")], 'Name each as "cuda:0"'),
        (["emu:1", "emu:1"], "twice"),
        ([0, torch.device("cuda:0")], "twice"),
        (["emu:0", "cuda:1"], "both real and emulated"),
        (2, "a list"),
    ],
    ids=str,
)
def test_a_bad_list_of_devices_is_refused(backend, devices, phrase):
    with raises("invalid_argument", "devices", phrase):
        gradkv.create(backend, devices=devices)


def test_more_gradients_than_devices_are_refused():
    with create(2) as kv:
        kv.init("w", floats(4))
        with raises("invalid_argument", "3 gradients", "2 devices"):
            kv.push("w", [floats(4)] * 3)


@pytest.mark.parametrize(
    ("spelling", "backend"),
    [
        ("nccl", "device"),
        ("NCCL", "device"),
        ("local_allreduce_device", "device"),
        ("local_allreduce_cpu", "local"),
        ("local_update_cpu", "local"),
    ],
)
def test_mxnets_spellings(spelling, backend):
    with create(2, spelling) as kv:
        kv.init("w", floats(4))
        kv.push("w", [floats(4), floats(4)])
        assert (kv.type, kv.pull("w").tolist()) == (backend, [2])


def test_an_absent_gpu_says_why():
    with pytest.raises(gradkv.Error, match=r"without CUDA|NVIDIA driver|no cuda:999") as caught:
        gradkv.create("device", devices=["cuda:999"])
    assert caught.value.code == "unavailable"
    with raises("unavailable", "no emu:5000"):
        gradkv.create("device", devices=["emu:5000"])


def choices(capfd):
    return re.findall(r"auto chose (.*)", capfd.readouterr().err)


@pytest.mark.parametrize(("mebibytes", "backend"), [(1, "device"), (4, "local")])
def test_auto_uses_the_devices_if_the_shards_fit(mebibytes, backend, monkeypatch, capfd):
    monkeypatch.setenv("GRADKV_EMU_MEMORY", "4MiB")
    with create(2, "auto") as kv:
        kv.init("w", floats(mebibytes * MIB))
        kv.init("later", floats(4))
        kv.set_optimizer(gradkv.Adam(lr=0.25))
        step(kv, mebibytes * MIB)
        np.testing.assert_allclose(kv.pull("w"), 0.75, rtol=1e-6)
        assert kv.type == backend
    (line,) = choices(capfd)
    assert re.match(rf'"{backend}": .*2 GPUs.*need .* free.*\(emulated\)', line), line


def test_auto_never_chooses_emulated_devices_unasked(capfd):
    with gradkv.create("auto") as kv:
        kv.init("w", floats(4))
        assert (kv.type, kv.memory()[0]["place"]) == ("local", "host")
    (line,) = choices(capfd)
    assert re.match(r'"local": (there is no GPU|the tensors are on the host)', line), line


PEER = """
import signal, sys
import gradkv, numpy
signal.alarm(60)
kv = gradkv.create("device", rank=1, world_size=2, job=sys.argv[1], devices=["emu:1"])
kv.init("w", numpy.ones(1 << 18, "float32"))
while True:
    kv.pushpull("w", numpy.ones(1 << 18, "float32"))
"""


@pytest.mark.parametrize("wait", [True, False])
def test_a_killed_worker_is_named_within_two_seconds(job, wait):
    def exchange():
        total = floats(MIB)
        if handle := kv.pushpull("w", total, wait=wait):
            handle.wait()
        assert (total == 2).all()

    def exchange_twice():
        exchange()  # The peer may have done its part of one more round.
        exchange()

    with subprocess.Popen([sys.executable, "-c", PEER, job]) as peer:
        try:
            with create(1, rank=0, world_size=2, job=job) as kv:
                kv.init("w", floats(MIB))
                exchange_twice()
                peer.kill()
                start = time.monotonic()
                with raises("unavailable", "rank 1"):
                    exchange_twice()
                assert time.monotonic() - start < 2
        finally:
            peer.kill()
