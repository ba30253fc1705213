"""A few of the kills that tests/soak makes by the hundred."""

import pytest

pytest.register_assert_rewrite("random_kills")

from random_kills import kill_and_resume  # noqa: E402
from team import BACKENDS  # noqa: E402


# https://github.com/apache/mxnet/issues/9709
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_killed_job_resumes_to_the_bits_of_an_unbroken_one(backend, tmp_path):
    kill_and_resume(backend, kills=3, root=tmp_path, seed=1)
