"""Another user and another version, on the rendezvous socket of the test's own workers."""

import os
import socket
import struct
import time

import pytest

from support.backends import on_one_host
from support.processes import HANG_TIMEOUT_S, socket_names
from support.workers import call_all

NOBODY = 65534
LATER_HELLO = struct.pack("=I", 999).ljust(64, b"\0")  # Every version starts with its number.

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's worker")


def new_socket():
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(HANG_TIMEOUT_S)
    return made


def start_hosting(launcher, worker):
    """Starts rank 0's join, and returns the address on which it then waits."""
    launcher.send_create(worker, 0, 2)
    deadline = time.monotonic() + HANG_TIMEOUT_S
    while not (names := socket_names(worker)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    worker.expect_blocked()
    return "\0" + names.pop()[1:]


def learn_address(launcher, worker):
    """The address of the workers' store, which is left free."""
    address = start_hosting(launcher, worker)
    worker.kill()
    return address


@on_one_host
def test_rank_zero_refuses_another_protocol_with_both_versions(launcher):
    (worker,) = launcher.spawn(1)
    with new_socket() as later:
        later.connect(start_hosting(launcher, worker))
        later.send(LATER_HELLO)
        (own,) = struct.unpack_from("=I", later.recv(4096))
    worker.expect_error("failed_precondition", f"protocol {own}", "999")


@on_one_host
def test_a_rank_zero_of_another_protocol_is_refused_with_both_versions(launcher):
    first, worker = launcher.spawn(2)
    with new_socket() as later:
        later.bind(learn_address(launcher, first))
        later.listen()
        launcher.send_create(worker, 1, 2)
        with later.accept()[0] as link:
            (own,) = struct.unpack_from("=I", link.recv(4096))
            link.send(LATER_HELLO)
            worker.expect_error("failed_precondition", f"protocol {own}", "999")


@as_root
@on_one_host
def test_another_user_gets_no_memory_and_does_not_disturb_the_join(launcher):
    workers = launcher.spawn(2)
    call_all(workers, "become_user", uid=NOBODY)
    with new_socket() as stranger:
        stranger.connect(start_hosting(launcher, workers[0]))
        assert socket.recv_fds(stranger, 4096, 1)[:2] == (b"", [])
    launcher.send_create(workers[1], 1, 2)
    assert [worker.result() for worker in workers] == [None, None]
    call_all(workers, "init")
    assert call_all(workers, "step") == [[2], [2]]


@as_root
@on_one_host
def test_a_name_that_another_user_holds_is_refused_and_told_nothing(launcher):
    first, worker = workers = launcher.spawn(2)
    call_all(workers, "become_user", uid=NOBODY)
    with new_socket() as stranger:
        stranger.bind(learn_address(launcher, first))
        stranger.listen()
        for rank in (0, 1):
            launcher.send_create(worker, rank, 2)
            worker.expect_error("permission_denied", "another user")
            with stranger.accept()[0] as link:
                assert socket.recv_fds(link, 4096, 1)[:2] == (b"", [])


@as_root
def test_two_users_may_give_their_jobs_the_same_name(launcher):
    ours, theirs = launcher.start(2), launcher.spawn(2)
    call_all(theirs, "become_user", uid=NOBODY)
    call_all(launcher.join(theirs), "init")
    assert call_all(ours + theirs, "step") == [[4], [4], [2], [2]]
