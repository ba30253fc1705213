"""Fixtures for tests that start gradkv-server."""

import contextlib
import os

import pytest

pytest.register_assert_rewrite("fleet")

from fleet import Server  # noqa: E402

OUTSIDE_PREFIXES = (
    *("TORCHELASTIC_", "MASTER_", "OMPI_COMM_", "PMIX_", "SLURM_", "DMLC_"),
    *("GRADKV_TOKEN", "GRADKV_TLS_"),
)
OUTSIDE_NAMES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("GRADKV_JOB", "GRADKV_SERVERS", "GRADKV_HOST_SUM", "GRADKV_KEEPALIVE", "GRADKV_LOG"),
}


@pytest.fixture(scope="module", autouse=True)
def _no_outside_job():
    """The suite may run under a launcher, or beside real servers that it must not reach."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name in OUTSIDE_NAMES or name.startswith(OUTSIDE_PREFIXES):
                patch.delenv(name)
        yield


@pytest.fixture
def start_server():
    """Starts a `fleet.Server`, which is killed when the test ends."""
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(Server(*flags, **options))
