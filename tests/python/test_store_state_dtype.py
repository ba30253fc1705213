"""State in bf16 and in 8 bits, against NumPy and against itself on other backends."""

import uuid
from contextlib import ExitStack

import numpy as np
import pytest

import gradkv
from support.servers import Server, addresses
from support.threads import on_each

NARROW = ["bf16", "8bit"]
FRACTION_BITS = {"bf16": 7, "8bit": 3}
SHAPE = (20_011, 7)  # Rows lie across blocks, and the key across chunks and owners.


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield addresses([first, second])


def read(kv, array, shape=SHAPE):
    kv._read("w", array, out := np.empty(shape, np.float32))
    return out


def noise(seed, shape=SHAPE):
    """Neighbours differ by many orders of magnitude."""
    random = np.random.default_rng(seed)
    return (random.normal(size=shape) * 10.0 ** random.integers(-2, 2, shape)).astype(np.float32)


def start(kv, rule, shape=SHAPE):
    kv.init("w", noise(99, shape))
    kv.set_optimizer(rule)


def neighbours(exact, dtype):
    """The numbers of that many bits just below and above each magnitude."""
    step = 2.0 ** (np.floor(np.log2(np.abs(exact))) - FRACTION_BITS[dtype])
    return np.floor(np.abs(exact) / step - 1e-3) * step, np.ceil(np.abs(exact) / step + 1e-3) * step


def largest_of_block(values):
    padded = np.pad(np.abs(values).ravel(), (0, -values.size % 64)).reshape(-1, 64)
    return padded.max(1).repeat(64)[: values.size].reshape(values.shape)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_step_is_adams_from_the_stored_state_and_then_rounds_it(kv, dtype):
    start(kv, gradkv.Adam(lr=0.1, state_dtype=dtype))
    for step in range(1, 4):
        weights, mean, squares = (
            read(kv, a).astype(float) for a in ("value", "momentum", "squares")
        )
        kv.push("w", gradient := noise(step))
        mean += 0.1 * (gradient - mean)
        squares += 0.001 * (np.square(gradient, dtype=float) - squares)
        weights -= 0.1 * mean / (1 - 0.9**step) / (np.sqrt(squares / (1 - 0.999**step)) + 1e-8)
        np.testing.assert_allclose(kv.pull("w"), weights, rtol=1e-5, atol=1e-6)

        for array, exact, binades in [("momentum", mean, 15), ("squares", squares, 31)]:
            stored, (low, high) = read(kv, array), neighbours(exact, dtype)
            usual = np.abs(exact) > largest_of_block(exact) * 2.0**-binades
            assert ((low <= np.abs(stored)) & (np.abs(stored) <= high))[usual].mean() > 0.9999
            assert not (stored.view(np.uint32) << (9 + FRACTION_BITS[dtype])).any()
            assert (stored * exact >= 0)[usual].all()
        assert (read(kv, "squares") > 0).all(), "an update would divide by it"


@pytest.mark.parametrize("dtype", NARROW)
def test_changes_below_the_last_bit_add_up(kv, dtype):
    start(kv, gradkv.Adam(state_dtype=dtype), shape := (4096,))
    for _ in range(1500):
        kv.push("w", np.ones(shape, np.float32))
    assert read(kv, "squares", shape).mean() == pytest.approx(1 - 0.999**1500, rel=0.01)


@pytest.mark.parametrize(("dtype", "most"), [("bf16", 4.01), ("8bit", 2.07)])
def test_the_ledger_has_the_bytes_and_a_reset_changes_them(kv, dtype, most):
    start(kv, gradkv.AdamW())
    with pytest.raises(gradkv.Error, match="reset"):
        kv.set_optimizer(gradkv.AdamW(state_dtype=dtype))
    kv.set_optimizer(gradkv.AdamW(state_dtype=dtype), reset=True)
    kv.push("w", noise(0))
    assert most - 0.02 < kv.memory()[0]["optimizer_state"] / np.prod(SHAPE) < most


def on_job(backend, workers, servers, work):
    job = {"job": uuid.uuid4().hex, "world_size": workers, "timeout": 60}

    def run(rank):
        options = {"device": {"devices": [f"emu:{rank}"]}, "distributed": {"servers": servers}}
        with gradkv.create(backend, rank=rank, **job, **options.get(backend, {})) as kv:
            return work(kv)

    return on_each(range(workers), run)[0]


def train(kv, steps):
    """Rank 0 brings all gradients, so the sums are the same. Even steps touch only some rows."""
    for step in steps:
        gradient = noise(step) * (kv.rank == 0)
        if step % 2:
            kv.pushpull("w", gradient)
        else:
            ids = np.arange(step, SHAPE[0], 501).repeat(2) + np.tile([0, 1], 40)
            kv.push_rows("w", ids, gradient[ids])
    return [kv.pull("w"), read(kv, "squares"), read(kv, "momentum")]


RULES = {
    "AdamW": lambda dtype: gradkv.AdamW(state_dtype=dtype),
    "SGD": lambda dtype: gradkv.SGD(momentum=0.9, state_dtype=dtype),
    "AdaGrad": lambda dtype: gradkv.AdaGrad(initial_accumulator_value=0.1, state_dtype=dtype),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", NARROW)
def test_any_backend_and_number_of_workers_repeats_and_resumes_a_run(
    dtype, rule, servers, tmp_path
):
    def whole(kv):
        start(kv, RULES[rule](dtype))
        train(kv, range(2))
        kv.save(tmp_path)
        return train(kv, range(2, 4))

    def resumed(kv):
        kv.load(tmp_path)
        return train(kv, range(2, 4))

    expected = on_job("local", 1, servers, whole)
    for backend, workers in [("local", 3), ("device", 3), ("distributed", 2)]:
        for work in (resumed, whole):
            np.testing.assert_array_equal(
                on_job(backend, workers, servers, work), expected, backend
            )


@pytest.mark.parametrize(
    ("saved", "loaded"), [("fp32", "8bit"), ("8bit", "bf16"), ("bf16", "fp32")]
)
def test_a_checkpoint_loads_under_the_programs_state_dtype(saved, loaded, tmp_path):
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(gradkv.create("local", job=uuid.uuid4().hex)) for _ in "12"
        )
        start(first, gradkv.AdamW(state_dtype=saved))
        first.push("w", 1 + np.abs(noise(0)))
        first.save(tmp_path)
        start(second, gradkv.AdamW(state_dtype=loaded))
        held = second.memory()[0]["optimizer_state"]
        second.load(tmp_path)
        assert second.memory()[0]["optimizer_state"] == held
        for array in ("momentum", "squares"):
            half_a_step = 2.0**-4 * (loaded == "8bit")
            np.testing.assert_allclose(read(second, array), read(first, array), rtol=half_a_step)


@pytest.mark.parametrize("dtype", NARROW)
def test_nan_and_infinity_stay_what_they_are_and_in_their_block(kv, dtype):
    start(kv, gradkv.SGD(momentum=0.9, state_dtype=dtype), shape := (192,))
    gradient = np.ones(shape, np.float32)
    gradient[[3, 70]] = np.nan, -np.inf
    kv.push("w", gradient)
    stored = read(kv, "momentum", shape)
    np.testing.assert_array_equal(
        stored[[3, 70, *range(128, 192)]], gradient[[3, 70, *range(128, 192)]]
    )


def test_what_cannot_be_narrow_is_refused():
    with pytest.raises(gradkv.Error, match="fp32, bf16 or 8bit"):
        gradkv.Adam(state_dtype="fp16")
    with pytest.raises(gradkv.Error, match="centered"):
        gradkv.RMSProp(centered=True, state_dtype="bf16")
