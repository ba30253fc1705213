"""Whatever befalls a save, its folder holds the old checkpoint or the new one, whole.

Functions that take no fixtures run in a process of their own, under disk_shim.cc.
"""

import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_support import (
    ALONE,
    BLOCK,
    LOCAL,
    MIB,
    Job,
    contents,
    expect_one_checkpoint,
    on_each_backend,
    read_manifest,
    save_toy,
    saved_toy_steps,
    start_toy,
    tensor_file,
    toy_after,
    toy_state,
    train_toy,
)
from disk import CTRL_C, hooked, shimmed_process, small_disk

import gradkv
from support.errors import raises

OLD, NEW = 1, 2  # Steps of the toy model.


@pytest.fixture(scope="module")
def run():
    with shimmed_process() as made:
        yield made


@pytest.fixture
def addresses(servers):
    """What another process needs to know of the servers."""
    return [SimpleNamespace(address=server.address) for server in servers]


def outcomes(job, call, *arguments):
    errors = [future.exception() for future in job.start(call, *arguments)]
    return [error and error.code for error in errors]


def save_until_killed(folder, last_call=None):
    def hook(number, *_):
        if number == last_call:
            os.kill(os.getpid(), signal.SIGKILL)

    with hooked(folder.parent, hook) as calls:
        save_toy(folder, NEW)
    return calls


def test_everything_is_on_disk_before_the_manifest_names_it(run, folder):
    """Power loss cannot be staged, so this checks the order that makes it harmless."""
    first = run(save_until_killed, folder)
    assert ("fsync", ".") in first  # The new folder's own name.
    calls = run(save_until_killed, folder)
    tensors = f"checkpoint/{read_manifest(folder)['folder']}"
    commit = calls.index(("renameat", "checkpoint/manifest.json"))
    before, after = calls[:commit], calls[commit + 1 :]
    last_call = {path: call for call, path in before}
    written = {path for call, path in before if call == "write"}
    assert len(written) == 4
    assert {last_call[path] for path in [*written, tensors]} == {"fsync"}
    assert "unlinkat" not in last_call.values()
    assert after[0] == ("fsync", "checkpoint")
    assert {call for call, _ in after[1:]} == {"unlinkat"}


def test_a_kill_at_any_step_leaves_the_old_or_the_new(run, folder):
    save_toy(folder, OLD)
    calls = run(save_until_killed, folder)
    commit = [call for call, _ in calls].index("renameat")
    for number in range(len(calls)):
        save_toy(folder, OLD)
        expect_one_checkpoint(folder)  # It has removed what the last kill left.
        assert run(save_until_killed, folder, number) == signal.SIGKILL
        assert saved_toy_steps(folder) == (NEW if number > commit else OLD), calls[number]


def test_a_kill_in_the_first_save_leaves_nothing_to_load(run, folder):
    calls = [call for call, _ in run(save_until_killed, folder)]
    shutil.rmtree(folder)
    for number in range(calls.index("renameat") + 1):
        shutil.rmtree(folder, ignore_errors=True)
        assert run(save_until_killed, folder, number) == signal.SIGKILL
        with gradkv.create("local") as kv, raises("not_found"):
            kv.load(folder)
        save_toy(folder, OLD)
        expect_one_checkpoint(folder)


def fail_each_call(folder, number, code):
    with Job(LOCAL) as job:
        job.each(start_toy, NEW)
        save_toy(folder, OLD)
        with hooked(folder) as calls:
            job.save(folder, NEW)
        commit = [call for call, _ in calls].index("renameat")
        for failing, call in enumerate(calls):
            if call[0] == "pread":  # An old manifest that cannot be read is saved over.
                continue
            save_toy(folder, OLD)
            before = contents(folder)
            with hooked(folder, lambda at, *_, failing=failing: -number * (at == failing)):
                verdicts = outcomes(job, gradkv.Store.save, folder, NEW)
            # Until the folder is synced the new checkpoint may be lost. Then only tidying is left.
            assert verdicts == [code if failing <= commit + 1 else None] * 2, (call, verdicts)
            assert saved_toy_steps(folder) == (NEW if failing > commit else OLD), call
            assert failing >= commit or contents(folder) == before, call
        job.each(train_toy, [NEW])
        return job.agreed(toy_state)


@pytest.mark.parametrize(
    ("number", "code"), [(errno.EIO, "internal"), (errno.EDQUOT, "resource_exhausted")]
)
def test_an_error_at_any_step_reaches_all_ranks_and_training_goes_on(run, folder, number, code):
    assert run(fail_each_call, folder, number, code) == toy_after(NEW + 1)


def save_and_load_in_scraps(folder):
    def hook(number, call, _):
        return (
            -errno.EINTR if number % 2 == 0 and call != "unlinkat" else [7, 20_001][number % 3 > 0]
        )

    with hooked(folder, hook) as calls:
        save_toy(folder, NEW)
        return saved_toy_steps(folder), {call for call, _ in calls}


def test_short_and_interrupted_calls_are_finished(run, folder):
    steps, calls = run(save_and_load_in_scraps, folder)
    assert steps == NEW
    assert {"write", "pread"} <= calls


def use_a_slow_disk(folder, placement, servers, timeout):
    """Each call spends longer than `timeout` on the disk, a little at a time."""
    blocks = 8

    def hook(_, call, path):
        if path.endswith("value.safetensors") and call != "fsync":
            time.sleep(timeout / blocks)

    values = np.arange(blocks * BLOCK // 4, dtype=np.int32)
    with Job(placement, servers, timeout=timeout) as job:
        job.each(gradkv.Store.init, "w", values)
        with hooked(folder, hook) as saving:
            job.save(folder)
        job.each(gradkv.Store.push, "w", values)
        with hooked(folder, hook) as loading:
            job.load(folder)
        assert all(np.array_equal(each, values) for each in job.each(gradkv.Store.pull, "w"))
    return min(len(saving), len(loading)) > blocks


def test_the_timeout_counts_only_time_with_no_progress(run, folder, addresses):
    assert run(use_a_slow_disk, folder, LOCAL, addresses, 1.5)


def stall_the_disk(folder, placement, servers):
    noticed = threading.Event()

    def hook(_, call, __):
        if call == "write":
            noticed.wait(60)

    with Job(placement, servers, timeout=1) as job, hooked(folder, hook):
        job.each(start_toy)
        saving, waiting = job.start(gradkv.Store.save, folder, 0)
        with raises("deadline_exceeded", "save", "rank 0"):
            waiting.result()
        noticed.set()
        return saving.exception().code


def test_a_disk_that_stalls_fails_the_job_at_the_timeout(run, folder, addresses):
    save_toy(folder, OLD)
    assert run(stall_the_disk, folder, LOCAL, addresses) == "deadline_exceeded"
    assert saved_toy_steps(folder) == OLD
    expect_one_checkpoint(folder)


def press_ctrl_c(folder, placement, servers, name, call):
    """Rank 0 runs on the main thread, which is the one that Python interrupts."""
    with Job(placement, servers) as job, ThreadPoolExecutor(1) as thread:
        job.each(start_toy, NEW)
        first, second = job.stores
        other = thread.submit(getattr(second, name), folder)
        hook = hooked(folder, lambda _, made, path: CTRL_C * (made == call and "tensors" in path))
        with hook, pytest.raises(KeyboardInterrupt):
            getattr(first, name)(folder)
        return other.exception().code


@on_each_backend
@pytest.mark.parametrize(("name", "call"), [("save", "write"), ("load", "pread")])
def test_ctrl_c_stops_every_rank_and_keeps_the_old(run, folder, placement, addresses, name, call):
    save_toy(folder, OLD)
    before = contents(folder)
    assert run(press_ctrl_c, folder, placement, addresses, name, call) == "cancelled"
    assert contents(folder) == before


def visit_during_a_save(folder):
    """Before each of its steps, another job loads the folder, and tries to save there."""
    seen = []

    def visit():
        (verdict,) = outcomes(rival, gradkv.Store.save, folder)
        seen.append((saved_toy_steps(folder), verdict))

    def hook(*_):
        if threading.current_thread() is threading.main_thread():
            visit()

    with gradkv.create("local") as kv, Job() as rival:
        start_toy(kv, NEW)
        with hooked(folder, hook):
            kv.save(folder, NEW)
    return seen


def test_during_a_save_others_may_load_and_may_not_save(run, folder):
    save_toy(folder, OLD)
    loaded, verdicts = zip(*run(visit_during_a_save, folder), strict=True)
    assert set(verdicts) == {"failed_precondition"}
    assert list(loaded) == sorted(loaded)
    assert set(loaded) == {OLD, NEW}


def replace_during_each_read(folder):
    with hooked(folder) as reads:
        saved_toy_steps(folder)
    seen = []
    for chosen in range(len(reads)):
        save_toy(folder, OLD)
        with hooked(folder, lambda at, *_, chosen=chosen: at == chosen and save_toy(folder, NEW)):
            seen.append(saved_toy_steps(folder))
    return seen


def test_a_load_outlives_a_save_that_replaces_its_files(run, folder):
    save_toy(folder, OLD)
    assert set(run(replace_during_each_read, folder)) == {OLD, NEW}


def damage_once_verified(folder):
    path = tensor_file(folder, "momentum")
    with hooked(folder) as reads:
        saved_toy_steps(folder)
    last = max(number for number, (_, name) in enumerate(reads) if name.endswith(path.name))

    def hook(number, *_):
        if number == last:
            path.write_bytes(path.read_bytes()[:-1] + b"?")

    with Job(LOCAL) as job, hooked(folder, hook):
        return outcomes(job, gradkv.Store.load, folder) + outcomes(job, gradkv.Store.barrier)


def test_a_file_that_changes_while_it_is_applied_fails_the_store(run, folder):
    save_toy(folder, OLD)
    assert run(damage_once_verified, folder) == ["data_loss"] * 4


@on_each_backend
def test_a_full_disk_keeps_the_old_and_training_goes_on(placement, servers, tmp_path):
    with small_disk(tmp_path, "1m") as (disk, _), Job(placement, servers) as job:
        folder, filler = disk / "checkpoint", disk / "filler"
        job.each(start_toy, OLD)
        job.save(folder, OLD)
        before = contents(folder)
        job.each(train_toy, [OLD])
        filler.write_bytes(bytes(shutil.disk_usage(disk).free - MIB // 8))
        job.refused(lambda kv: kv.save(folder, NEW), "resource_exhausted", str(folder))
        assert contents(folder) == before
        filler.unlink()
        job.each(train_toy, [NEW])
        job.save(folder, NEW + 1)
        assert saved_toy_steps(folder) == NEW + 1


def test_what_killed_saves_left_does_not_fill_the_disk(run, tmp_path):
    with small_disk(tmp_path, "600k") as (disk, _):  # Room for two checkpoints.
        folder = disk / "checkpoint"
        save_toy(folder, OLD)
        shutil.copytree(tensor_file(folder, "value").parent, folder / "tensors-0123456789abcdef")
        save_toy(folder, NEW)
        expect_one_checkpoint(folder)


def test_a_read_only_disk_loads_and_refuses_a_save(tmp_path):
    with small_disk(tmp_path, "1m") as (disk, read_only), Job(ALONE) as job:
        save_toy(disk / "checkpoint", OLD)
        assert job.load(read_only / "checkpoint") == OLD
        for path in (read_only / "checkpoint", read_only / "new"):
            job.refused(lambda kv, path=path: kv.save(path), "permission_denied", str(path))
        assert job.agreed(toy_state) == toy_after(OLD)
