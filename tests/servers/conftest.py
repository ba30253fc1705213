"""Fixtures for tests that start gradkv-server."""

import contextlib
import os
import socket
import subprocess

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


@pytest.fixture(scope="module")
def shared_server(_no_outside_job):
    """One server for the tests of a file that leave nothing on it but failures."""
    with Server("--memory-limit", "256MiB") as server:
        yield server


@pytest.fixture
def private_network():
    """A prefix that runs a command in a network namespace with nothing but its own loopback."""
    script = "ip link set lo up && echo ready && exec cat"
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if (line := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"namespaces are not permitted here: {line}")
        yield ("nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials")


@pytest.fixture
def dead_address():
    """A loopback address that stays this test's own, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
