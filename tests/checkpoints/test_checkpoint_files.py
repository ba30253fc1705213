"""What a checkpoint's files hold, as other programs read them, and where they may be put."""

import codecs
import json
import os
import shutil
import stat

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import xxhash
import zoo
from checkpoint_support import (
    BLOCK,
    LOCAL,
    Job,
    checksum_of,
    contents,
    expect_one_checkpoint,
    on_each_backend,
    read_manifest,
    save_toy,
    saved_toy_steps,
    start_toy,
    tensor_file,
)

import gradkv
from support.errors import raises

PLAIN_KEYS = ["../x", "/etc/x", ".", "a b", 'q"\\', "é\U0001f600", "k" * 256, "manifest.json", "3"]
HEX_KEYS = ["__metadata__", "hex:61", "line\nbreak", "nul\0", "\x1b[0m", "\x01" * 256]


@on_each_backend
def test_safetensors_reads_what_torch_optim_would_hold(placement, servers, folder):
    with Job(placement, servers) as job:
        job.each(zoo.start)
        job.each(zoo.train, range(3))
        job.save(folder)
    manifest = read_manifest(folder)
    found = {part.key: {} for part in zoo.ZOO}
    for array in ("value", "squares", "momentum", "extra", "master"):
        for key, tensor in safetensors.torch.load_file(tensor_file(folder, array)).items():
            found[key][array] = tensor
    zoo.expect_as_torch(found, 3)

    for part, key in zip(zoo.ZOO, manifest["keys"], strict=True):
        assert (key["name"], key["dtype"], key["shape"]) == (part.key, part.dtype, [*part.shape])
        rule = manifest["optimizers"][key["optimizer"]]
        assert rule["rule"].lower() == part.rule.lower()
        options = part.options_at(2)
        options |= zip(("beta1", "beta2"), options.pop("betas", ()), strict=False)
        assert {name: rule[name] for name in options} == options
        if part.rule != "Sum":
            assert key["steps"] == len(set(part.steps) & {0, 1, 2}), part.key


def test_sizes_offsets_and_checksums_are_as_documented(folder):
    values = {
        "odd": np.arange(3, dtype=np.int8),
        "long": np.arange(BLOCK // 2 + 5, dtype=np.float32),
        "wide": np.arange(3, dtype=np.float64),
    }
    with gradkv.create("local") as kv:
        kv.init(list(values), list(values.values()))
        kv.save(folder, {"note": " spaces  count "})
    text = (folder / "manifest.json").read_text()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["version"]) == ("gradkv-checkpoint", 1)
    assert manifest["checksum"] == checksum_of(text)

    data = tensor_file(folder, "value").read_bytes()
    blocks = [xxhash.xxh3_64_hexdigest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
    assert manifest["files"] == {"value": {"bytes": len(data), "checksums": blocks}}
    opened = safetensors.numpy.load_file(tensor_file(folder, "value"))
    for key, value in zip(manifest["keys"], values.values(), strict=True):
        offset = key["offsets"]["value"]
        assert offset % value.itemsize == 0  # So that a mapping of the file can be used in place.
        assert data[offset : offset + value.nbytes] == value.tobytes()
        assert np.array_equal(opened[key["name"]], value)
    expect_one_checkpoint(folder)


def test_any_key_survives_and_none_becomes_a_path(tmp_path, folder):
    keys = PLAIN_KEYS + HEX_KEYS
    with gradkv.create("local") as kv:
        kv.init(keys, [np.array([number]) for number in range(len(keys))])
        kv.save(folder)
    with gradkv.create("local") as kv:
        kv.load(folder)
        assert [value.item() for value in kv.pull(keys)] == list(range(len(keys)))
        assert kv.pull(3).item() == keys.index("3")
    names = PLAIN_KEYS + [f"hex:{key.encode().hex()}" for key in HEX_KEYS]
    opened = safetensors.numpy.load_file(tensor_file(folder, "value"))
    assert [opened.pop(name).item() for name in names] == list(range(len(keys)))
    assert not opened
    assert list(tmp_path.iterdir()) == [folder]
    expect_one_checkpoint(folder)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: json.dumps(json.loads(text), indent="\t").encode() + b"\n\n",
    ],
    ids=["CRLF", "BOM", "indented"],
)
def test_a_manifest_survives_an_editor(folder, edit):
    save_toy(folder, 1)
    path = folder / "manifest.json"
    path.write_bytes(edit(path.read_bytes()))
    assert saved_toy_steps(folder) == 1
    save_toy(folder, 2)
    expect_one_checkpoint(folder)


@pytest.mark.parametrize("name", ["two words", "a/b/c", "slash/", "é\n", os.fsdecode(b"\xff\xfe")])
@pytest.mark.parametrize("spell", [str, os.fsencode])
def test_a_folder_may_have_any_name(tmp_path, monkeypatch, name, spell):
    monkeypatch.chdir(tmp_path)
    save_toy(spell(name), 1)
    expect_one_checkpoint(tmp_path / name)
    assert saved_toy_steps(tmp_path / name) == 1
    with Job(LOCAL) as job:
        job.refused(lambda kv: kv.load(spell(f"{name}-not")), "not_found")


def test_a_folder_may_be_linked_copied_and_moved(tmp_path, folder):
    folder.mkdir()
    (link := tmp_path / "latest").symlink_to(folder)
    save_toy(link, 1)
    assert link.is_symlink()
    shutil.copytree(folder, tmp_path / "links", copy_function=os.symlink)
    assert saved_toy_steps(tmp_path / "links") == 1
    shutil.copytree(folder, tmp_path / "hard links", copy_function=os.link)
    save_toy(link, 2)
    assert saved_toy_steps(folder.rename(tmp_path / "moved")) == 2
    assert saved_toy_steps(tmp_path / "hard links") == 1


def test_files_take_the_umask(folder):
    before = os.umask(0o027)
    try:
        save_toy(folder, 1)
    finally:
        os.umask(before)
    for path in [folder, *folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640), path


def test_a_save_removes_only_its_own_files(tmp_path, folder):
    save_toy(folder, 1)
    old = read_manifest(folder)["folder"]
    mine = [
        "notes.txt",
        "value.safetensors",
        "manifest.json.bak",
        "tensors-mine/value.safetensors",
        "tensors-0123456789abcdef.keep/value.safetensors",
        f"{old}/notes.txt",
        "../elsewhere/value.safetensors",
    ]
    for name in mine:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (link := folder / "tensors-0123456789abcdef").symlink_to(tmp_path / "elsewhere")
    save_toy(folder, 2)
    assert [(folder / name).read_text() for name in mine] == mine
    assert link.is_symlink()
    assert os.listdir(folder / old) == ["notes.txt"]
    assert saved_toy_steps(folder) == 2


@pytest.mark.parametrize("text", ['{"outputs": ["gradkv-checkpoint"], "version": 1}', "[1]", "?"])
def test_another_programs_manifest_is_left_alone(folder, text):
    folder.mkdir()
    (folder / "manifest.json").write_text(text)
    with Job(LOCAL) as job:
        job.each(start_toy)
        job.refused(lambda kv: kv.save(folder), "already_exists", "manifest.json")
    assert contents(folder) == {"manifest.json": text.encode()}


def test_a_damaged_checkpoint_can_be_saved_over(folder):
    save_toy(folder, 1)
    path = folder / "manifest.json"
    path.write_bytes(path.read_bytes()[:200])
    save_toy(folder, 2)
    assert saved_toy_steps(folder) == 2
    expect_one_checkpoint(folder)


@pytest.mark.parametrize("call", [gradkv.Store.save, gradkv.Store.load])
def test_what_is_no_folder_is_refused(tmp_path, call):
    (file := tmp_path / "model.pt").write_text("mine")
    with gradkv.create("local") as kv:
        for path in (file, file / "below"):
            with raises("invalid_argument", str(file)):
                call(kv, path)
        for path in ("", None, 3, f"{tmp_path}/a\0b", tmp_path / ("n" * 300)):
            with raises("invalid_argument"):
                call(kv, path)
    assert contents(tmp_path) == {"model.pt": b"mine"}
