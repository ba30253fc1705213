"""Which folder a path means, and what a save does with what it finds there."""

import fcntl
import os
import pwd
import shutil
from pathlib import Path

import pytest
from checkpoint_support import (
    LOCAL,
    Job,
    contents,
    expect_one_checkpoint,
    save_toy,
    saved_toy_steps,
    start_toy,
)

import gradkv
from support.errors import raises

CALLS = [gradkv.Store.save, gradkv.Store.load]


@pytest.fixture(autouse=True)
def _in_a_home_of_its_own(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "cache::my_fs://run"])
def test_a_url_is_refused(call, url):
    with Job(LOCAL) as job:
        job.each(start_toy)
        job.refused(lambda kv: call(kv, url), "invalid_argument", "URL")
    assert not os.listdir()


def test_a_tilde_is_the_home(tmp_path):
    save_toy("~/run", 2)
    assert saved_toy_steps(tmp_path / "home/run") == saved_toy_steps(Path("~/run")) == 2
    assert not os.listdir()
    user = pwd.getpwuid(os.getuid())
    way = os.path.relpath(tmp_path / "home/run", os.path.realpath(user.pw_dir))
    assert saved_toy_steps(f"~{user.pw_name}/{way}") == 2
    with raises("invalid_argument", "~nobody-at-all"):
        save_toy("~nobody-at-all/run", 1)


def test_a_folder_that_is_named_with_a_tilde_is_not_passed_over():
    save_toy("./~/run", 2)
    with raises("invalid_argument", "put ./ before"):
        saved_toy_steps("~/run")
    assert saved_toy_steps("./~/run") == 2


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("sample", [False, True], ids=["new", "version 1"])
def test_a_lost_manifest_is_data_loss_and_nothing_is_deleted(folder, call, sample):
    shutil.copytree(Path(__file__).with_name("v1"), folder) if sample else save_toy(folder, 2)
    (folder / "manifest.json").unlink()
    if sample:
        next(folder.glob("*/value.safetensors")).unlink()
    before = contents(folder)
    with Job(LOCAL) as job:
        job.each(start_toy)
        job.refused(lambda kv: call(kv, folder), "data_loss", "has lost its manifest.json")
    assert contents(folder) == before


@pytest.mark.parametrize(
    "text", ['{"name": "an app"}', '{"made_by": "gradkv-checkpoint"}', "name: app", "{}", "[]"]
)
def test_another_programs_manifest_stays_beside_tensors_too(folder, text):
    save_toy(folder, 1)
    (folder / "manifest.json").write_text(text)
    before = contents(folder)
    with raises("already_exists", "manifest.json"):
        save_toy(folder, 2)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "damage", [lambda t: b"", lambda t: bytes(len(t)), lambda t: t[:9], lambda t: t[:-40]]
)
def test_a_damaged_manifest_is_saved_over(folder, damage):
    save_toy(folder, 1)
    path = folder / "manifest.json"
    path.write_bytes(damage(path.read_bytes()))
    save_toy(folder, 2)
    assert saved_toy_steps(folder) == 2
    expect_one_checkpoint(folder)


def test_the_lock_is_on_a_file_as_nfs_needs(folder):
    folder.mkdir()
    with (folder / ".gradkv-lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with raises("failed_precondition", "another save"):
            save_toy(folder, 1)
    save_toy(folder, 1)
    expect_one_checkpoint(folder)
