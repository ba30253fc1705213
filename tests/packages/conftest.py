"""Fixtures for tests that use gradkv as it is installed, away from the checkout."""

import sys

import pytest

pytest.register_assert_rewrite("installation")

from installation import ROOT, Environment  # noqa: E402


@pytest.fixture(scope="session")
def wheel():
    wheels = list(ROOT.glob(f"dist/gradkv-*-cp3{min(sys.version_info.minor, 12)}-*.whl"))
    assert len(wheels) == 1, "Run `make wheel` first."
    return wheels[0]


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """An environment with the wheel, and this one's PyTorch, grpcio and NumPy."""
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install("--no-index", "--no-deps", wheel)
    environment.borrow_packages()
    return environment
