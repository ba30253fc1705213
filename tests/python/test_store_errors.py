"""A bad call from Python is a `gradkv.Error` that says what is wrong, and changes nothing."""

import pickle

import numpy as np
import pytest
import torch

import gradkv
from support.errors import raises
from support.threads import on_each_worker


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.fixture
def guarded(kv):
    """A store whose keys "ok" and "w" must come out of the test as they went in."""
    keys = ["ok", "w"]
    kv.init(keys, [ones(2, 3), ones(2, 3)])
    kv.set_optimizer(gradkv.SGD(lr=1, momentum=0.5))
    kv.push(keys, [ones(2, 3), ones(2, 3)])
    yield kv
    # A second step shows any change to values, state, rules or open rounds.
    kv.push(keys, [ones(2, 3), ones(2, 3)])
    np.testing.assert_array_equal(kv.pull(keys), np.full((2, 2, 3), -1.5))


BAD_TENSORS = {
    "shape": (lambda: ones(3, 2), ["float32[3,2]", "float32[2,3]"]),
    "flat": (lambda: torch.ones(6), ["float32[6]", "float32[2,3]"]),
    "float64": (lambda: np.ones((2, 3)), ["float64[2,3]", "float32[2,3]"]),
    "bfloat16": (lambda: torch.ones(2, 3).bfloat16(), ["bfloat16[2,3]", "float32[2,3]"]),
    "one device of two": (lambda: [ones(2, 3), ones(2, 4)], ["float32[2,4]"]),
    "no devices": (list, []),
    "transposed array": (lambda: ones(3, 2).T, ["contiguous"]),
    "transposed tensor": (lambda: torch.ones(3, 2).t(), ["contiguous"]),
    "strided": (lambda: ones(2, 6)[:, ::2], ["contiguous"]),
    "reversed": (lambda: ones(2, 3)[::-1], ["contiguous"]),
    "expanded": (lambda: torch.ones(1).expand(2, 3), ["contiguous"]),
    "misaligned": (lambda: np.ndarray((2, 3), "float32", bytearray(25), offset=1), ["align"]),
    "big-endian": (lambda: ones(2, 3, dtype=">f4"), []),
    "objects": (lambda: ones(2, 3, dtype=object), []),
    "sparse": (lambda: torch.ones(2, 3).to_sparse(), []),
    "meta": (lambda: torch.ones(2, 3, device="meta"), []),
    "nested lists": (lambda: [[1.0] * 3] * 2, []),
    "number": (lambda: 1.0, ["float"]),
    "text": (lambda: "abc", ["str"]),
    "none": (lambda: None, []),
}


@pytest.mark.parametrize(("make", "phrases"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_a_bad_tensor_is_refused_by_every_call(guarded, make, phrases):
    keys, good, out = ["ok", "w"], [ones(2, 3), ones(2, 3)], ones(2, 3) * 99
    for call in (
        lambda: guarded.push(keys, [good[0], make()]),
        lambda: guarded.pull(keys, out=[out, make()]),
        lambda: guarded.pushpull(keys, [out, make()]),
        lambda: guarded.pushpull(keys, good, out=[out, make()]),
        lambda: guarded.pushpull(keys, good, out=[out, make()], wait=False),
    ):
        with raises("invalid_argument", '"w"', *phrases):
            call()
    assert (out == 99).all()


@pytest.mark.parametrize("length", [1, 5])
def test_a_lazy_view_is_read_as_it_shows_and_is_not_written(kv, length):
    negated, conjugated = torch._neg_view(torch.ones(length)), torch.full([length], 1 + 2j).conj()
    kv.init("w", torch.zeros(length))
    kv.push("w", negated)
    assert kv.pull("w").tolist() == [-1] * length
    assert kv.broadcast("b", conjugated).tolist() == [1 - 2j] * length
    for write in (lambda: kv.pushpull("w", negated), lambda: kv.pull("w", out=negated)):
        with raises("invalid_argument", '"w"', "resolve_neg"):
            write()


WRITES = {
    "pushpull": lambda kv, out: kv.pushpull("w", torch.ones(2, 3), out=out),
    "in place": lambda kv, out: kv.pushpull(["w"], [out]),
    "a handle": lambda kv, out: kv.pushpull("w", torch.ones(2, 3), [out], wait=False).wait(),
    "pull": lambda kv, out: kv.pull("w", out=out),
    "pull_rows": lambda kv, out: kv.pull_rows("w", [1, 0], out=out),
    "broadcast": lambda kv, out: kv.broadcast("b", torch.ones(2, 3), out=out),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_autograd_sees_that_an_out_was_written(kv, write):
    weight = torch.ones(2, 3, requires_grad=True)
    loss = weight.square().sum()
    kv.init("w", weight)
    kv.push("w", weight)
    loss.backward(retain_graph=True)  # So far it has only been read.
    write(kv, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_read_only_array_is_a_value_but_not_an_out(guarded):
    frozen = ones(2, 3)
    frozen.flags.writeable = False
    guarded.init("frozen", frozen)
    guarded.pushpull("frozen", frozen, out=ones(2, 3))
    with raises("invalid_argument", '"w"', "read-only"):
        guarded.pull("w", out=frozen)
    with raises("invalid_argument", '"w"', "read-only"):
        guarded.pushpull("w", frozen)
    assert (frozen == 1).all()


def test_overlapping_outs_are_refused(guarded):
    flat = ones(9)
    outs = [flat[:6].reshape(2, 3), flat[3:].reshape(2, 3)]
    with raises("invalid_argument", "overlap"):
        guarded.pull(["ok", "w"], out=outs)
    assert (flat == 1).all()


def test_unknown_repeated_and_existing_keys_are_refused(guarded):
    pair = [ones(2, 3), ones(2, 3)]
    with raises("not_found", '"nope"'):
        guarded.push(["ok", "nope"], pair)
    with raises("not_found", '"nope"'):
        guarded.set_optimizer(gradkv.SGD(lr=5), keys=["ok", "nope"])
    with raises("invalid_argument", '"ok"'):
        guarded.push(["ok", "ok"], pair)
    with raises("already_exists", '"w"'):
        guarded.init(["new", "w"], pair)
    with raises("not_found", '"new"'):
        guarded.pull("new")


@pytest.mark.parametrize("key", [None, 1.5, b"w", [["w"]], {"w"}, "\ud800"], ids=ascii)
def test_a_key_is_a_string_or_an_integer(guarded, key):
    with raises("invalid_argument", "key"):
        guarded.pull(key)


@pytest.mark.parametrize("values", [[ones(2, 3)], [ones(2, 3)] * 3, ones(2, 2, 3)], ids=len)
def test_a_list_of_keys_needs_a_list_as_long(guarded, values):
    with raises("invalid_argument", "2"):
        guarded.push(["ok", "w"], values)


@pytest.mark.parametrize("priority", ["high", 0.5, 2**70])
def test_a_priority_is_a_small_integer(guarded, priority):
    with raises("invalid_argument", "priority"):
        guarded.push("w", ones(2, 3), priority=priority)


@pytest.mark.parametrize("dtype", ["bool", "complex64"])
def test_a_dtype_that_cannot_be_summed_makes_no_key(kv, dtype):
    with raises("invalid_argument", dtype):
        kv.init("w", ones(2, dtype=dtype))
    with raises("not_found"):
        kv.pull("w")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(-1, "float32"), ((2**40, 2**40), "int8"), (2**70, "int8"), (1.5, "int8"), (2, "float33")],
)
def test_empty_refuses_an_impossible_tensor(kv, shape, dtype):
    with raises("invalid_argument"):
        kv.empty(shape, dtype)


@pytest.mark.parametrize(
    ("rule", "options", "named"),
    [
        (gradkv.SGD, {"lr": -1}, "lr"),
        (gradkv.SGD, {"lr": "0.1"}, "lr"),
        (gradkv.SGD, {"lr": None}, "lr"),
        (gradkv.SGD, {"nesterov": True}, "nesterov"),
        (gradkv.RMSProp, {"eps": float("nan")}, "eps"),
        (gradkv.Adam, {"betas": (0.9, 1.0)}, "beta"),
        (gradkv.Adam, {"betas": (0.9,)}, "beta"),
        (gradkv.AdamW, {"betas": 0.9}, "beta"),
        (gradkv.AdamW, {"clip_gradient": 0}, "clip_gradient"),
        (gradkv.AdaGrad, {"rescale_grad": float("inf")}, "rescale_grad"),
    ],
)
def test_a_bad_hyperparameter_is_refused_at_construction(rule, options, named):
    with raises("invalid_argument", named):
        rule(**options)


@pytest.mark.parametrize("optimizer", ["sgd", None, gradkv.SGD], ids=repr)
def test_set_optimizer_takes_only_gradkvs_rules(guarded, optimizer):
    with raises("invalid_argument"):
        guarded.set_optimizer(optimizer, reset=True)


def test_another_rule_needs_reset(guarded):
    with raises("failed_precondition", "reset"):
        guarded.set_optimizer(gradkv.Adam())


def test_a_key_without_a_rule_is_not_silently_summed(guarded):
    guarded.init("count", ones(1, dtype="int64"))
    with raises("failed_precondition", '"count"', "Sum"):
        guarded.push(["ok", "count"], [ones(2, 3), ones(1, dtype="int64")])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"type": "locl"}, '"locl"'),
        ({"type": None}, "type"),
        ({"rank": 0}, "world_size"),
        ({"world_size": 2}, "rank"),
        ({"rank": 2, "world_size": 2, "job": "j"}, "rank"),
        ({"rank": -1, "world_size": 2, "job": "j"}, "rank"),
        ({"rank": "0", "world_size": 1}, "rank"),
        ({"rank": 0, "world_size": 0}, "world"),
        ({"rank": 0, "world_size": 2}, "job"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": "soon"}, "timeout"),
        ({"memory_limit": "lots"}, "memory_limit"),
        ({"memory_limit": -1}, "memory_limit"),
        ({"mode": "async"}, "mode"),
        ({"compression": "fp16"}, "compression"),
    ],
    ids=str,
)
def test_create_refuses_a_bad_option_by_name(options, named):
    with raises("invalid_argument", named):
        gradkv.create(**{"type": "local", "timeout": 5, **options})


def test_local_has_no_use_for_servers(ports):
    with raises("invalid_argument", "servers"):
        gradkv.create("local", servers=f"127.0.0.1:{ports[0]}")


def test_a_closed_store_refuses_calls():
    with gradkv.create("local") as kv:
        kv.init("w", ones(1))
    for call in (kv.barrier, lambda: kv.pull("w"), lambda: kv.empty(1)):
        with raises("failed_precondition", "closed"):
            call()
    kv.close()


def test_ranks_that_disagree_are_both_named_and_can_go_on():
    def body(kv):
        with raises("failed_precondition", "rank 0", "rank 1", "float32[2]", "float32[3]"):
            kv.init("w", ones(2 + kv.rank))
        kv.init("w", ones(2))
        with raises("failed_precondition", "rank 0", "rank 1", "SGD", "Adam"):
            kv.set_optimizer([gradkv.SGD(), gradkv.Adam()][kv.rank])
        kv.push("w", ones(2))
        return kv.pull("w").tolist()

    assert on_each_worker(2, body) == [[2, 2]] * 2


def test_an_error_survives_pickling(kv):
    with pytest.raises(gradkv.Error) as caught:
        kv.pull("nope")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, str(copy)) == (gradkv.Error, "not_found", str(caught.value))
