"""A worker that closes its store under a blocked call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkv
from support.threads import job_on, on_each


def close_under_barrier(server, kv):
    """Returns the error of its barrier, once the server has seen it leave."""
    with ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(kv.barrier)
        server.wait_for(lambda status: status["jobs"][0]["waits"])
        kv.close()
    server.wait_for(lambda status: status["jobs"][0]["workers"][0]["left"])
    return blocked.exception()


@pytest.mark.parametrize("host_sum", [False, True])
def test_a_rank_that_reached_a_barrier_and_left_still_counts(start_server, host_sum):
    server = start_server()
    with job_on(server, workers=2, host_sum=host_sum) as (leaver, other):
        assert close_under_barrier(server, leaver).code == "failed_precondition"
        other.barrier()
        with pytest.raises(gradkv.Error, match=r"rank 0 closed .* rank 1 still needed it"):
            other.barrier()


def test_the_rank_that_never_came_is_the_one_named(start_server):
    server = start_server()
    with job_on(server, workers=3) as (leaver, absent, other):
        close_under_barrier(server, leaver)
        absent.close()
        with pytest.raises(gradkv.Error, match=r"rank 1 closed .* rank 2 still needed it"):
            other.barrier()


def test_a_hasty_close_that_loses_a_push_raises(start_server):
    server, value = start_server(), np.ones(8, "float32")
    with job_on(server, workers=2) as stores, ThreadPoolExecutor(1) as thread:
        on_each(stores, lambda kv: kv.init("w", value))
        thread.submit(stores[0].pushpull, "w", value)
        server.wait_for(lambda status: status["jobs"][0]["waits"])
        with pytest.raises(gradkv.Error, match="let calls end before closing") as caught:
            stores[0].close()
    assert caught.value.code == "cancelled"
    assert "its log" not in str(caught.value)
