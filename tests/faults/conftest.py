"""Fixtures for tests that kill, freeze and isolate the workers that they start."""

import functools

import pytest

from support.backends import options_of
from support.namespaces import unshare_prefix
from support.servers import Server, await_nothing_held
from support.workers import Launcher, ReusingLauncher


@pytest.fixture(scope="module")
def server_pair():
    with Server() as first, Server() as second:
        yield first, second
        for server in (first, second):  # However their jobs ended, they must have freed them.
            await_nothing_held(server)


@pytest.fixture(scope="session")
def _idle_workers():
    idle = []
    yield idle
    for worker, _ in idle:
        worker.close()


@pytest.fixture
def launcher(request, _idle_workers):
    """New workers of `local`, unless a mark from support/backends.py chooses others."""
    if not hasattr(request, "param"):
        with Launcher() as made:
            yield made
        return
    options = options_of(request.param, lambda: request.getfixturevalue("server_pair"))
    with ReusingLauncher(_idle_workers, **options) as made:
        yield made


@pytest.fixture
def unshare(launcher):
    """Makes a wrapper that gives a worker new namespaces, and runs `setup` in them first."""
    # Emulated devices find each other through /proc, which a user namespace would close to them.
    return functools.partial(unshare_prefix, map_root=launcher.options.get("type") != "device")
