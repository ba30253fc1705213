"""The row calls from Python. tests/conformance has their arithmetic on every backend."""

import os
import time

import numpy as np
import pytest
import torch

import gradkv
from support.errors import raises
from support.threads import on_each_worker

TABLE = np.arange(30, dtype="float32").reshape(10, 3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_rows_equal_torchs_sparse_step(name, options):
    torch.manual_seed(0)
    ids, rows = torch.randint(700, [5, 3, 200]), torch.randn(5, 3, 200, 33)
    table = torch.nn.Embedding(700, 33, sparse=True)

    def train(kv):
        kv.init("t", table.weight.detach())
        kv.set_optimizer(getattr(gradkv, name)(**options))
        for step in range(5):
            kv.push_rows("t", ids[step, kv.rank], rows[step, kv.rank])
        return kv.pull("t")

    results = on_each_worker(3, train)
    optimizer = getattr(torch.optim, name)(table.parameters(), **options)
    for step in range(5):
        optimizer.zero_grad()
        table(ids[step]).backward(rows[step])
        optimizer.step()
    for result in results:
        torch.testing.assert_close(torch.from_numpy(result), table.weight)


@pytest.mark.parametrize(
    "ids",
    [
        [9, 0, 9],
        (9, 0, 9),
        [np.int32(9), np.int64(0)],
        [],
        np.array([[9, 0], [1, 9]], "uint8"),
        np.array(4),
        np.array([[9, 0], [1, 9]])[::-1, 0],
        torch.tensor([[9, 0], [1, 9]])[:, 0],
        torch.tensor([9, 0], dtype=torch.int32),
        torch.empty(2, 0, dtype=torch.int64),
    ],
    ids=repr,
)
def test_ids_take_many_forms(kv, ids):
    kv.init("t", TABLE)
    kv.set_optimizer(gradkv.SGD(lr=1))
    index = np.asarray(ids).astype("int64")
    np.testing.assert_array_equal(kv.pull_rows("t", ids), TABLE[index], strict=True)

    kv.push_rows("t", ids, np.ones((*index.shape, 3), "float32"))
    expected = TABLE.copy()
    np.subtract.at(expected, index, 1)
    out = torch.empty(*index.shape, 3)
    assert kv.pull_rows("t", ids, out=out) is out
    np.testing.assert_array_equal(out.numpy(), expected[index])


def test_lists_have_one_tensor_for_each_device(kv):
    kv.init("t", TABLE)
    ids = [np.array([2, 1])[::-1], torch.tensor([2])]
    kv.push_rows("t", ids, [np.ones((2, 3), "float32"), torch.full((1, 3), 4.0)])
    assert [rows[:, 0].tolist() for rows in kv.pull_rows("t", ids)] == [[1, 5], [5]]


def test_two_empty_lists_are_a_workers_part_of_a_round():
    def push(kv):
        kv.init("t", TABLE.astype("float16"))
        with raises("invalid_argument", "those ids name"):
            kv.push_rows("t", [1], [])
        kv.push_rows("t", *(([1], np.ones((1, 3), "float16")) if kv.rank else ([], [])))
        return kv.pull_rows("t", [0, 1])[:, 0].tolist()

    assert on_each_worker(2, push) == [[0, 1], [0, 1]]


def test_push_rows_copies(kv):
    kv.init("t", TABLE)
    ids, rows = np.array([1]), np.ones((1, 3), "float32")
    kv.push_rows("t", ids, rows)
    ids[:], rows[:] = 2, 7
    assert kv.pull_rows("t", [1, 2]).tolist() == [[1, 1, 1], [6, 7, 8]]


@pytest.mark.parametrize(
    "ids",
    [[10], [-1], [2**64], [1.0], [True], ["1"], [None], None, "1", np.ones(1), np.ones(1, bool)],
    ids=repr,
)
def test_bad_ids_are_refused_and_change_nothing(kv, ids):
    kv.init("t", TABLE)
    with raises("invalid_argument", "row_ids"):
        kv.push_rows("t", ids, np.ones((1, 3), "float32"))
    with raises("invalid_argument", "row_ids"):
        kv.pull_rows("t", ids)
    np.testing.assert_array_equal(kv.pull("t"), TABLE)


def test_initializers_take_their_arguments(kv):
    def built(initializer, dtype="float32"):
        key = f"{initializer} {dtype}"
        kv.init(key, shape=(200, 100), dtype=dtype, initializer=initializer)
        return kv.pull(key)

    normal = built(gradkv.Normal(2, mean=5, seed=1))
    assert (normal.mean(), normal.std()) == pytest.approx((5, 2), abs=0.05)
    assert built(gradkv.Normal()).std() == pytest.approx(0.01, rel=0.05)
    assert not np.array_equal(built(gradkv.Uniform(seed=1)), built(gradkv.Uniform(seed=2**64 - 1)))
    assert abs(built(gradkv.Uniform())).max() == pytest.approx(0.07, rel=0.01)
    assert (built(gradkv.Constant(-3), torch.int8) == np.int8(-3)).all()
    assert not built(gradkv.Constant(), np.float16).any()
    for value, dtype in [(2**53 - 1, "int64"), (65504, "float16"), (1e300, "float64")]:
        assert (built(gradkv.Constant(value), dtype) == value).all()
    assert (built(gradkv.Constant(-np.inf), "float16") == -np.inf).all()


@pytest.mark.parametrize(
    ("initializer", "dtype", "phrase"),
    [
        (gradkv.Constant(2**53 + 1), "int64", "2^53"),
        (gradkv.Constant(-1e6), "float16", "overflow"),
        (gradkv.Constant(3.4e38), "bfloat16", "overflow"),
        (gradkv.Constant(1e39), "float32", "overflow"),
        (gradkv.Uniform(1e5), "float16", "overflow"),
        (gradkv.Normal(3e4), "float16", "overflow"),
    ],
)
def test_values_that_the_dtype_would_change_are_refused(kv, initializer, dtype, phrase):
    with raises("invalid_argument", phrase):
        kv.init("t", shape=3, dtype=dtype, initializer=initializer)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda kv: kv.init("t"), "missing"),
        (lambda kv: kv.init("t", TABLE, shape=(10, 3)), "shape"),
        (lambda kv: kv.init("t", TABLE, initializer=gradkv.Normal()), "initializer"),
        (lambda kv: kv.init(["t", "u"], shape=3), "one key"),
        (lambda kv: kv.init("t", shape=3, initializer=gradkv.Normal), "initializer"),
        (lambda kv: kv.init("t", shape=3, initializer=0.5), "initializer"),
        (lambda kv: gradkv.Normal(float("nan")), "std"),
        (lambda kv: gradkv.Uniform(-1), "scale"),
        (lambda kv: gradkv.Uniform(seed=-1), "seed"),
        (lambda kv: kv.pull_rows(["t", "u"], [0]), "one key"),
        (lambda kv: kv.pull_rows("t", None), "row_ids is None"),
    ],
)
def test_bad_arguments_leave_the_name_free(kv, call, phrase):
    with raises("invalid_argument", phrase):
        call(kv)
    kv.init("t", TABLE)


def test_a_table_over_the_memory_limit_is_refused_and_the_store_goes_on():
    with gradkv.create("local", memory_limit="8MiB") as kv:
        with raises("resource_exhausted", "memory_limit"):
            kv.init("t", shape=(10**6, 64), initializer=gradkv.Normal())
        kv.init("t", shape=(10, 64), initializer=gradkv.Constant(2))
        assert (kv.pull_rows("t", [9]) == 2).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_childs_write_to_shared_memory_stays_its_own(kv):
    shared = kv.empty(1 << 16)
    shared[:] = 1
    if (child := os.fork()) == 0:
        inherited = (shared == 1).all()
        shared[:] = 2
        os._exit(0 if inherited and (shared == 2).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (shared == 1).all()


def test_pushes_of_rows_wait_for_room_under_a_memory_limit():
    def train(kv):
        kv.init("t", shape=(1000, 256))
        kv.set_optimizer(gradkv.SGD(lr=1))
        time.sleep(0.2 * kv.rank)  # So that rank 0 runs ahead.
        for _ in range(10):
            kv.push_rows("t", range(1000), np.ones((1000, 256), "float32"))
        return kv.pull_rows("t", 0)[0]

    assert on_each_worker(2, train, memory_limit="4MiB") == [-20, -20]
