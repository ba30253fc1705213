"""Keys past 2^31 elements and 4 GiB, on each backend. Each test takes up to 9 GiB."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

import gradkv
from support.backends import options_of
from support.servers import Server

NEEDED = 10 << 30


@pytest.fixture(params=["local", "device", "distributed"])
def kv(request):
    """One worker with one owner, whose offsets are the largest."""
    available = int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    if available < NEEDED:
        pytest.skip("it needs 10 GiB of free memory")
    with contextlib.ExitStack() as stack:
        options = options_of(request.param, lambda: [stack.enter_context(Server())])
        yield stack.enter_context(gradkv.create(**options))


def test_rows_past_4_gib_and_2_to_the_31_elements(kv):
    width = 1000
    count = 2**31 // width + 500
    kv.init("table", shape=(count, width), dtype="float16", initializer=gradkv.Constant(8))
    kv.set_optimizer(gradkv.SGD(lr=1))
    astride = 2**31 // width  # Byte 2^32 is in this row, and byte 2^31 in the one half as far.
    pushed = np.array([count - 1, astride + 1, astride, astride // 2])
    rows = np.random.default_rng(1).integers(1, 100, (len(pushed), width)).astype("float16")
    kv.push_rows("table", pushed, rows)
    np.testing.assert_array_equal(kv.pull_rows("table", pushed), 8 - rows)

    # An offset that wrapped would land in the first rows.
    untouched = np.r_[0:600, astride - 1, astride + 2 : count - 1]
    assert (kv.pull_rows("table", untouched) == 8).all()


# https://github.com/pytorch/pytorch/issues/91030
# https://github.com/bytedance/byteps/pull/302
def test_a_dense_round_past_2_to_the_31_elements(kv):
    length = 2**31 + 2**20 + 3
    period = np.random.default_rng(1).integers(0, 256, 1_000_003, "uint8")  # A prime length.
    value = np.resize(period, length)

    def is_repeated(expected):
        pieces = (value[start : start + period.size] for start in range(0, length, period.size))
        return all(np.array_equal(piece, expected[: piece.size]) for piece in pieces)

    kv.init("huge", value)
    value.fill(0)
    kv.pull("huge", out=value)
    assert is_repeated(period)
    np.invert(value, out=value)
    kv.pushpull("huge", value)
    assert is_repeated(~period)
    value.fill(0)
    kv.pull("huge", out=value)
    assert is_repeated(~period)
