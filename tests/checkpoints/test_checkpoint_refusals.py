"""A `save` or `load` that cannot be done is refused on every rank, and changes nothing."""

import contextlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoint_support import (
    BLOCK,
    DEVICE,
    LOCAL,
    MIB,
    SERVED,
    TOY,
    Job,
    contents,
    eighths,
    on_each_backend,
    read_manifest,
    rewritten_manifest,
    save_toy,
    saved_toy_steps,
    shares,
    start_toy,
    tensor_file,
    toy_after,
    toy_state,
    train_toy,
)

import gradkv
from support.errors import raises
from support.servers import Server

ARRAYS = ["value", "squares", "momentum"]


@pytest.fixture
def saved(folder):
    save_toy(folder, 3)
    return folder


@contextlib.contextmanager
def unharmed(placement=LOCAL, servers=(), **options):
    """A job in training, which must afterwards go on as if nothing had been asked of it."""
    with Job(placement, servers, **options) as job:
        job.each(start_toy, 1)
        yield job
        job.each(train_toy, [1])
        assert job.agreed(toy_state) == toy_after(2)


def refuse_load(job, folder, code, *phrases):
    job.refused(lambda kv: kv.load(folder), code, *phrases)


@contextlib.contextmanager
def holding(path, data):
    before = path.read_bytes()
    path.write_bytes(data)
    yield
    path.write_bytes(before)


def flipped(data, at, mask=1):
    data = bytearray(data)
    data[at] ^= mask
    return data


@on_each_backend
def test_a_damaged_file_is_named(placement, servers, saved):
    with unharmed(placement, servers) as job:
        for path in (tensor_file(saved, array) for array in ARRAYS):
            data = path.read_bytes()
            flips = [flipped(data, at) for at in (0, 12, len(data) // 2, -1)]
            for damaged in [*flips, data[:-1], b"", data + b"\0", bytes(len(data))]:
                with holding(path, damaged):
                    refuse_load(job, saved, "data_loss", path.name)
    assert saved_toy_steps(saved) == 3


def test_a_flip_in_any_block_makes_no_key(folder):
    with gradkv.create("local") as kv:
        kv.init(["first", "long"], [np.zeros(1), np.zeros(2 * BLOCK // 8)])
        kv.save(folder)
    path = tensor_file(folder, "value")
    data = path.read_bytes()
    with gradkv.create("local") as kv:
        for at in (BLOCK - 1, BLOCK, -1):
            with holding(path, flipped(data, at)), raises("data_loss"):
                kv.load(folder)
            with raises("not_found"):
                kv.pull("first")


def test_a_flip_or_a_cut_anywhere_in_the_manifest_is_found(saved):
    path = saved / "manifest.json"
    text = path.read_bytes().rstrip()
    damaged = [flipped(text, at, mask) for at in range(len(text)) for mask in (0x01, 0x80)]
    damaged += [text[:length] for length in range(0, len(text), 7)]
    with gradkv.create("local") as kv, path.open("r+b", buffering=0) as file:
        for each in damaged:
            os.pwrite(file.fileno(), each, 0)
            file.truncate(len(each))
            with raises("data_loss", "manifest.json"):
                kv.load(saved)
        assert kv.memory()[0]["weights"] == 0


@pytest.mark.parametrize("make_other", [os.mkfifo, os.mkdir])
def test_what_is_no_file_is_not_read(saved, make_other):
    with unharmed() as job:
        for path in (tensor_file(saved, "momentum"), saved / "manifest.json"):
            path.unlink()
            make_other(path)
            refuse_load(job, saved, "data_loss", path.name)


def test_files_that_are_missing_or_from_another_save(saved, tmp_path):
    save_toy(tmp_path / "other", 2)
    path = tensor_file(saved, "squares")
    with unharmed() as job:
        shutil.copy(tensor_file(tmp_path / "other", "squares"), path)
        refuse_load(job, saved, "data_loss", path.name)
        path.unlink()
        refuse_load(job, saved, "data_loss", path.name)
        shutil.rmtree(path.parent)
        refuse_load(job, saved, "data_loss", path.parent.name)
        (saved / "manifest.json").unlink()
        refuse_load(job, saved, "not_found", str(saved))
        saved.rmdir()
        refuse_load(job, saved, "not_found", str(saved))
    assert not saved.exists()


@on_each_backend
def test_a_newer_format_is_refused_with_both_versions(placement, servers, saved):
    with rewritten_manifest(saved) as manifest:
        manifest |= {"version": 27, "keys": "in some new way"}
    with unharmed(placement, servers) as job:
        refuse_load(job, saved, "failed_precondition", "27", " 1")
        before = contents(saved)
        job.refused(lambda kv: kv.save(saved), "failed_precondition", "27", "another folder")
        assert contents(saved) == before


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["optimizers"][0].update(rule="Shampoo"),
        lambda m: m["optimizers"][0].update(warm_up=10),
        lambda m: m["keys"][1].update(dtype="float8"),
        lambda m: m["keys"][1]["offsets"].update(scales=8),
    ],
)
def test_what_a_later_release_has_added_is_not_called_damage(saved, edit):
    with rewritten_manifest(saved) as manifest:
        edit(manifest)
    with unharmed() as job:
        refuse_load(job, saved, "failed_precondition", "Upgrade gradkv")


def test_a_thread_that_is_blocked_in_a_push_refuses_a_save_and_fails_nothing(folder):
    ones = np.ones(6 * MIB, np.float32)  # The fourth waits for room, and so for rank 1.
    with Job(LOCAL) as job, ThreadPoolExecutor(1) as thread:
        job.each(lambda kv: kv.init("w", ones))
        ahead, *others = job.stores
        pushes = thread.submit(lambda: [ahead.push("w", ones) for _ in range(4)])
        while ahead.memory()[0]["staging"] < 3 * ones.nbytes:
            time.sleep(0.01)
        time.sleep(0.3)
        job.refused(lambda kv: kv.save(folder), "failed_precondition", "rank 0")
        job.each(lambda kv: kv in others and [kv.push("w", ones) for _ in range(4)])
        pushes.result()
        job.save(folder)
        assert (ahead.pull("w") == len(job.stores)).all()


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(folder="../elsewhere"),
        lambda m: m["files"].pop("squares"),
        lambda m: m["files"]["value"].update(checksums=[]),
        lambda m: m["keys"].append(m["keys"][0]),
        lambda m: m["keys"][1].update(name="x" * 257),
        lambda m: m["keys"][1].update(name="new", dtype="bool"),
        lambda m: m["keys"][1].update(name="new", dtype="int32"),
        lambda m: m["keys"][1].update(name="new", shape=[2**32, 2**32]),
        lambda m: m["keys"][1].update(name="new", shape=[-1]),
        lambda m: m["keys"][1].update(name="new", shape=[1] * 17),
        lambda m: m["keys"][1].update(optimizer=9),
        lambda m: m["keys"][1].update(steps=-1),
        lambda m: m["keys"][1].update(steps=2**64 - 1),
        lambda m: m["keys"][1]["offsets"].update(value=m["files"]["value"]["bytes"] - 4),
        lambda m: m["keys"][1]["offsets"].update(value=2**64 - 4),
        lambda m: m["keys"][1]["offsets"].pop("value"),
        lambda m: m["optimizers"][0].update(lr=None),
        lambda m: m.update(default_optimizer=9),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused_whatever_its_checksum(saved, edit):
    shutil.copytree(tensor_file(saved, "value").parent, saved.parent / "elsewhere")
    with rewritten_manifest(saved) as manifest:
        edit(manifest)
    with unharmed() as job:
        refuse_load(job, saved, "data_loss", "manifest.json")


def test_a_manifest_past_its_limit_is_not_read(saved):
    os.truncate(saved / "manifest.json", 256 * MIB + 1)
    with unharmed() as job:
        refuse_load(job, saved, "resource_exhausted", "256")


@on_each_backend
@pytest.mark.parametrize(
    ("bias", "phrase"),
    [(np.zeros((7, 1), np.float32), "float32[7,1]"), (np.zeros(7, np.int32), "int32[7]")],
    ids=["shape", "dtype"],
)
def test_a_key_of_another_shape_or_dtype(placement, servers, folder, bias, phrase):
    with gradkv.create("local") as kv:
        kv.init(["new", "weight", "bias"], [np.ones(1), np.ones(TOY["weight"], np.float32), bias])
        kv.save(folder)
    with unharmed(placement, servers) as job:
        refuse_load(job, folder, "failed_precondition", '"bias"', phrase, "float32[7]")
        job.refused(lambda kv: kv.pull("new"), "not_found")


@on_each_backend
@pytest.mark.parametrize("call", [gradkv.Store.save, gradkv.Store.load])
@pytest.mark.parametrize("ahead", [0, 1])
def test_ranks_that_have_pushed_unevenly(placement, servers, saved, call, ahead):
    def push(kv, rank):
        if kv.rank == rank:
            kv.push(list(TOY), [shares(kv, eighths(2, shape)) for shape in TOY.values()])

    before = contents(saved)
    with Job(placement, servers) as job:
        job.each(start_toy, 1)
        job.each(push, ahead)
        job.refused(lambda kv: call(kv, saved), "failed_precondition", '"weight"')
        job.each(push, 1 - ahead)
        assert job.agreed(toy_state) == toy_after(2)
    assert contents(saved) == before


@on_each_backend
def test_ranks_that_ask_for_different_things(placement, servers, saved, tmp_path):
    other = shutil.copytree(saved, tmp_path / "other")
    before = contents(tmp_path)
    with unharmed(placement, servers) as job:
        for call in (gradkv.Store.save, gradkv.Store.load):
            job.refused(
                lambda kv, call=call: call(kv, [saved, other][kv.rank]),
                "failed_precondition",
                str(saved),
                str(other),
            )
        job.refused(lambda kv: [kv.save, kv.load][kv.rank](saved), "failed_precondition", "load")
    assert contents(tmp_path) == before


def test_metadata_that_cannot_be_saved_is_refused_on_every_rank(folder):
    def save(metadata):
        return lambda kv: kv.save(folder, metadata if kv.rank == 0 else None)

    (circular := []).append(circular)
    with unharmed() as job:
        for metadata in ({"weights": np.zeros(3)}, {(1, 2): 3}, [{"at": {30: 1}}], circular):
            job.refused(save(metadata), "invalid_argument", "metadata")
        job.refused(save("x" * MIB), "resource_exhausted", "1.0 MiB")
        assert not folder.exists()
        job.each(save("x" * (MIB - 2)))
        assert job.load(folder) == "x" * (MIB - 2)


@pytest.fixture
def large(folder):
    """The toy model, and a key of 8 MiB that has as much again in each of two arrays of state."""
    with gradkv.create("local") as kv:
        start_toy(kv, 3)
        kv.init("large", gradient := np.ones(2 * MIB, np.float32))
        kv.push("large", gradient)
        kv.save(folder)
    return folder


def refuse_for_memory(job, folder):
    refuse_load(job, folder, "resource_exhausted")
    job.refused(lambda kv: kv.pull("large"), "not_found")


@pytest.mark.parametrize("placement", [LOCAL, DEVICE], ids=str)
@pytest.mark.parametrize("limit", ["3MiB", "10MiB"], ids=["for the value", "for the state"])
def test_too_little_memory(placement, large, limit):
    with unharmed(placement, memory_limit=limit) as job:
        refuse_for_memory(job, large)


def test_too_little_memory_on_one_server(servers, large):
    with Server("--memory-limit", "8MiB") as small, unharmed(SERVED, [servers[0], small]) as job:
        held = servers[0].status()["memory"]["weights"]
        refuse_for_memory(job, large)
        assert servers[0].status()["memory"]["weights"] == held


def test_keys_past_the_limit(saved):
    with gradkv.create("local") as kv:
        kv.init(list(range(65_535)), [np.zeros(0, np.int8)] * 65_535)
        with raises("resource_exhausted", "65536"):
            kv.load(saved)
        with raises("not_found"):
            kv.pull("weight")


@on_each_backend
def test_a_failed_or_closed_store_saves_nothing(placement, servers, saved):
    before = read_manifest(saved)
    with Job(placement, servers) as job:
        job.each(start_toy, 1)
        staying, leaving = job.stores
        leaving.close()
        for call in (gradkv.Store.save, gradkv.Store.load):
            with raises("failed_precondition", "closed"):
                call(leaving, saved)
            with raises("aborted", "rank 1"):
                call(staying, saved)
    assert read_manifest(saved) == before
