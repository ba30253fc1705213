"""Fixtures for the tests of `save` and `load`."""

import contextlib
import os

import pytest

pytest.register_assert_rewrite("checkpoint_support", "zoo")

from checkpoint_support import Server  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def _no_outside_settings():
    """The suite may run beside real servers that it must not reach."""
    outside = ("GRADKV_SERVERS", "GRADKV_TOKEN", "GRADKV_TLS_", "GRADKV_LOG", "GROUP_RANK", "DMLC_")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(outside):
                patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def servers(_no_outside_settings):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server("--memory-limit", "1GiB")) for _ in range(3)]


@pytest.fixture
def folder(tmp_path):
    """It does not exist yet."""
    return tmp_path / "checkpoint"
