"""A few of the kills that tests/soak makes by the hundred."""

import pytest

from support.backends import BACKENDS
from support.random_kills import kill_and_resume


# https://github.com/apache/mxnet/issues/9709
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_killed_job_resumes_to_the_bits_of_an_unbroken_one(backend, tmp_path):
    kill_and_resume(backend, kills=3, root=tmp_path, seed=1)
