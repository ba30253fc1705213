"""Runs test bodies on real worker processes, under gradkv and under DistributedDataParallel."""

import atexit
import contextlib
import functools
import gc
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradkv
from gradkv.torch import DistributedOptimizer

DEADLINE_SECONDS = 120

# Importing torch takes seconds, so workers fork from a server that has done it, and are reused.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "gradkv.torch"])
_teams = {}


class _Team:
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
        results = [None] * len(self._pipes)
        waiting = list(self._pipes)
        deadline = time.monotonic() + DEADLINE_SECONDS
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                rank = self._pipes.index(pipe)
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
                if failure:
                    pytest.fail(f"rank {rank}: {failure}", pytrace=False)
                waiting.remove(pipe)
        return results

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
def _stop_teams():
    while _teams:
        _teams.popitem()[1].stop()


def run_on_workers(workers, body, arguments, *, process_group=True):
    """Calls a module's function on every rank of a job, and returns the results by rank."""
    key = (workers, process_group)
    if key not in _teams:
        _teams[key] = _Team(*key)
    try:
        return _teams[key].run(body, arguments)
    except BaseException:
        _teams.pop(key).stop()  # Its ranks are out of step.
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


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def normalized_net():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class Centered(nn.Module):
    """Its buffer depends on the data and feeds training, so each broadcast shows in the weights."""

    def __init__(self):
        super().__init__()
        self.net = normalized_net()
        self.register_buffer("center", torch.randn(6))
        self.register_buffer("mask", torch.rand(3) < 0.7)

    def forward(self, x):
        if self.training:
            self.center.lerp_(x.mean(0), 0.5)
        return self.net(x - self.center) + self.mask


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(6, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(4))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x).tanh())


def sgd(parameters):
    """Momentum and decay tell a missing gradient from a zero one, and scale shows a wrong mean."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.05)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, weight_decay=0.3)


def loss_of(forward, shape=(5, 6)):
    return (forward(torch.randn(shape)) - 1).square().mean()


def wrap(model, optimizer=None, store="local", **options):
    return DistributedOptimizer(optimizer or sgd(model.parameters()), model, store, **options)


@dataclass
class Job:
    """What a training loop needs, whichever way it exchanges gradients."""

    model: nn.Module
    forward: nn.Module
    optimizer: torch.optim.Optimizer
    inner: torch.optim.Optimizer
    no_sync: object
    join: object = None

    @property
    def is_ddp(self):
        return self.optimizer is self.inner

    def step(self, shape=(5, 6)):
        self.optimizer.zero_grad()
        loss_of(self.forward, shape).backward()
        self.optimizer.step()


def four_steps(job):
    for _ in range(4):
        job.step()


def assert_trains_as_ddp(
    loop=four_steps,
    make_model=net,
    make_optimizer=sgd,
    *,
    unused=False,
    broadcast_buffers=True,
    store="local",
):
    """Runs `loop` both ways from each rank's own seed, and returns gradkv's job.

    `make_optimizer` takes the model's parameters as a list.
    """
    torch.manual_seed(rank())
    expected = make_model()
    inner = make_optimizer(list(expected.parameters()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        ddp = DistributedDataParallel(
            expected, find_unused_parameters=unused, broadcast_buffers=broadcast_buffers
        )
    loop(Job(expected, ddp, inner, inner, ddp.no_sync))
    if broadcast_buffers:  # As DDP's next forward pass would.
        for buffer in expected.buffers():
            dist.broadcast(buffer, 0)

    torch.manual_seed(rank())
    model = make_model()
    inner = make_optimizer(list(model.parameters()))
    optimizer = wrap(model, inner, store, broadcast_buffers=broadcast_buffers)
    job = Job(model, model, optimizer, inner, optimizer.no_sync)
    loop(job)

    assert_close(model.state_dict(), expected.state_dict())
    assert_ranks_agree(model.state_dict().values() if broadcast_buffers else model.parameters())
    return job


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6, equal_nan=True)


def bits(tensors):
    flat = (t.detach().contiguous().as_strided([t.numel()], [1]) for t in tensors)
    return [t.view(torch.uint8).numpy().tobytes() for t in flat]


def assert_ranks_agree(tensors):
    everyone = [None] * world_size()
    dist.all_gather_object(everyone, bits(tensors))
    assert all(theirs == everyone[0] for theirs in everyone), "ranks hold different bits"


@contextlib.contextmanager
def refused(code, match):
    with pytest.raises(gradkv.Error, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value
