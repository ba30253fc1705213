"""`gradkv plan` on model files, good and bad."""

import json
import math
import os
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from plan_support import plan, refusal, text
from safetensors import safe_open
from safetensors.numpy import save, save_file

# Written by mx.nd.save in MXNet 1.9.1. Its entries, all float32 unless they say otherwise:
#   arg:fc_weight (3, 4)        arg:embed_weight, row_sparse (1000, 5), with two rows
#   arg:fc_bias (3,), float16   arg:empty_weight, row_sparse (10, 2), with none
#   arg:ids (7,), int64         arg:graph_weight, CSR (4, 6), with 4 values; the file says 0
#   aux:bn_moving_mean (3,)
MXNET = Path(__file__).parent / "data" / "mxnet-1.9.1.params"
V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA

WEIGHTS = {
    "embed": np.zeros((300, 70), np.float32),
    "head": np.zeros((70, 9), np.float16),
    "scale": np.zeros((), np.float32),
    "unused": np.zeros((0, 5), np.float32),
}
BUFFERS = {
    "position_ids": np.zeros((1, 512), np.int64),
    "mask": np.zeros((8, 8), bool),
    "bn.running_var": np.zeros(70, np.float32),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="model"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def header(entries):
    body = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return struct.pack("<Q", len(body)) + body


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def params(*arrays):
    """An MXNet file without names."""
    return struct.pack("<3Q", 0x112, 0, len(arrays)) + b"".join(arrays) + struct.pack("<Q", 0)


def values(count):
    """What follows a dense float32 array's shape."""
    return struct.pack("<3i", 1, 0, 0) + bytes(4 * count)


def test_safetensors_agrees_with_its_own_library(tmp_path):
    path = tmp_path / "misnamed.params"
    save_file(WEIGHTS | BUFFERS, path, metadata={"format": "pt"})
    with safe_open(path, "np") as file:
        weights, buffers = ([file.get_tensor(n) for n in names] for names in (WEIGHTS, BUFFERS))
    answer = plan(path)
    assert (answer["keys"], answer["parameters"]) == (3, sum(w.size for w in weights))
    assert answer["each_gpu"]["gradients"] == sum(w.nbytes for w in weights)
    assert answer["each_gpu"]["buffers"] == sum(b.nbytes for b in buffers)
    everything = sum(t.nbytes for t in weights + weights + buffers)
    assert answer["placements"]["single-gpu"]["per_gpu_bytes"][1:] == [everything] * 3

    cast = plan(path, "--dtype", "bf16")["each_gpu"]
    assert (cast["weights"], cast["buffers"]) == (2 * answer["parameters"], 8 * 512 + 64 + 2 * 70)


@pytest.mark.parametrize(("packed", "warned"), [(50, False), (51, True)])
def test_more_buffers_than_weights_suggest_a_quantised_model(write, packed, warned):
    tensors = {"scales": np.zeros(100, np.float16), "qweight": np.zeros(packed, np.int32)}
    assert any("quantised" in note for note in plan(write(save(tensors)))["notes"]) == warned


@pytest.mark.parametrize("length", [0x7B, 0x112, 0x280])
def test_a_header_length_that_looks_like_another_format(write, length):
    body = json.dumps({"w": entry([3], 0, 12)}).encode().ljust(length)
    assert plan(write(header(body) + bytes(12)))["parameters"] == 3


@pytest.mark.parametrize(("dtype", "size"), [("F64", 32), ("F8_E4M3", 4), ("F4", 2)])
def test_floats_that_no_optimizer_takes_need_a_dtype(write, dtype, size):
    path = write(header({"w": entry([4], 0, size, dtype)}) + bytes(size))
    assert "--dtype" in refusal(path)
    assert plan(path, "--dtype", "bf16")["each_gpu"]["weights"] == 8


def test_values_are_never_read(write):
    count = 1 << 38  # A hole, which would take minutes to read.
    for start, end in [
        (header({"w": entry([count], 0, 4 * count)}), 0),
        (params(struct.pack("<Iiiq", V2, 0, 1, count) + values(0))[:-8], 8),
    ]:
        path = write(start)
        os.truncate(path, len(start) + 4 * count + end)
        try:
            assert plan(path)["parameters"] == count
        finally:
            path.unlink()


@pytest.fixture
def index(tmp_path):
    shards = {"model-00001-of-00002.safetensors": WEIGHTS}
    shards["model-00002-of-00002.safetensors"] = BUFFERS | {"last": np.zeros(11, np.float32)}
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}))
    return path


def test_shards_by_their_index_or_folder(index):
    expected = 11 + sum(tensor.size for tensor in WEIGHTS.values())
    assert plan(index)["parameters"] == plan(index.parent)["parameters"] == expected
    index.write_text("\r\n" + index.read_text(), encoding="utf-8-sig")
    assert plan(index)["parameters"] == expected


def test_part_of_a_model_does_not_pass_for_the_whole(index):
    first, second = sorted(index.parent.glob("*.safetensors"))
    assert "one shard" in plan(first)["notes"][0]
    second.write_bytes(save(BUFFERS))
    assert '"last"' in refusal(index)
    second.unlink()
    assert second.name in refusal(index)
    index.unlink()
    assert "no index.json" in refusal(index.parent)


@pytest.mark.parametrize(
    ("shard", "why"),
    [("../x", "outside"), ("/x", "outside"), ("model", "not safetensors"), (3, "no shard")],
)
def test_bad_indexes(write, shard, why):
    assert why in refusal(write(json.dumps({"weight_map": {"w": shard}}).encode()))


def test_folders(tmp_path, write):
    write(b"{}", "config.json")
    assert "no .safetensors" in refusal(tmp_path)
    write(pickle.dumps({}, 2), "pytorch_model.bin")
    assert "pickle" in refusal(tmp_path)
    write(save({"w": np.zeros(5, np.float32)}), "model.safetensors")
    assert plan(tmp_path)["parameters"] == 5
    write(b"", "other.safetensors")
    assert "has both" in refusal(tmp_path)


def test_a_file_that_mxnet_wrote():
    answer = plan(MXNET)
    assert (answer["keys"], answer["parameters"]) == (5, 12 + 3 + 5000 + 20 + 24)
    assert answer["each_gpu"]["weights"] == 4 * (12 + 5000 + 20 + 24) + 2 * 3
    assert answer["each_gpu"]["buffers"] == 8 * 7 + 4 * 3
    assert any("dense size" in note for note in answer["notes"])


def test_every_version_of_mxnets_arrays(write):
    shapes = {
        struct.pack("<3I", 2, 2, 3): (2, 3),
        struct.pack("<Ii2q", V1, 2, 10, 4): (10, 4),
        struct.pack("<Iiiq", V2, 0, 1, 500): (500,),
        struct.pack("<Iii", V3, 0, 0): (),
        struct.pack("<Iii2q", V3, 0, 2, 0, 9): (0, 9),
    }
    placeholders = [bytes(4), struct.pack("<Iii", V2, 0, 0), struct.pack("<Iii", V3, 0, -1)]
    arrays = [start + values(math.prod(shape)) for start, shape in shapes.items()]
    assert plan(write(params(*placeholders, *arrays)))["parameters"] == 547


def test_a_file_that_is_cut_short(write):
    for whole in (MXNET.read_bytes(), save(WEIGHTS)):
        for length in [*range(9, min(len(whole), 800), 53), len(whole) - 1]:
            assert "cut short" in refusal(write(whole[:length])), length


BAD_FILES = {
    "is empty": b"",
    "not a kind of model file": bytes(range(200)),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "is a pickle": pickle.dumps({"w": [1.0]}, 4),
    "without a weight_map": b'{"n_layer": 6}',
    "limit is 100000000": struct.pack("<Q", 1 << 63) + b"{}",
    "more than 2000000 values": header(b'{"w":' + b"[" * 2_000_001),
    "not valid at byte 3": header(b'{"\xff": 1}'),
    "too large": header(b'{"w": 1e999}'),
    "not a kind": b"```json\n{}\n```",
    "lacks a valid dtype": header(b'{"w":' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
    "valid dtype, shape": header({"w": entry([-1], 0, 0)}),
    "unknown dtype": header({"w": entry([1], 0, 1, "Q4")}) + bytes(1),
    "a tensor has more than": header({"w": entry([1 << 32, 1 << 32], 0, 0)}),
    "does not match": header({"w": entry([10**9], 0, 4)}) + bytes(4),
    "overlap": header({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}) + bytes(4),
    "goes on after": save(WEIGHTS) + b"x",
    "no floating-point weights": save(BUFFERS),
    "65536 keys": struct.pack("<3Q", 0x112, 0, 1 << 60),
    "unknown version": params(struct.pack("<I", V3 + 1)),
    "storage type 7": params(struct.pack("<Ii", V2, 7)),
    "tensor has more than": params(struct.pack("<Iii2q", V2, 0, 2, -3, 2)),
    "the dtype 99": params(struct.pack("<Iiiq3i", V2, 0, 1, 1, 1, 0, 99)),
    "5 names for 1": params(bytes(4))[:-8] + struct.pack("<Q", 5),
    "a name has": params(bytes(4))[:-8] + struct.pack("<2Q", 1, 1 << 40),
    "its tensors have more than": params(
        *[struct.pack("<Iiiqiq4iiq", V2, 1, 1, 0, 1, 10**14, 1, 0, 0, 6, 1, 0)] * 2
    ),
}


@pytest.mark.parametrize("why", BAD_FILES)
def test_bad_files(write, why):
    assert why in refusal(write(BAD_FILES[why]))


def test_what_is_no_model_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    assert "PyTorch pickle" in refusal(tmp_path / "model.pt")
    assert "No such file" in refusal(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


def test_names_stay_text(write):
    name = "\x1b[2J\nw"
    assert "\x1b" not in text(write(save({name: np.zeros(1, np.float32)}), name))
    message = refusal(write(header({name * 10_000: entry([1], 0, 9)}), name))
    assert message.removesuffix("\n").isprintable()
    assert len(message) < 2000
