"""Fixtures for tests that start gradkv-server."""

import contextlib
import socket

import pytest

import gradkv  # noqa: F401 (Its import can abort once raw_client has loaded grpc_tools.)
from support.namespaces import private_namespace
from support.servers import Server


@pytest.fixture
def start_server():
    """Starts a `Server`, which is killed when the test ends."""
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(Server(*flags, **options))


@pytest.fixture(scope="module")
def shared_server():
    """One server for the tests of a file that leave nothing on it but failures."""
    with Server("--memory-limit", "256MiB") as server:
        yield server


@pytest.fixture
def private_network():
    """A prefix that runs a command in a network namespace with nothing but its own loopback."""
    with private_namespace("--net", "ip link set lo up") as pid:
        yield ("nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials")


@pytest.fixture
def dead_address():
    """A loopback address that stays this test's own, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
