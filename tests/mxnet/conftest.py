"""These tests run in build/mxnet, by `make test-mxnet`."""

import os
import warnings

import pytest

# MXNet reads its variables on import, and a DMLC_ROLE of "server" would make that import serve.
LAUNCHERS = ("TORCHELASTIC_", "MASTER_", "OMPI_COMM_", "PMIX_", "SLURM_", "DMLC_", "MXNET_")
NAMES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GRADKV_JOB", "GRADKV_SERVERS"}
for name in [name for name in os.environ if name in NAMES or name.startswith(LAUNCHERS)]:
    del os.environ[name]
os.environ |= {"OMP_NUM_THREADS": "1", "MXNET_STORAGE_FALLBACK_LOG_VERBOSE": "0"}

pytest.register_assert_rewrite("gluon_support", "store_support")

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
