"""Fixtures for tests that kill, freeze and isolate the workers that they start."""

import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("crew")

from crew import Crew  # noqa: E402


@pytest.fixture
def crew():
    with Crew() as made:
        yield made


@pytest.fixture
def unshare():
    """Makes a wrapper that gives a worker new namespaces, and runs `setup` in them first."""

    def wrapper(flag, setup="true"):
        command = ["unshare", "--map-root-user", flag, "sh", "-c", f'{setup} && exec "$@"', "sh"]
        if not shutil.which("unshare"):
            pytest.skip("unshare is not installed")
        probe = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
        if probe.returncode != 0:
            pytest.skip(f"namespaces are not permitted here: {probe.stderr.strip()}")
        return command

    return wrapper
