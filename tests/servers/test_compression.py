"""Compression on real servers, against a NumPy model of what the docs say travels."""

import contextlib
import uuid

import numpy as np
import pytest

import gradkv
from support.servers import Server, job_of
from support.threads import job_on, on_each

THRESHOLD = np.float32(0.3)
KINDS = {"fp16": "fp16", "bf16": "bf16", "2bit": {"type": "2bit", "threshold": 0.3}}
LENGTH = 140_003  # Three chunks on each server, and no multiple of a vector.
LR = 0.25

each_kind = pytest.mark.parametrize("kind", KINDS)
each_narrow_kind = pytest.mark.parametrize("kind", ["fp16", "bf16"])


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield first, second


@pytest.fixture
def start(servers):
    """Makes a job whose one key, "w", has SGD."""
    with contextlib.ExitStack() as stack:

        def start(kind, value, workers=1, rule=None, **options):
            job = job_on(*servers, workers=workers, compression=KINDS.get(kind), **options)
            stores = stack.enter_context(job)
            on_each(stores, lambda kv: kv._native.init("w", value, holds_average=True))
            on_each(stores, lambda kv: kv.set_optimizer(rule or gradkv.SGD(lr=LR)))
            return stores

        yield start


def noise(seed, length=LENGTH):
    return np.random.default_rng(seed).normal(0, 0.3, length).astype("float32")


def rounded(kind, values):
    """What answers a push."""
    if kind == "fp16":
        return values.astype("float16").astype("float32")
    if kind == "bf16":
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.rint(fraction * 256) / 256, exponent)
    return values


class Sender:
    """What a server makes of one source's gradients."""

    def __init__(self, kind):
        self.kind, self.residual = kind, np.float32(0)

    def __call__(self, gradient):
        if self.kind != "2bit":
            return rounded(self.kind, gradient)
        owed = self.residual + gradient
        sent = np.where(abs(owed) >= THRESHOLD, np.sign(owed) * THRESHOLD, np.float32(0))
        self.residual = owed - sent
        return sent


def pushpull(kv, gradient, key="w"):
    out = np.empty_like(gradient)
    kv.pushpull(key, gradient, out=out)
    return out


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert np.array_equal(actual, expected)


@each_kind
@pytest.mark.parametrize("host_sum", [False, True], ids=["alone", "by host"])
@pytest.mark.parametrize("length", [0, 5, LENGTH])
def test_rounds_give_the_models_bits_on_every_worker(start, kind, host_sum, length):
    weights = noise(99, length)
    stores = start(kind, weights, workers=3, host_sum=host_sum)
    senders = [Sender(kind) for _ in stores]
    for step in range(3):
        a, b, c = gradients = [noise([step, rank], length) for rank in range(3)]
        sent = [a + b + c] if host_sum else gradients
        weights = weights - LR * sum(send(g) for send, g in zip(senders, sent, strict=False))
        for out in on_each(stores, lambda kv, given=gradients: pushpull(kv, given[kv.rank])):
            assert_same(out, rounded(kind, weights))
    assert_same(stores[1].pull("w"), weights)


@each_kind
def test_a_workers_devices_are_summed_first_and_a_sum_key_is_compressed_too(start, kind):
    (kv,) = start(kind, noise(0), rule=gradkv.Sum())
    send, a, b = Sender(kind), noise(1), noise(2)
    kv.push("w", [a, b])
    assert_same(kv.pull("w"), send(a + b))
    expected = send(a + b)
    kv.pushpull("w", [a, b], out=[a, b])
    assert_same(a, expected)
    assert_same(b, expected)


@each_kind
def test_async_applies_each_workers_compressed_push(start, kind):
    weights = noise(0)
    stores = start(kind, weights, workers=2, mode="async")
    senders = [Sender(kind), Sender(kind)]
    for step, rank in enumerate([0, 0, 1, 0, 1], 1):
        weights = weights - LR * senders[rank](noise(step))
        assert_same(pushpull(stores[rank], noise(step)), rounded(kind, weights))
    assert_same(stores[0].pull("w"), weights)


@each_kind
def test_other_dtypes_and_rows_stay_exact(start, kind):
    stores = start(kind, noise(0), workers=2)
    for dtype in ("float64", "int32", "float16"):
        value = (noise(1) * 10_000).astype(dtype)

        def add(kv, value=value, dtype=dtype):
            kv.init(dtype, value)
            kv.set_optimizer(gradkv.Sum(), keys=dtype, reset=True)
            return pushpull(kv, value, dtype)

        assert_same(on_each(stores, add)[1], value + value)

    ids, rows = np.arange(100), noise(2, 100)
    for kv in stores:
        kv.push_rows("w", ids, rows)
    assert_same(stores[0].pull_rows("w", ids), noise(0)[ids] - LR * (rows + rows))


@pytest.mark.parametrize(
    ("kind", "dtype", "up", "down"),
    [
        (None, "float32", 4, 4),
        ("fp16", "float32", 2, 2),
        ("bf16", "float32", 2, 2),
        ("2bit", "float32", 1 / 4, 4),
        ("bf16", "float16", 2, 2),
        ("2bit", "float16", 4, 2),
    ],
)
def test_the_bytes_of_a_hosts_training_steps(servers, start, kind, dtype, up, down):
    """Weights that were taken for edited would travel too."""
    job, steps, value = uuid.uuid4().hex, 3, noise(0).astype(dtype)
    stores = start(kind, value, workers=2, host_sum=True, job=job)

    def traffic():
        jobs = [job_of(server.status(), job) for server in servers]
        return np.sum([[j["received_bytes"], j["sent_bytes"]] for j in jobs], axis=0)

    def train(kv):
        weights = value.copy()
        for step in range(steps):
            kv._training_step(["w"], [noise(step).astype(dtype)], [weights])

    before = traffic()
    on_each(stores, train)
    assert (traffic() - before) / (steps * LENGTH) == pytest.approx([up, down], rel=0.01)


@each_narrow_kind
def test_updates_too_small_for_16_bits_add_up(start, kind):
    weights, gradient = np.ones(8, "float32"), np.full(8, 2**-12, "float32")
    (kv,) = start(kind, weights)
    kv._training_step(["w"], [gradient], [weights])
    assert weights.tolist() == [1] * 8
    for _ in range(63):
        kv._training_step(["w"], [gradient], [weights])
    assert weights.tolist() == kv.pull("w").tolist() == [1 - 2**-8] * 8


@each_narrow_kind
def test_an_edit_counts_and_leaves_the_other_weights_unrounded(start, kind):
    exact, zeros = 1 + abs(noise(0)), np.zeros(LENGTH, "float32")
    (kv,) = start(kind, exact)
    weights = exact.copy()
    weights[0] = exact[0] = np.nextafter(exact[0], 9)  # Nothing has been rounded yet.
    kv._training_step(["w"], [zeros], [weights])
    assert_same(weights, rounded(kind, exact))

    weights[1] = exact[1] = 0.123456
    weights[-1] = exact[-1] = 0
    weights[2] += 2**-15  # Too small to change the rounded weight.
    exact[2] += 2**-15
    kv._training_step(["w"], [zeros], [weights])
    assert_same(kv.pull("w"), exact)
    assert_same(weights, rounded(kind, exact))


@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_small_updates_add_up_under_an_edit_at_every_step(start, kind):
    weights, exact = np.ones(4, "float32"), 1.0
    (kv,) = start(kind, weights, rule=gradkv.SGD(lr=1))
    for _ in range(50):
        weights *= 0.995
        kv._training_step(["w"], [np.full(4, -1e-4, "float32")], [weights])
        exact = exact * 0.995 + 1e-4
    assert kv.pull("w") == pytest.approx(exact, abs=2e-4)  # The updates come to 4e-3.


@each_kind
@pytest.mark.parametrize("host_sum", [False, True], ids=["alone", "by host"])
def test_nan_and_infinity_reach_every_rank_and_leave_no_residual(start, kind, host_sum):
    stores = start(kind, noise(0), workers=2, rule=gradkv.Sum(), host_sum=host_sum)
    zeros, diverged = np.zeros(LENGTH, "float32"), np.zeros(LENGTH, "float32")
    diverged[[0, LENGTH // 2, -1]] = np.nan, np.inf, -np.inf
    for out in on_each(stores, lambda kv: pushpull(kv, diverged if kv.rank else zeros)):
        np.testing.assert_array_equal(out, diverged)
    for out in on_each(stores, lambda kv: pushpull(kv, zeros)):
        assert_same(out, zeros)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("host_sum", [False, True], ids=["alone", "by host"])
def test_a_sum_that_would_overflow_on_the_wire_is_clipped_like_any_other(start, dtype, host_sum):
    rule = gradkv.SGD(lr=1, rescale_grad=2**-16, clip_gradient=2)
    stores = start("fp16", np.zeros(3, dtype), workers=2, rule=rule, host_sum=host_sum)
    gradient = np.array([49152, -49152, 1024], dtype)
    for out in on_each(stores, lambda kv: pushpull(kv, gradient)):
        assert out.tolist() == [-1.5, 1.5, -(2**-5)]


def test_a_residual_does_not_overflow(start):
    (kv,) = start("2bit", np.zeros(1, "float32"), rule=gradkv.Sum())
    for value in np.float32([3e38, 3e38, -3e38, 0]):
        assert pushpull(kv, np.array([value])) == value


def test_fp16_makes_no_gradient_result_or_average_infinite(start):
    (kv,) = start("fp16", np.zeros(2, "float32"), rule=gradkv.Sum())
    assert pushpull(kv, np.array([65519, 2**-25], "float32")).tolist() == [65504, 0]
    assert pushpull(kv, np.array([65520, -1e6], "float32")).tolist() == [65520, -1e6]

    kv._native.init("averaged", large := np.full(4, 1e6, "float32"), holds_average=True)
    kv._reduce(["averaged"], [large], [average := np.empty_like(large)], [0.0]).wait()
    assert_same(average, large)

    (kv,) = start("fp16", large)
    for _ in range(2):
        kv._training_step(["w"], [np.full(4, 4, "float32")], [large])
    assert large.tolist() == kv.pull("w").tolist() == [1e6 - 2] * 4


@each_kind
@pytest.mark.parametrize("host_sum", [False, True], ids=["alone", "by host"])
def test_every_reduce_is_compressed_and_an_agreed_gradient_is_not(start, kind, host_sum):
    stores = start(kind, noise(0), workers=2, host_sum=host_sum)
    calls = [
        *[("reduce", 1), ("reduce", 2), ("apply_held", None)],
        *[("reduce", 3), ("whole", 4)],
        *[("reduce", 5), ("apply_held", None)],
        *[("reduce", 6), ("whole", None), ("apply_agreed", 7), ("whole", 8)],
    ]

    def train(kv):
        weights = noise(0)
        for stage, seed in calls:
            gives = seed and (kv.rank == 0 or stage == "apply_agreed")
            gradients = None if stage == "apply_held" else [noise(seed) if gives else None]
            kv._training_step(["w"], gradients, None if stage == "reduce" else [weights], stage)
        return weights

    send, expected = Sender(kind), noise(0)
    sent = {seed: send(noise(seed)) for seed in (1, 2, 3, 4, 5, 6, 8)}
    for gradient in (sent[2] / 2, sent[4], sent[5] / 2, noise(7), sent[8]):
        expected = expected - LR * gradient
    for weights in on_each(stores, train):
        assert_same(weights, rounded(kind, expected))
    assert_same(stores[0].pull("w"), expected)


def test_buffers_and_residuals_are_in_the_ledger(start):
    def staging(kv):
        return kv.memory()[0]["staging"]

    (plain,), (bf16,), (two_bit,) = (start(kind, noise(0)) for kind in (None, "bf16", "2bit"))
    assert staging(bf16) - staging(plain) == 2 * LENGTH
    assert staging(two_bit) - staging(plain) == pytest.approx(4.25 * LENGTH, abs=8)
    two_bit._training_step(["w"], [noise(1)], None, "reduce")
    assert staging(two_bit) - staging(plain) == pytest.approx(4.25 * LENGTH, abs=8)
    with pytest.raises(gradkv.Error) as refusal:
        start("2bit", noise(0), memory_limit=4 * LENGTH)
    assert refusal.value.code == "resource_exhausted"


@pytest.mark.parametrize(
    ("compression", "phrase"),
    [
        ("zip", 'compression is "zip"'),
        (True, "a str, or a dict"),
        ({}, 'no "type"'),
        ({"threshold": 1}, 'no "type"'),
        ({"type": 2}, "compression's type"),
        ({"type": "2bit", "treshold": 1}, '"treshold"'),
        ({"type": "bf16", "threshold": 1}, 'only "2bit"'),
        ({"type": "2bit", "threshold": "1"}, "a number"),
        *(({"type": "2bit", "threshold": t}, "above 0") for t in (0, -1, 1e-60, 1e60, np.nan)),
    ],
)
def test_bad_options_are_refused(servers, compression, phrase):
    with pytest.raises(gradkv.Error, match=phrase) as refusal:
        gradkv.create("distributed", servers=servers[0].address, compression=compression)
    assert refusal.value.code == "invalid_argument"


@pytest.mark.parametrize(
    ("choices", "phrases"),
    [
        ((None, "bf16"), ("no compression", "bf16 compression")),
        (("fp16", "bf16"), ("fp16 compression", "bf16 compression")),
        (("2bit", KINDS["2bit"]), ("threshold 0.5", "threshold 0.3")),
    ],
)
def test_ranks_that_disagree_are_refused_at_the_join(servers, choices, phrases):
    options = {"servers": servers[0].address, "job": uuid.uuid4().hex, "name": "s", "timeout": 30}

    def join(rank):
        with pytest.raises(gradkv.Error, match="ranks disagree") as refusal:
            gradkv.create("dist", rank=rank, world_size=2, compression=choices[rank], **options)
        return refusal.value

    for error in on_each(range(2), join):
        assert error.code == "failed_precondition"
        assert all(phrase in str(error) for phrase in phrases)
