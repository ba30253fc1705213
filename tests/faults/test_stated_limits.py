"""Each limit in docs/limits.md is refused at once, by its number.

The conformance suite has those on names, dimensions, tensors and queued calls.
"""

import os

import numpy as np
import pytest

import gradkv
from support.backends import on, on_each_backend
from support.workers import call_all


def refused(code, *phrases, call):
    with pytest.raises(gradkv.Error) as caught:
        call()
    assert caught.value.code == code, str(caught.value)
    for phrase in phrases:
        assert phrase in caught.value.message, caught.value.message


@pytest.fixture
def create(launcher):
    """Makes a lone worker's store in this process, on the launcher's backend."""
    usual = launcher.options | {"rank": 0, "world_size": 1, "job": launcher.job}
    return lambda **options: gradkv.create(**usual | options)


@on_each_backend
def test_limits_of_a_job(create):
    for options, limit in [
        ({"world_size": 1025}, "1024 workers"),
        ({"job": "j" * 257}, "256"),
        ({"name": "é" * 129}, "256"),
        ({"devices": [f"emu:{index}" for index in range(33)]}, "32"),
    ]:
        refused("resource_exhausted", f"limit is {limit}", call=lambda o=options: create(**o))
    create(job="j" * 256, name="é" * 128).close()


@on("distributed")
def test_the_limit_on_servers(launcher, create):
    servers = launcher.options["servers"][:1] * 257
    refused("resource_exhausted", "limit is 256", call=lambda: create(servers=servers))


@on_each_backend
def test_the_limit_on_keys_can_be_reached_but_not_passed(create):
    one = np.ones(1, "float32")
    with create() as kv:
        descriptors = len(os.listdir("/proc/self/fd"))
        kv.init(list(range(65535)), [one] * 65535)
        assert len(os.listdir("/proc/self/fd")) < descriptors + 10
        refused("resource_exhausted", "65536", call=lambda: kv.init(["a", "b"], [one, one]))
        kv.init("a", one)
        refused("resource_exhausted", "65536", call=lambda: kv.init("b", shape=1))
        kv.push("a", 3 * one)
        assert kv.pull("a").tolist() == [3]


@on_each_backend
def test_sizes_are_refused_and_never_wrap(create):
    with create() as kv:
        refused("resource_exhausted", str(2**38), call=lambda: kv.init("w", shape=2**38 + 1))
        for shape in [(2**32, 2**32), (2**62, 4, 1), (2**31, 2**31, 2**2)]:  # Zero, in 64 bits.
            refused("invalid_argument", call=lambda s=shape: kv.init("w", shape=s))
        kv.init("w", shape=(3, 2))
        for row in (-1, 3, 2**32, 2**63 - 1):
            refused("invalid_argument", str(row), call=lambda r=row: kv.pull_rows("w", [r]))


@on("local")
def test_a_push_waits_while_64_mib_of_copies_are_queued(launcher):
    fast, slow = workers = launcher.join(launcher.spawn(2))
    call_all(workers, "init", length=6 << 20)  # 24 MiB.
    for _ in range(3):  # One is open, and two wait behind it.
        fast.call("push")
    fast.send("push")
    fast.expect_blocked()
    slow.call("push")
    fast.result()
    for _ in range(3):
        slow.call("push")
    assert call_all(workers, "pull") == [[8], [8]]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("GRADKV_STALL_WARNING", "0"), ("GRADKV_JOIN_WAIT", "5s"), ("GRADKV_JOIN_WAIT", "nan")],
)
def test_a_time_that_is_no_time_is_refused(launcher, variable, value):
    (worker,) = launcher.spawn(1, variables={variable: value})
    launcher.send_create(worker, 0, 2)
    worker.expect_error("invalid_argument", variable, f'"{value}"', "seconds")
