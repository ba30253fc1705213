"""Several workers as threads of the test's process, and a check for errors."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradkv


def on_each_worker(workers, body, **options):
    """Runs `body(kv)` on every rank of a new job at once. Returns the results by rank."""
    options = {"job": uuid.uuid4().hex, "timeout": 30, **options}
    errors = []

    def run(rank):
        with gradkv.create("local", rank=rank, world_size=workers, **options) as kv:
            try:
                return body(kv)
            except BaseException as error:
                errors.append(error)
                raise

    with ThreadPoolExecutor(workers) as threads:
        futures = [threads.submit(run, rank) for rank in range(workers)]
    if errors:
        raise errors[0]  # The later ones only say that its rank has left.
    return [future.result() for future in futures]


@contextlib.contextmanager
def two_stores(job):
    """Ranks 0 and 1 of one job, for a test that orders their calls itself."""
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(gradkv.create, "local", rank=1, world_size=2, job=job, timeout=10)
        first = gradkv.create("local", rank=0, world_size=2, job=job, timeout=10)
    with first, second.result():
        yield first, second.result()


def together(stores, call):
    """Makes a collective call on each of `stores`."""
    with ThreadPoolExecutor(len(stores)) as threads:
        return list(threads.map(call, stores))


@contextlib.contextmanager
def raises(code, *phrases):
    """Expects a `gradkv.Error` with this code, and each of `phrases` in its message."""
    with pytest.raises(gradkv.Error) as caught:
        yield
    assert caught.value.code == code, str(caught.value)
    for phrase in phrases:
        assert phrase in caught.value.message, caught.value.message
