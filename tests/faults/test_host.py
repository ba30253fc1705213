"""What the store needs from its host, in containers too, and that it leaves nothing there."""

import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from support.backends import on, on_each_route, on_one_host
from support.processes import TESTS, shared_mappings, socket_names, unix_sockets
from support.workers import call_all


@pytest.fixture
def socket_dir():
    """Pytest's own folders can be too long for a socket's path."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@on("local", "device", "host_sum")
def test_all_that_a_job_holds_vanishes_with_its_processes(launcher):
    workers = launcher.start(2)
    names = set().union(*map(socket_names, workers))
    mappings = set().union(*map(shared_mappings, workers))
    assert {name[0] for name in names} == {"@"}
    assert {mapping.partition(":")[0] for mapping in mappings} == {"/memfd"}
    for worker in workers:
        worker.kill()
    assert not names & set(unix_sockets().values())
    launcher.start(2)


@on_each_route
def test_a_kill_leaves_no_file_in_tmp_or_dev_shm(launcher, unshare, tmp_path):
    if any(Path(path).resolve().is_relative_to("/tmp") for path in (sys.prefix, TESTS)):
        pytest.skip("a private /tmp would hide the code under test")
    # Only these workers see the folder in those places, so other programs' files cannot confuse.
    folder = shlex.quote(str(tmp_path))
    setup = f"mount --bind {folder} /dev/shm && mount --bind {folder} /tmp && cd /tmp"
    token = str(Path("~/.config/gradkv/token").expanduser())
    variables = {"TMPDIR": "/tmp", "HOME": "/tmp", "GRADKV_TOKEN_FILE": token}
    for worker in launcher.start(2, unshare("--mount", setup), variables):
        worker.kill()
    assert list(tmp_path.iterdir()) == []


@on("local", "device", "host_sum")
def test_a_store_gives_back_its_sockets_and_shared_memory(launcher):
    workers = launcher.join(launcher.spawn(2))
    call_all(workers, "init", shared=False)
    assert all(map(shared_mappings, workers))
    call_all(workers, "close")
    assert not any(map(socket_names, workers))
    call_all(workers, "drop_store")
    assert not any(map(shared_mappings, workers))


@on("local", "device", "host_sum")
def test_a_small_dev_shm_is_enough(launcher, unshare):
    workers = launcher.join(
        launcher.spawn(2, unshare("--mount", "mount -t tmpfs -o size=1m shm /dev/shm"))
    )
    assert call_all(workers, "shm_bytes") == [2**20] * 2
    call_all(workers, "init", length=4_000_000)
    assert call_all(workers, "step") == [[2], [2]]


@on_one_host
def test_ranks_in_separate_network_namespaces_are_told_the_fix(launcher, unshare):
    workers = launcher.spawn(2, unshare("--net"))
    for rank, worker in enumerate(workers):
        launcher.send_create(worker, rank, 2, timeout=0.5)
    for rank, worker in enumerate(workers):
        worker.expect_error("deadline_exceeded", f"rank {1 - rank}", "GRADKV_SOCKET_DIR")


@on_one_host
def test_a_socket_folder_joins_separate_network_namespaces(launcher, unshare, socket_dir):
    workers = launcher.start(2, unshare("--net"), {"GRADKV_SOCKET_DIR": socket_dir})
    workers[0].send("step")
    workers[1].kill()
    workers[0].expect_error("unavailable", "rank 1")


def test_containers_with_the_same_process_ids_see_a_death_past_a_frozen_rank_zero(
    launcher, unshare, socket_dir
):
    command, *rest = unshare("--net")
    container = [command, "--pid", "--kill-child", *rest]
    first, victim, waiter = launcher.start(3, container, {"GRADKV_SOCKET_DIR": socket_dir})
    task = Path(f"/proc/{first.process.pid}/task/{first.process.pid}")
    if not (task / "children").exists():
        pytest.skip("this kernel does not list a process's children")
    os.kill(int((task / "children").read_text()), signal.SIGSTOP)
    waiter.send("step")
    assert not waiter.has_replied(0.6), waiter.reply()  # Nobody is taken for dead.
    victim.kill()
    waiter.expect_error("unavailable", "rank 1")


def test_a_killed_jobs_socket_file_does_not_block_the_next(launcher, socket_dir):
    variables = {"GRADKV_SOCKET_DIR": socket_dir}
    for worker in launcher.start(2, variables=variables):
        worker.kill()
    call_all(launcher.start(2, variables=variables, timeout=5), "close")
    assert not [path for path in Path(socket_dir).iterdir() if path.is_socket()]
