"""Jobs of any shape as threads of this process, a small model for them, and a checkpoint's text."""

import contextlib
import json
import math
import re
from dataclasses import dataclass

import numpy as np
import pytest
import xxhash

import gradkv
from support.errors import raises
from support.servers import addresses
from support.threads import ThreadedJob

MIB = 1 << 20
BLOCK = 4 * MIB  # What one checksum covers.


@dataclass(frozen=True)
class Placement:
    type: str
    workers: int = 1
    devices: int = 0  # Emulated, for each worker.
    servers: int = 0
    host_sum: bool = False

    def __str__(self):
        shape = f"{self.workers}x{self.devices}" if self.devices else self.workers
        servers = f"_on_{self.servers}" if self.servers else ""
        return f"{self.type}_{shape}{servers}{'_host_sum' if self.host_sum else ''}"


ALONE = Placement("local")
LOCAL = Placement("local", 2)
DEVICE = Placement("device", 2, devices=1)
SERVED = Placement("distributed", 2, servers=2)
EACH_BACKEND = [LOCAL, DEVICE, SERVED]
on_each_backend = pytest.mark.parametrize("placement", EACH_BACKEND, ids=str)


class Job(ThreadedJob):
    def __init__(self, placement=ALONE, servers=(), **options):
        options = {"name": "store", "timeout": 60, **options}
        if placement.servers:
            options["servers"] = addresses(servers[: placement.servers])
            options["host_sum"] = placement.host_sum

        def devices(rank):
            count = placement.devices
            return [f"emu:{rank * count + index}" for index in range(count)] or None

        super().__init__(placement.type, placement.workers, devices=devices, **options)

    def agreed(self, call, *arguments):
        """Like `each`, for a result that all ranks must share."""
        first, *others = self.each(call, *arguments)
        assert all(other == first for other in others), "the ranks' results differ"
        return first

    def refused(self, call, code, *phrases):
        """Expects this error from `call(kv)` on every rank."""
        for future in self.start(call):
            with raises(code, *phrases):
                future.result()

    def save(self, folder, metadata=None):
        self.each(gradkv.Store.save, folder, metadata)

    def load(self, folder):
        return self.agreed(gradkv.Store.load, folder)


def eighths(seed, shape):
    """Multiples of 1/8 in [-4, 4], which every floating dtype holds and sums exactly.

    The checkpoint in v1/ was made from these, so they must never change.
    """
    counts = np.arange(math.prod(shape)) + seed + 1000
    return ((counts % 1_000_003) ** 3 % 1_000_003 % 65 / 8 - 4).astype(np.float32).reshape(shape)


def shares(kv, total):
    """This worker's part of a gradient, for each device. Any job's parts add up to `total`."""
    devices = len(kv.memory()) if kv.type == "device" else 1
    parts = [np.ones_like(total) for _ in range(kv.num_workers * devices)]
    parts[-1] = np.asarray(total - total.dtype.type(len(parts) - 1))
    return parts[kv.rank * devices :][:devices]


# The toy model has one key that is cut among the owners and one that is not, and fills three files.
TOY = {"weight": (211, 97), "bias": (7,)}


def start_toy(kv, steps=0):
    kv.init(list(TOY), [eighths(0, shape) for shape in TOY.values()])
    kv.set_optimizer(gradkv.Adam(lr=0.1))
    train_toy(kv, range(steps))


def train_toy(kv, steps):
    for step in steps:
        kv.push(list(TOY), [shares(kv, eighths(step + 1, shape)) for shape in TOY.values()])
        kv.pull(list(TOY))


def toy_state(kv):
    """Collective. The step counts, and a digest of every array."""
    digest = xxhash.xxh3_64()
    for key, shape in TOY.items():
        for array in ("value", "squares", "momentum"):
            kv._read(key, array, out := np.empty(shape, np.float32))
            digest.update(out)
    return [steps for steps, _ in kv._progress(list(TOY))], digest.hexdigest()


def toy_after(steps):
    """The state of a run that never saved or loaded."""
    with Job() as job:
        job.each(start_toy, steps)
        return job.agreed(toy_state)


def save_toy(folder, steps):
    with Job() as job:
        job.each(start_toy, steps)
        job.save(folder, steps)


def saved_toy_steps(folder):
    """The steps that `save_toy` was given, once the folder is seen to hold that whole state."""
    with Job() as job:
        steps = job.load(folder)
        assert job.agreed(toy_state) == toy_after(steps), f"it is not the state of step {steps}"
    return steps


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def tensor_file(folder, array):
    return folder / read_manifest(folder)["folder"] / f"{array}.safetensors"


def checksum_of(text):
    """A manifest's, as the format defines it."""
    compact = re.sub(r'("(?:[^"\\]|\\.)*")|[ \t\r\n]+', lambda match: match[1] or "", text)
    blank = re.sub(r'(?<="checksum":")\w{16}', "0" * 16, compact, count=1)
    return xxhash.xxh3_64_hexdigest(blank.encode())


@contextlib.contextmanager
def rewritten_manifest(folder):
    """Gives the manifest to edit, and writes it back with a checksum that fits."""
    manifest = read_manifest(folder)
    yield manifest
    manifest["checksum"] = checksum_of(json.dumps(manifest))
    (folder / "manifest.json").write_text(json.dumps(manifest))


def contents(folder):
    """Every file's bytes and every folder, by relative path."""
    paths = folder.rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def expect_one_checkpoint(folder, *others):
    """The folder holds a checkpoint and `others`, and nothing that an earlier save has left."""
    manifest = read_manifest(folder)
    files = {f"{manifest['folder']}/{array}.safetensors" for array in manifest["files"]}
    assert set(contents(folder)) == {"manifest.json", manifest["folder"], *files, *others}
