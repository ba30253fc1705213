"""The two ways to run a recipe. This is the part that runs in the workers."""

import contextlib
import copy
import logging
import logging.handlers
import os
import warnings
import zlib
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

import gradkv
from gradkv.torch import DistributedOptimizer
from gradkv.torch._sync.reducer import BUCKET_BYTES
from recipes.book import RECIPES
from support.torch_training import Job, bits, sgd
from support.torch_workers import rank, two_hosts

TIMEOUT_SECONDS = 20  # Only a failing test waits this long.
ON_GPUS = {"device": "device", "offload": "local", "scatter": "distributed"}
CUDA = bool(os.getenv("GRADKV_TEST_CUDA_SHARD"))  # All tensors are on the first real GPU.


@dataclass
class Result:
    """What one rank has at the end of a script."""

    error: str | None = None
    checkpoint: list | None = None
    """The weights, buffers and optimizer state of each job. Only rank 0 sends it."""
    checksums: list | None = None
    """Of each tensor in this rank's checkpoint."""
    notes: list = field(default_factory=list)
    sent_early: bool = False
    gathered: bool = False
    log: list = field(default_factory=list)


class Way:
    """What a script knows of how it is run.

    `start(model, optimizer, ddp=..., **options)` gives it a `Job`. `ddp` has the arguments that
    only DistributedDataParallel needs, and `options` are DistributedOptimizer's.
    """

    def __init__(self, checkpoint):
        self.checkpoint = checkpoint
        self.notes = []
        self.sent_early = self.gathered = False
        self._jobs = []

    def start(self, model, make_optimizer=sgd, *, ddp=None, **options):
        inner = make_optimizer(list(model.parameters()))
        job = self._start(model, inner, ddp or {}, options)
        self._jobs.append((job, options.get("broadcast_buffers", True)))
        return job

    def add_optimizer(self, job, inner):
        """A second job, for other parameters of the same model."""
        if self.is_ddp:
            second = replace(job, optimizer=inner, inner=inner)
        else:
            second = self._start(job.model, inner, {}, {})
        self._jobs.append((second, True))
        return second

    def drop(self, job):
        """Leaves a job out of the result, so that the script can let go of it."""
        self._jobs = [entry for entry in self._jobs if entry[0] is not job]

    def note(self, value):
        """Keeps a value that must equal DDP's on this rank."""
        self.notes.append(copy.deepcopy(value))

    def finish(self):
        checkpoint = []
        for job, broadcast_buffers in self._jobs:
            weights = job.model.state_dict()
            if not broadcast_buffers:
                self.note({name: weights.pop(name) for name, _ in job.model.named_buffers()})
            state = job.optimizer.state_dict()
            if ignored := getattr(job.model, "_ddp_params_and_buffers_to_ignore", ()):
                self.note([{name: weights.pop(name) for name in ignored}, state["state"]])
                state["state"] = {}
            checkpoint.append({"model": weights, "optimizer": state})
        tensors = [leaf.to_dense() for leaf in tree_leaves(checkpoint) if torch.is_tensor(leaf)]
        checksums = list(map(zlib.crc32, bits(tensors)))
        mine = copy.deepcopy(checkpoint) if rank() == 0 else None
        mine, notes = tree_map_only(torch.Tensor, torch.Tensor.cpu, (mine, self.notes))
        return Result(None, mine, checksums, notes, self.sent_early, self.gathered)

    def close(self):
        self._jobs.clear()


class Ddp(Way):
    is_ddp = True

    def _start(self, model, inner, ddp, options):
        if "broadcast_buffers" in options:
            ddp = ddp | {"broadcast_buffers": options["broadcast_buffers"]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            wrapper = DistributedDataParallel(model, **ddp)
        return Job(model, wrapper, inner, inner, wrapper.no_sync, wrapper.join)


class Gradkv(Way):
    """A script's optimizers have a store each, unless it passes `store=`."""

    is_ddp = False

    def __init__(self, checkpoint, store_options, average_grads):
        super().__init__(checkpoint)
        self._store_options = store_options
        self._average_grads = average_grads
        self._stores = []

    def _new_store(self):
        options = self._store_options | {"name": str(len(self._stores))}
        if options["type"] in ON_GPUS:
            gpu = "cuda:0" if CUDA else f"emu:{rank()}"
            options |= {"type": ON_GPUS[options["type"]], "devices": [gpu]}
        with two_hosts() if options.pop("hosts", False) else contextlib.nullcontext():
            store = gradkv.create(timeout=TIMEOUT_SECONDS, **options)
        self._stores.append(store)
        reduce, read = store._reduce, store._read

        def watch_reduce(keys, gradients, outs, carries):
            self.sent_early |= torch._C._current_autograd_node() is not None
            self.gathered |= any(out is not None for out in outs)
            return reduce(keys, gradients, outs, carries)

        def watch_read(key, array, out):
            self.gathered |= array == "average"
            read(key, array, out)

        store._reduce, store._read = watch_reduce, watch_read
        return store

    def _start(self, model, inner, ddp, options):
        store = options.get("store") or self._new_store()
        options = options | {"store": store, "average_grads": self._average_grads}
        optimizer = DistributedOptimizer(inner, model, overlap_forward=True, **options)
        return Job(model, model, optimizer, inner, optimizer.no_sync, optimizer.join)

    def close(self):
        for store in self._stores:
            store.close()
        super().close()


@contextlib.contextmanager
def _logged_lines():
    handler = logging.handlers.BufferingHandler(capacity=1000)
    logger = logging.getLogger("gradkv")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _use_cuda(gradkv_options):
    """Ranks that seem to be on different hosts may form a ring on one GPU. Others are staged."""
    torch.set_default_device("cuda")
    torch.backends.cudnn.enabled = False  # It need not repeat itself.
    ring = gradkv_options and gradkv_options["store_options"]["type"] in ON_GPUS
    os.environ["NCCL_HOSTID"] = f"rank-{rank()}" if ring else ""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def run(name, leg, checkpoint, gradkv_options=None):
    """Runs one leg of a recipe on this rank, under DDP unless `gradkv_options` are given."""
    if CUDA:
        _use_cuda(gradkv_options)
    torch.manual_seed(100 * leg + rank())
    way = Gradkv(checkpoint, **gradkv_options) if gradkv_options else Ddp(checkpoint)
    buckets = mock.patch.dict(BUCKET_BYTES, dict.fromkeys(BUCKET_BYTES, 1 << 20))
    with contextlib.closing(way), _logged_lines() as records, buckets:
        try:
            RECIPES[name].script(way)
            result = way.finish()
        except gradkv.Error as error:
            result = Result(str(error))
    result.log = [(record.levelname, record.getMessage()) for record in records]
    return result
