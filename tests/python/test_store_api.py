"""The store's calls from Python, with each kind of key and tensor."""

import array

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gradkv
from support.threads import on_each_worker

SUMMABLE = ["float32", "float16", "float64"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]


class OnlyDLPack:
    """A tensor of a library that gradkv has never heard of."""

    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


def ramp(*shape, dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)) % 17).astype(dtype).reshape(shape)


@pytest.mark.parametrize(
    "name",
    [
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn_x2", "complex32"),
    ],
)
def test_broadcast_takes_dtypes_that_have_no_arithmetic(name):
    def bits(rank):
        return torch.arange(8, dtype=torch.uint8) + rank

    try:
        bits(0).view(dtype := getattr(torch, name)).__dlpack__()
    except (BufferError, RuntimeError):
        pytest.skip("this PyTorch cannot export it")

    def body(kv):
        mine = bits(kv.rank).view(dtype)
        new = torch.from_dlpack(kv.broadcast("b", mine))
        kv.broadcast("b", mine, out=mine)
        assert new.dtype == dtype
        assert new.view(torch.uint8).tolist() == mine.view(torch.uint8).tolist() == bits(0).tolist()

    on_each_worker(2, body)


@pytest.mark.parametrize("spelling", ["local", "auto"])
def test_a_lone_process_is_one_worker(spelling):
    with gradkv.create(spelling) as kv:
        assert (kv.rank, kv.num_workers, kv.type) == (0, 1, "local")
        assert "rank 0 of 1" in repr(kv)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_a_round_gives_every_worker_the_sum(workers):
    def body(kv):
        kv.init("w", ramp(150, 131) + kv.rank)
        initial = kv.pull("w")
        kv.push("w", ramp(150, 131) * (kv.rank + 1))
        return initial, kv.pull("w")

    for initial, total in on_each_worker(workers, body):
        assert_array_equal(initial, ramp(150, 131), strict=True)
        assert_array_equal(total, ramp(150, 131) * sum(range(workers + 1)), strict=True)


@pytest.mark.parametrize("dtype", SUMMABLE)
def test_numpy_dtypes_are_summed_and_kept(kv, dtype):
    values = ramp(5, 7, dtype=dtype)
    kv.init("w", values)
    kv.push("w", [values, values, values])
    assert_array_equal(kv.pull("w"), values * 3, strict=True)


@pytest.mark.parametrize("dtype", [*SUMMABLE[:8], "bfloat16"])
def test_torch_dtypes_are_summed_and_kept(kv, dtype):
    values = torch.from_numpy(ramp(5, 7)).to(getattr(torch, dtype))
    kv.init("w", values)
    kv.push("w", [values, values])
    torch.testing.assert_close(torch.from_dlpack(kv.pull("w")), values * 2, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, memoryview, OnlyDLPack])
def test_anything_with_dlpack_or_a_buffer_is_a_tensor(kv, wrap):
    out = np.zeros((3, 4), "float32")
    kv.init("w", wrap(np.ones((3, 4), "float32")))
    kv.pushpull("w", wrap(ramp(3, 4)), out=wrap(out))
    assert_array_equal(out, ramp(3, 4))


def test_the_standard_librarys_buffers_are_tensors(kv):
    doubles, octets = array.array("d", [1.5, 2.5]), bytearray(3)
    kv.init(["doubles", "octets"], [doubles, b"abc"])
    kv.pushpull("doubles", [doubles, doubles], out=doubles)
    kv.pull("octets", out=octets)
    assert (doubles.tolist(), octets) == ([3.0, 5.0], b"abc")


def test_a_parameter_needs_no_detach(kv):
    weight = torch.nn.Parameter(torch.ones(4))
    kv.init("w", weight)
    kv.set_optimizer(gradkv.SGD(lr=0.25))
    (weight * 2).sum().backward()
    kv.pushpull("w", weight.grad, out=weight)
    assert weight.tolist() == [0.5] * 4


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,), (1, 5, 1), (1,) * 16])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_keys_keep_their_shapes(kv, shape, wrap):
    kv.init("w", wrap(np.zeros(shape, "float32")))
    kv.push("w", wrap(np.full(shape, 2, "float32")))
    assert_array_equal(kv.pull("w"), np.full(shape, 2, "float32"), strict=True)


def test_dense_views_are_used_at_their_offsets(kv):
    flat = torch.arange(10.0)
    kv.init("w", torch.zeros(3, 1))
    # The stride of a dimension of one means nothing.
    kv.pushpull("w", flat[1:4].reshape(1, 3).t(), out=flat[6:9].reshape(3, 1))
    assert flat.tolist() == [0, 1, 2, 3, 4, 5, 1, 2, 3, 9]


def test_an_integer_and_its_digits_are_one_key(kv):
    kv.init([3, "重み", "../x", -1], [ramp(2), ramp(3), ramp(4), ramp(5)])
    pulled = kv.pull([np.int64(3), "重み", "../x", "-1"])
    assert [len(values) for values in pulled] == [2, 3, 4, 5]
    assert_array_equal(kv.pull("3"), ramp(2))


@pytest.mark.parametrize("keys", [[0, 1], (0, 1), range(2)])
def test_many_keys_each_take_a_tensor_or_one_per_device(kv, keys):
    kv.init(keys, [ramp(4), ramp(6)])
    outs = [np.zeros(4, "float32"), [np.zeros(6, "float32"), torch.zeros(6)]]
    kv.pushpull(keys, [[ramp(4), ramp(4), torch.from_numpy(ramp(4))], ramp(6)], out=outs)
    assert_array_equal(outs[0], ramp(4) * 3)
    assert_array_equal(outs[1][0], ramp(6))
    assert_array_equal(outs[1][1].numpy(), ramp(6))


def test_a_call_with_no_keys_does_nothing(kv):
    kv.init([], [])
    kv.pushpull([], [])
    assert kv.pull([]) == []


def test_pushpull_without_out_is_in_place(kv):
    devices = [ramp(5), ramp(5) * 2]
    kv.init("w", ramp(5))
    assert kv.pushpull("w", devices) is None
    assert_array_equal(devices, [ramp(5) * 3] * 2)


def test_init_push_and_pull_all_copy(kv):
    values = ramp(5)
    kv.init("w", values)
    values += 1
    kv.pull("w").fill(99)
    assert_array_equal(kv.pull("w"), ramp(5))
    kv.push("w", values)
    values.fill(99)
    assert kv.pull("w", out=values) is values
    assert_array_equal(values, ramp(5) + 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        (5, "float32", torch.empty(5)),
        ((), np.float16, torch.empty((), dtype=torch.float16)),
        ([2, 0], np.dtype("int64"), torch.empty(2, 0, dtype=torch.int64)),
        (torch.Size([2, 3]), torch.float64, torch.empty(2, 3, dtype=torch.float64)),
        ((2, 3), "bfloat16", torch.empty(2, 3, dtype=torch.bfloat16)),
        ((2, 3), torch.bfloat16, torch.empty(2, 3, dtype=torch.bfloat16)),
    ],
)
def test_empty_takes_each_spelling_of_shape_and_dtype(kv, shape, dtype, expected):
    memory = kv.empty(shape, dtype)
    tensor = torch.from_dlpack(memory).fill_(3)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    kv.init("w", expected)
    kv.pushpull("w", [memory, memory], out=memory)
    assert torch.equal(tensor, torch.full_like(expected, 6))


def test_slices_of_empty_memory_are_exchanged_in_place():
    def body(kv):
        flat = kv.empty(40_000)
        flat[:] = kv.rank + 1
        parts = [flat[1:8], torch.from_dlpack(flat)[9:-1]]
        kv.init([0, 1], parts)
        kv.pushpull([0, 1], parts)
        return flat

    for rank, flat in enumerate(on_each_worker(2, body)):
        expected = np.full(40_000, 3.0)
        expected[[0, 8, -1]] = rank + 1
        assert_array_equal(flat, expected)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "complex64", "complex128"])
def test_broadcast_gives_rank_zeros_value_in_any_dtype(dtype):
    def body(kv):
        mine = (ramp(3, 4) + kv.rank).astype(dtype)
        tensor = torch.from_numpy(mine.copy())
        assert kv.broadcast("in place", tensor, out=tensor) is tensor
        return [tensor.numpy(), kv.broadcast("one", mine), *kv.broadcast([1, 2], [mine, mine])]

    for results in on_each_worker(3, body):
        assert_array_equal(np.stack(results), np.stack([ramp(3, 4, dtype=dtype)] * 4), strict=True)


def test_stores_of_one_job_rendezvous_by_name(job):
    def body(kv):
        options = {"rank": kv.rank, "world_size": 2, "job": job, "timeout": 30}
        with gradkv.create("local", name="other", **options) as other:
            kv.init("w", ramp(2))
            other.init("w", ramp(3))
            other.push("w", ramp(3))
            return kv.pull("w").tolist(), other.pull("w").tolist()

    assert on_each_worker(2, body, job=job) == [([0, 1], [0, 2, 4])] * 2
