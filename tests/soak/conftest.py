"""Long runs, which `make soak` makes and CI does not."""

from pathlib import Path

import pytest

LIMIT_S = 3600


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(LIMIT_S))  # A test's own marker comes first.
