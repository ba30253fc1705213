"""Checks of the files in deploy/. `make deploy-check` runs them, with their tools on the PATH."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/servers"))

from cluster import Cluster
from namespaces import Network, why_unavailable


@pytest.fixture
def cluster(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network, Cluster(network, tmp_path) as cluster:
        yield cluster
