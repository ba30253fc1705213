"""Fixtures for tests that kill, freeze and isolate the workers that they start."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "servers"))
pytest.register_assert_rewrite("crew", "fleet")

from backends import ThriftyCrew, options_of  # noqa: E402
from crew import Crew  # noqa: E402
from fleet import Server  # noqa: E402


@pytest.fixture(scope="module")
def server_pair():
    with Server() as first, Server() as second:
        yield first, second
        for server in (first, second):  # However their jobs ended, they must have freed them.
            server.wait_for(lambda status: not status["jobs"] and not status["memory"]["total"])


@pytest.fixture(scope="session")
def _idle_workers():
    idle = []
    yield idle
    for worker, _ in idle:
        with worker.process:
            worker.process.kill()


@pytest.fixture
def crew(request, _idle_workers):
    """New workers of `local`, unless a mark from backends.py chooses others."""
    if not hasattr(request, "param"):
        with Crew() as made:
            yield made
        return
    options = options_of(request.param, lambda: request.getfixturevalue("server_pair"))
    with ThriftyCrew(_idle_workers, **options) as made:
        yield made


@pytest.fixture
def unshare(crew):
    """Makes a wrapper that gives a worker new namespaces, and runs `setup` in them first."""

    def wrapper(flag, setup="true"):
        # Emulated devices meet through /proc, which a user namespace would close to the others.
        user = [] if crew.options.get("type") == "device" else ["--map-root-user"]
        command = ["unshare", *user, flag, "sh", "-c", f'{setup} && exec "$@"', "sh"]
        if not shutil.which("unshare"):
            pytest.skip("unshare is not installed")
        probe = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
        if probe.returncode != 0:
            pytest.skip(f"namespaces are not permitted here: {probe.stderr.strip()}")
        return command

    return wrapper
