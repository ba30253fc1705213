"""A store that is nearly full refuses a call, and does not fail in a round that it accepted."""

import re
import threading

import numpy as np
import pytest

import gradkv

MIB = 2**20


@pytest.fixture(autouse=True)
def small_gpus(monkeypatch):
    monkeypatch.setenv("GRADKV_EMU_MEMORY", "4MiB")


def create(gpus=2, type="device", **options):
    return gradkv.create(type, devices=[f"emu:{i}" for i in range(gpus)], **options)


def ones(mib):
    return np.ones(int(mib * MIB) // 4, "float32")


def refusal(call):
    with pytest.raises(gradkv.Error) as caught:
        call()
    assert caught.value.code == "resource_exhausted"
    return caught.value.message


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("call", ["set_optimizer", "push", "empty"])
def test_no_call_takes_the_memory_that_a_round_needs(call, trim):
    w = ones(2.6)  # Three times each GPU's half fits, but not beside a bucket's block.
    with create() as kv:
        kv.init("w", w)
        if trim:
            kv.trim()
        calls = {
            "set_optimizer": lambda: kv.set_optimizer(gradkv.Adam()),
            "push": lambda: kv.push("w", [w, w]),
            "empty": lambda: kv.empty(w.shape),
        }
        refusal(calls[call])
        kv.pushpull("w", [w, w], out=w)
        assert (w == 2).all()


@pytest.mark.parametrize("type", ["device", "local"])
def test_momentum_that_does_not_fit_is_refused_when_it_is_turned_on(type):
    w = ones(1)
    devices = ["emu:0"] if type == "device" else None
    with gradkv.create(type, devices=devices, memory_limit="1.5MiB") as kv:
        kv.init("w", w)
        kv.set_optimizer(gradkv.SGD(lr=0.25))
        refusal(lambda: kv.set_optimizer(gradkv.SGD(lr=0.5, momentum=0.9)))
        kv.pushpull("w", w)
        assert (w == 0.75).all()


def test_trimming_from_another_thread_never_starves_a_round():
    w, g = ones(1.8), ones(1.8)
    with create(memory_limit="1MiB") as kv:
        kv.init("w", w)
        done = threading.Event()

        def trim():
            while not done.is_set():
                kv.trim()

        trimmer = threading.Thread(target=trim)
        trimmer.start()
        try:
            for _ in range(60):
                kv.pushpull("w", [g, g], out=w)
        finally:
            done.set()
            trimmer.join()
        assert (w == 2).all()


def test_a_burst_of_pushes_waits_for_room():
    w = ones(1)
    with create() as kv:
        kv.init("w", w)
        kv.set_optimizer(gradkv.SGD(lr=1))
        for _ in range(50):
            kv.push("w", [w, w])
        assert (kv.pull("w") == -99).all()


@pytest.mark.parametrize("sizes", [[9], [0.06] * 140, [5] + [0.05] * 60], ids=len)
def test_the_advised_numbers_of_gpus_are_enough(sizes):
    keys, values = list(range(len(sizes))), [ones(size) for size in sizes]
    with create() as kv:
        message = refusal(lambda: kv.init(keys, values))
    plain, with_adam = re.search(r"on (\d+) such GPUs \((\d+) with Adam", message).groups()
    for gpus, rule in [(plain, gradkv.SGD()), (with_adam, gradkv.Adam())]:
        with create(int(gpus)) as kv:
            kv.init(keys, values)
            kv.set_optimizer(rule)
            kv.pushpull(keys, values)


def test_auto_does_not_hold_the_host_to_a_limit_that_was_meant_for_gpus():
    w = ones(4)
    with create(type="auto", memory_limit="1MiB") as kv:
        kv.init("w", w)
        kv.pushpull("w", [w, w], out=w)
        assert kv.type == "local"
        assert (w == 2).all()


def test_rows_make_do_with_what_a_full_gpu_has_left():
    with create(gpus=1) as kv:
        kv.init("t", shape=(1000, 1024))
        kv.set_optimizer(gradkv.SGD(lr=1))
        kv.push_rows("t", range(1000), np.ones((1000, 1024), "float32"))
        assert (kv.pull_rows("t", range(1000)) == -1).all()
