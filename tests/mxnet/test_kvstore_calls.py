"""Code written for mx.kv.create gets the same answers from gradkv.mxnet.create."""

import pickle
import tracemalloc

import mxnet as mx
import numpy as np
import pytest
from gluon_support import assert_close

import gradkv
from support.errors import raises

SHAPE = (6, 2)


def dense(seed, dtype="float32", context=0):
    values = np.random.default_rng(seed).integers(-16, 17, SHAPE) / 8
    return mx.nd.array(values, mx.cpu(context), dtype)


def sparse(ids, seed=0, dtype="float32"):
    return mx.nd.sparse.row_sparse_array((dense(seed, dtype).asnumpy()[ids], ids), SHAPE)


def no_rows():
    return mx.nd.sparse.zeros("row_sparse", SHAPE)


def pulled(kv, key, dtype="float32"):
    out = mx.nd.empty(SHAPE, dtype=dtype)
    kv.pull(key, out)
    return out.asnumpy()


@pytest.fixture
def agree(create):
    """Runs a generator on both stores, and compares what it yields."""

    def compare(script, tolerance=1e-6):
        ours, theirs = (
            [a.asnumpy() if isinstance(a, mx.nd.NDArray) else a for a in script(kv)]
            for kv in (create(), mx.kv.create("local"))
        )
        assert ours
        for a, b in zip(ours, theirs, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            assert_close(a, b, tolerance)

    return compare


def test_identity(create):
    kv = create("Local_Allreduce_CPU")
    assert (kv.type, kv.rank, kv.num_workers) == ("local_allreduce_cpu", 0, 1)
    assert kv.is_capable("optimizer")


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int32"])
@pytest.mark.parametrize(("a", "b"), [(3, 5), ("a", "b")])
def test_every_form_of_call(agree, a, b, dtype):
    def script(kv):
        x = [dense(seed, dtype, context=seed % 3) for seed in range(9)]
        kv.init(a, x[0])
        kv.broadcast([b], [x[1]], [[x[2], x[3]]])
        yield from (pulled(kv, a, dtype), x[2], x[3])
        kv.push(a, [x[4], x[5], x[5]], priority=-1)
        yield pulled(kv, a, dtype)
        kv.push([a, b, a], [x[6], [x[7], x[8]], x[4]])
        kv.pull([b, a], out=[[x[0], x[1]], x[2]])
        yield from x[:3]
        kv.pushpull(a, [x[3], x[4]])
        kv.pushpull([a, b], [[x[4], x[5]], [x[6], x[7]]], out=[x[0], [x[1], x[2]]])
        yield from x

    agree(script)


def test_calls_follow_the_work_that_mxnet_has_queued(create):
    kv, value = create(), mx.nd.zeros((512, 512))
    kv.init(0, value)
    for _ in range(50):
        value += 1
    kv.push(0, value)
    total = sum(value * 2 for _ in range(20))  # Still reading `value` when the pull comes.
    kv.push(0, [value, value])
    kv.pull(0, value)
    assert (total.asnumpy() == 2000).all()
    assert (value.asnumpy() == 100).all()


def test_row_sparse_pull(agree):
    def script(kv):
        kv.init(["t", "u"], [sparse([0, 2, 3, 5]), no_rows()])
        outs = [no_rows(), no_rows()]
        ids = [mx.nd.array([[5, 1], [5, 0]]), mx.nd.array([2], dtype="int64")]
        for key, row_ids in (("t", ids), ("t", ids[0]), (["t", "u"], ids)):
            kv.row_sparse_pull(key, outs, row_ids=row_ids)
            yield from outs
            yield outs[0].indices
        kv.pull("t", outs[0])  # Skipped, as sparse.
        kv.pull("t", outs[1], ignore_sparse=False)
        yield from outs

    agree(script)


def test_a_sparse_sum_replaces_the_whole_value(agree):
    def script(kv):
        kv.init(0, dense(0).tostype("row_sparse"))
        out = no_rows()
        for parts in ([sparse([1, 4], 1), sparse([4, 5], 2)], [no_rows()], [sparse([0], 3)]):
            kv.push(0, parts)
            kv.pull(0, out, ignore_sparse=False)
            yield from (pulled(kv, 0), out.indices)
            kv.row_sparse_pull(0, out, row_ids=mx.nd.array([0, 4]))
            yield out

    agree(script)


def test_an_optimizer_starts_from_the_last_sparse_sum(create):
    kv = create()
    kv.init(0, dense(0))
    kv.push(0, sparse([1]))
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    kv.push(0, dense(1))
    assert_close(pulled(kv, 0), sparse([1]).asnumpy() - dense(1).asnumpy())


def test_optimizers_follow_each_other_and_read_their_settings_at_each_push(agree):
    class Doubled(mx.optimizer.SGD):
        def update_multi_precision(self, index, weight, grad, state):
            super().update_multi_precision(index, weight, [2 * g for g in grad], state)

    def script(kv):
        kv.init(["a", "b"], [dense(0), dense(1)])
        kinds = (mx.optimizer.Adam, Doubled, mx.optimizer.RMSProp, mx.optimizer.RMSProp)
        for kind in kinds:
            optimizer = kind(wd=0.1)
            optimizer.set_lr_mult({"a": 3})
            optimizer.set_wd_mult({"b": 0})
            kv.set_optimizer(optimizer)
            for step in range(3):
                optimizer.set_learning_rate(0.01 * (step + 1))
                optimizer.rescale_grad = 1 / (step + 1)
                kv.push(["a", "b"], [dense(step), [dense(step + 5), dense(step + 9)]])
                yield from (pulled(kv, "a"), pulled(kv, "b"))

    agree(script)


def test_a_custom_updater_runs_on_the_workers_and_says_so_once(agree, caplog):
    def script(kv):
        def update(key, gradient, stored):
            stored += gradient * key

        kv.init([2, 3], [dense(0), dense(1)])
        kv._set_updater(update)
        kv.push([2, 3], [[dense(2), dense(3)], dense(4)])
        yield from (pulled(kv, 2), pulled(kv, 3))

    agree(script)
    assert caplog.text.count("no rule for") == 1


@pytest.mark.parametrize("gradient", [dense, lambda seed, dtype: sparse([seed, 5], seed, dtype)])
@pytest.mark.parametrize("name", ["sgd", "nag", "adam", "rmsprop", "adagrad"])
def test_multi_precision_and_its_states(agree, tmp_path, name, gradient):
    def script(kv):
        options = {"momentum": 0.9} if name in ("sgd", "nag") else {}
        options |= {"wd": 0 if name == "adagrad" else 0.5, "learning_rate": 0.01}
        kv.init(0, dense(9, "float16"))
        kv.set_optimizer(mx.optimizer.create(name, multi_precision=True, **options))
        for step in range(4):
            kv.push(0, gradient(step, "float16"))
            pulled(kv, 0, "float16")
            kv.save_optimizer_states(tmp_path / "states")
            kv.load_optimizer_states(tmp_path / "states")
        first, second = pickle.loads((tmp_path / "states").read_bytes())[0]
        yield first
        yield from second if isinstance(second, tuple) else [second]

    agree(script)


def test_rmsprop_is_lazy_on_request(create):
    kv, optimizer = create(), mx.optimizer.RMSProp(learning_rate=0.1, wd=0.5)
    optimizer.lazy_update = True
    kv.init(0, dense(0))
    kv.set_optimizer(optimizer)
    kv.push(0, [sparse([1], 1), sparse([1, 4], 2)])
    expected = dense(0).asnumpy()
    d = (sparse([1], 1) + sparse([1, 4], 2)).asnumpy()[[1, 4]] + 0.5 * expected[[1, 4]]
    expected[[1, 4]] -= 0.1 * d / np.sqrt(0.1 * d * d + 1e-8)
    assert_close(pulled(kv, 0), expected)


@pytest.mark.parametrize(
    ("rows", "lazy", "warnings"), [(2**14, False, 1), (2**14, True, 0), (9, False, 0)]
)
def test_a_large_gradient_that_is_made_dense_is_logged_once(create, caplog, rows, lazy, warnings):
    kv, optimizer = create(), mx.optimizer.RMSProp()
    optimizer.lazy_update = lazy
    kv.init(0, mx.nd.sparse.zeros("row_sparse", (rows, 64)))
    kv.set_optimizer(optimizer)
    for _ in range(2):
        kv.push(0, mx.nd.sparse.row_sparse_array((np.ones((1, 64), "f"), [3]), (rows, 64)))
    assert caplog.text.count("mx.optimizer.RMSProp(); opt.lazy_update = True") == warnings


def test_init_does_not_copy_a_row_sparse_table(create):
    kv, values = create(), np.arange(1, 2**20 + 1, dtype="float32").reshape(-1, 256)
    table = mx.nd.array(values).tostype("row_sparse")
    tracemalloc.start()
    kv.init(0, table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 10
    assert_close(kv.store.pull(0), values, 0)


def test_states_wait_for_keys_that_come_later(create, tmp_path):
    first, second = create(), create()
    for kv in first, second:
        kv.set_optimizer(mx.optimizer.Adam(0.1))
    first.init(0, dense(0))
    first.push(0, dense(1))
    first.save_optimizer_states(tmp_path / "states", dump_optimizer=True)
    second.load_optimizer_states(tmp_path / "states")
    second.init(0, mx.nd.array(pulled(first, 0)))
    for kv in first, second:
        kv.push(0, dense(2))
    assert_close(pulled(second, 0), pulled(first, 0), 0)


def test_bad_calls_are_refused_and_change_nothing(create, tmp_path):
    kv, optimizer = create(), mx.optimizer.SGD(momentum=0.9, learning_rate=1)
    kv.init(0, dense(0))
    with raises("failed_precondition", "set_optimizer"):
        kv.save_optimizer_states(tmp_path / "states")
    kv.set_optimizer(optimizer)
    kv.push(0, dense(1))
    (tmp_path / "junk").write_bytes(b"junk")
    (tmp_path / "other").write_bytes(pickle.dumps({0: (dense(0), dense(0))}))

    def rows(*ids, out=None):
        kv.row_sparse_pull(0, no_rows() if out is None else out, row_ids=mx.nd.array(ids))

    for phrase, call in [
        ("float32[6, 2]", lambda: kv.push(0, mx.nd.ones(3))),
        ("float16[6, 2]", lambda: kv.pushpull(0, dense(0), dense(0, "float16"))),
        ("NDArray", lambda: kv.push(0, np.ones(SHAPE))),
        ("NDArray", lambda: kv.pull(0)),
        ("that length", lambda: kv.push([0, 0], [dense(0)])),
        ("str or an int", lambda: kv.push(0.5, dense(0))),
        ("all row_sparse", lambda: kv.push(0, dense(0).tostype("csr"))),
        ("all row_sparse", lambda: kv.push(0, [dense(0), sparse([1])])),
        ("0 to 5", lambda: rows(6)),
        ("0 to 5", lambda: rows(-1)),
        ("whole numbers", lambda: rows(1.5)),
        ("row_sparse outputs", lambda: rows(1, out=dense(0))),
        ("mx.optimizer", lambda: kv.set_optimizer(gradkv.SGD())),
        ("beta1", lambda: kv.set_optimizer(mx.optimizer.Adam(beta1=2))),
        ("no optimizer states", lambda: kv.load_optimizer_states(tmp_path / "junk")),
        ("same model", lambda: kv.load_optimizer_states(tmp_path / "other")),
    ]:
        with raises("invalid_argument", phrase):
            call()
    with raises("not_found", "init"):
        kv.push([0, 1], [dense(0), dense(0)])
    with raises("already_exists", "each Trainer"):
        kv.init(0, dense(0))
    with raises("failed_precondition", "before the first init"):
        kv.set_gradient_compression({"type": "2bit"})
    kv.push(0, dense(2))
    assert optimizer.num_update == 2
    assert_close(pulled(kv, 0), (dense(0) - 1.9 * dense(1) - dense(2)).asnumpy())


def test_compression_needs_servers(create):
    kv = create()
    with pytest.raises(gradkv.Error, match="distributed"):
        kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    kv.init(0, dense(0))
    assert_close(pulled(kv, 0), dense(0).asnumpy(), 0)


def test_the_stores_own_checkpoints_are_refused(create, tmp_path):
    kv = create()
    kv.init(0, dense(0))
    for call in (kv.store.save, kv.store.load):
        with raises("unimplemented", "Trainer.save_states"):
            call(tmp_path)
    assert not list(tmp_path.iterdir())
