"""Fixtures for all Python tests."""

import socket
import uuid

import pytest

import gradkv


@pytest.fixture
def job():
    """A job name that no other test or run has."""
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def kv():
    """A store with one worker."""
    with gradkv.create("local", timeout=30) as store:
        yield store


@pytest.fixture
def ports():
    """Two loopback ports that stay this test's own, for the addresses that name a job."""
    with socket.socket() as first, socket.socket() as second:
        for reserved in (first, second):
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A store may listen.
            reserved.bind(("127.0.0.1", 0))
        yield first.getsockname()[1], second.getsockname()[1]
