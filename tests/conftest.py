"""Applies to every folder of tests."""

import pytest

pytest.register_assert_rewrite("support")

from support.environment import clear_outside_settings  # noqa: E402

clear_outside_settings()
