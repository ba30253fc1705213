"""Runs test bodies on real worker processes that have torchrun's variables."""

import atexit
import contextlib
import functools
import gc
import inspect
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.processes import WorkerFailed, gather_replies

TIMEOUT_S = 120

# Importing torch takes seconds, so workers fork from a server that has done it, and are reused.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "gradkv.torch"])
_pools = {}


class _Pool:
    """Worker processes with torchrun's variables, and with a gloo process group if asked."""

    def __init__(self, size, process_group):
        self._folder = tempfile.TemporaryDirectory(prefix="gradkv-torch-")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, process_group, self._folder.name)
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, body, arguments):
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((body, arguments)))
        try:
            return gather_replies(self._pipes, TIMEOUT_S)
        except WorkerFailed as error:
            failure = str(error)
        pytest.fail(failure, pytrace=False)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe, rank, size, process_group, folder):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        GRADKV_JOB=Path(folder).name,
        GLOO_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(1)
    if process_group:
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)
    gc.freeze()  # Or each collection would walk all of torch.
    with contextlib.suppress(EOFError):
        while True:
            # Plain pickle, because a pipe's own would move tensors into shared memory.
            body, arguments = pickle.loads(pipe.recv_bytes())
            modules = len(sys.modules)
            try:
                reply = pickle.dumps((None, inspect.unwrap(body)(**arguments)))
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            gc.collect()
            if len(sys.modules) > modules:
                gc.freeze()
            pipe.send_bytes(reply)


@atexit.register
def _stop_pools():
    while _pools:
        _pools.popitem()[1].stop()


def run_on_workers(workers, body, arguments, *, process_group=True):
    """Calls a module's function on every rank of a job, and returns the results by rank."""
    key = (workers, process_group)
    if key not in _pools:
        _pools[key] = _Pool(*key)
    try:
        return _pools[key].run(body, arguments)
    except BaseException:
        _pools.pop(key).stop()  # Its ranks are out of step.
        raise


def on_workers(*sizes, process_group=True):
    """Makes a test's body run on every rank of a job, once for each size of job."""

    def decorate(body):
        @functools.wraps(body)
        def test(workers, **arguments):
            run_on_workers(workers, test, arguments, process_group=process_group)

        workers = inspect.Parameter("workers", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature(
            [workers, *inspect.signature(body).parameters.values()]
        )
        return pytest.mark.parametrize("workers", sizes)(test)

    return decorate


def rank():
    return int(os.environ["RANK"])


def world_size():
    return int(os.environ["WORLD_SIZE"])


def two_hosts(**variables):
    """Stores made inside it see two torchrun agents. The second has the last rank alone."""
    last = rank() == world_size() - 1
    return mock.patch.dict(
        os.environ,
        GROUP_RANK=str(int(last)),
        LOCAL_WORLD_SIZE=str(1 if last else world_size() - 1),
        MASTER_ADDR="127.0.0.1",
        GRADKV_SOCKET_IFNAME="lo",
        **variables,
    )
