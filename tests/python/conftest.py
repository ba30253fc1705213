"""Fixtures for all Python tests."""

import os
import socket
import uuid

import pytest

import gradkv

LAUNCHER_PREFIXES = ("TORCHELASTIC_", "MASTER_", "OMPI_COMM_", "PMIX_", "SLURM_", "DMLC_")
LAUNCHER_NAMES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GRADKV_JOB"}


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    """The suite may itself run under Slurm or mpirun, whose job its stores must not join."""
    for name in list(os.environ):
        if name in LAUNCHER_NAMES or name.startswith(LAUNCHER_PREFIXES):
            monkeypatch.delenv(name)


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
            reserved.bind(("127.0.0.1", 0))
        yield first.getsockname()[1], second.getsockname()[1]
