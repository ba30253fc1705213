"""Long runs, which `make soak` makes and CI does not. They borrow the other folders' helpers."""

import os
import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[1] / name) for name in ("faults", "servers", "python")]
pytest.register_assert_rewrite("crew", "fleet", "workers", "store_support")

OUTSIDE_PREFIXES = (
    *("TORCHELASTIC_", "MASTER_", "OMPI_COMM_", "PMIX_", "SLURM_", "DMLC_"),
    *("GRADKV_TOKEN", "GRADKV_TLS_"),
)
OUTSIDE_NAMES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("GRADKV_JOB", "GRADKV_SERVERS", "GRADKV_HOST_SUM", "GRADKV_KEEPALIVE"),
}
LIMIT_S = 3600


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(LIMIT_S))  # A test's own marker comes first.


@pytest.fixture(scope="module", autouse=True)
def _no_outside_job():
    """The suite may run under a launcher, or beside real servers that it must not reach."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name in OUTSIDE_NAMES or name.startswith(OUTSIDE_PREFIXES):
                patch.delenv(name)
        yield
