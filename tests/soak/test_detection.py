"""How long each fault takes to be named, with the default settings. It prints what it measures."""

import random
import signal
import time
import uuid

import pytest

from support.backends import ROUTES, options_of
from support.injection import Fault
from support.namespaces import network_or_skip
from support.servers import Server, await_nothing_held
from support.workers import NOTICE_S, Launcher, call_all, inject, launcher_on

KEEPALIVE_S = 30
ABOUT_S = 3  # What "about 30 s" allows.
REPEATS = 6
LENGTH = 2_000_000
TIMEOUT_S = 10  # In place of the default ten minutes, where that is what ends the wait.


@pytest.fixture(scope="module")
def pair():
    with Server() as first, Server() as second:
        yield first, second


def report(fault, seconds):
    print(f"\n{fault}: {min(seconds):.3f} to {max(seconds):.3f} s, in {len(seconds)} reports")


def start_training(launcher, workers):
    launcher.join(workers)
    call_all(workers, "init", length=LENGTH)
    call_all(workers, "train")
    return workers


def delays(workers, since, code, *phrases):
    """From `since` until each worker's call raised."""
    for worker in workers:
        assert worker.has_replied(2 * KEEPALIVE_S), "the worker hangs"
    return [worker.expect_error(code, *phrases)["time"] - since for worker in workers]


@pytest.mark.parametrize("backend", ROUTES)
@pytest.mark.parametrize("frozen", [False, True], ids=["plain", "rank 0 frozen"])
def test_a_dead_peer(pair, backend, frozen):
    seconds, moments = [], random.Random(1)
    for repeat in range(REPEATS):
        with Launcher(**options_of(backend, lambda: pair)) as launcher:
            workers = start_training(launcher, launcher.spawn(3))
            rank = 1 + repeat % 2 if frozen else repeat % 3
            victim = workers.pop(rank)
            if frozen:
                workers.pop(0).signal(signal.SIGSTOP)
            time.sleep(moments.uniform(0, 0.25))
            since = time.monotonic()
            victim.kill()
            seconds += delays(workers, since, "unavailable", f"rank {rank}")
    report(f"a dead peer on {backend}{', with rank 0 frozen' * frozen}", seconds)
    assert max(seconds) < NOTICE_S


def test_a_dead_server():
    seconds = []
    for repeat in range(REPEATS):
        with Server() as first, Server() as second, launcher_on(first, second) as launcher:
            workers = start_training(launcher, launcher.spawn(2))
            victim = (first, second)[repeat % 2]
            since = time.monotonic()
            victim.process.kill()
            seconds += delays(workers, since, "unavailable", victim.address)
    report("a dead server", seconds)
    assert max(seconds) < NOTICE_S


def test_a_frozen_server():
    with (
        Server() as healthy,
        Server() as frozen,
        launcher_on(healthy, frozen, timeout=600) as launcher,
    ):
        workers = start_training(launcher, launcher.spawn(2))
        since = time.monotonic()
        frozen.process.send_signal(signal.SIGSTOP)
        seconds = delays(workers, since, "unavailable", frozen.address)
        await_nothing_held(healthy)
    report("a frozen server", seconds)
    assert max(seconds) < KEEPALIVE_S + ABOUT_S


def test_a_partition():
    token = {"GRADKV_TOKEN": uuid.uuid4().hex}
    with network_or_skip() as network:
        home, *hosts = (network.add_host() for _ in range(3))
        with (
            Server("--listen", f"{home.ip}:0", env=token, prefix=home.prefix) as server,
            launcher_on(server, timeout=600) as launcher,
        ):
            workers = launcher.join([launcher.spawn(1, host.prefix, token)[0] for host in hosts])
            call_all(workers, "init", length=LENGTH)
            cut_off = inject(workers, Fault("partition", rank=1, step=5))
            call_all(workers, "train")
            since = cut_off.reply()["time"]
            near = delays(workers[:1], since, "unavailable", "rank 1")
            far = delays([cut_off], since, "unavailable", server.address)
            await_nothing_held(server)
    report("a partition, on the server's side", near)
    report("a partition, on the other side", far)
    assert max(near + far) < KEEPALIVE_S + ABOUT_S


def freeze_a_worker(launcher, code):
    workers = start_training(launcher, launcher.spawn(3))
    since = time.monotonic()
    workers.pop(1).signal(signal.SIGSTOP)
    return delays(workers, since, code, "rank 1")


@pytest.mark.parametrize("backend", ROUTES)
def test_a_frozen_worker_at_the_timeout(pair, backend):
    with Launcher(**options_of(backend, lambda: pair), timeout=TIMEOUT_S) as launcher:
        seconds = freeze_a_worker(launcher, "deadline_exceeded")
    report(f"a frozen worker on {backend}, with timeout={TIMEOUT_S:g}", seconds)
    assert TIMEOUT_S - 1 < min(seconds) <= max(seconds) < TIMEOUT_S + NOTICE_S


def test_a_frozen_worker_at_its_servers_keepalive(pair):
    with launcher_on(*pair, timeout=600) as launcher:
        seconds = freeze_a_worker(launcher, "unavailable")
    report("a frozen worker on distributed, with the default timeout", seconds)
    assert max(seconds) < KEEPALIVE_S + ABOUT_S
