"""These tests run in build/mxnet, by `make test-mxnet`."""

import os
import warnings

import pytest

from support.environment import clear_outside_settings

# MXNet reads its variables on import, and a DMLC_ROLE of "server" would make that import serve.
clear_outside_settings("MXNET_")
os.environ |= {"OMP_NUM_THREADS": "1", "MXNET_STORAGE_FALLBACK_LOG_VERBOSE": "0"}

pytest.register_assert_rewrite("gluon_support")

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # MXNet's own, on import.
    import gradkv.mxnet


@pytest.fixture
def create():
    """Makes stores that are closed when the test ends."""
    made = []

    def make(name="local", **options):
        made.append(gradkv.mxnet.create(name, timeout=30, **options))
        return made[-1]

    yield make
    for kv in made:
        kv.store.close()
