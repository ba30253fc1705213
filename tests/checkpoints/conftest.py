"""Fixtures for the tests of `save` and `load`."""

import contextlib

import pytest

from support.servers import Server

pytest.register_assert_rewrite("checkpoint_support", "zoo")


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server("--memory-limit", "1GiB")) for _ in range(3)]


@pytest.fixture
def folder(tmp_path):
    """It does not exist yet."""
    return tmp_path / "checkpoint"
