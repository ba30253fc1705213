"""Checks of the files in deploy/. `make deploy-check` runs them, with their tools on the PATH."""

import pytest
from cluster import Cluster

from support.namespaces import network_or_skip


@pytest.fixture
def cluster(tmp_path):
    with network_or_skip() as network, Cluster(network, tmp_path) as cluster:
        yield cluster
