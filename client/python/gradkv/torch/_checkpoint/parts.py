"""The parts of a checkpoint that the optimizer's store does not hold.

Each is a checkpoint of its own under `parts/`, with a new name at every save. They are written
first and the main manifest names them, so its one rename commits all.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

import gradkv
from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store

MODEL = "model"
"""The part with the buffers and the frozen parameters, which as keys would cost memory for good."""

_NAME = re.compile(r"([0-9a-f]{16})-(model|tables\d+)")
_SUMMABLE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


def path(folder: Path, stamp: str, part: str) -> Path:
    return folder / "parts" / f"{stamp}-{part}"


def read_record(folder: Path) -> str:
    text: str = json.loads(_core.read_manifest(folder)).get("adapter", "")
    return text


def require_unreplaced(folder: Path, record: str) -> None:
    """Another job's save removes the old parts, which is no damage."""
    if read_record(folder) != record:
        raise Error(
            "failed_precondition",
            f"the checkpoint in {folder} was replaced while it was read. Load it again.",
        )


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[str]:
    """Gives the new parts' stamp, and before and after removes those that are not in use."""
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder / "parts", os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                "failed_precondition",
                f"another save is writing to {folder}. Give each job a folder of its own.",
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        stamp = secrets.token_hex(8)
        _sweep(folder, stamp)  # What killed saves have left would fill the disk.
        stack.callback(_sweep, folder, stamp)
        yield stamp


def _sweep(folder: Path, stamp: str) -> None:
    """It goes by the manifest, since a save may fail after its rename."""
    parts = [name for each in (folder / "parts").glob("*") if (name := _NAME.fullmatch(each.name))]
    if not parts:
        return
    try:
        in_use = json.loads(read_record(folder) or "{}").get("stamp")
    except Error as error:
        in_use = None
        if error.code in ("data_loss", "failed_precondition"):  # It may need any but this save's.
            parts = [name for name in parts if name[1] == stamp]
        elif error.code != "not_found":
            return
    for name in parts:
        if name[1] != in_use:
            shutil.rmtree(folder / "parts" / name[0], ignore_errors=True)


def lone_store() -> Store:
    return gradkv.create("local", rank=0, world_size=1, job=uuid.uuid4().hex)


def finish(folder: Path, stamp: str, tensors: Mapping[str, Tensor]) -> None:
    """Writes the model's part, and makes the names of all parts last."""
    if tensors:
        with lone_store() as store:
            for key, tensor in tensors.items():
                dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                store.init(key, _as_key(dense.copy_(tensor.data)))
            store.save(path(folder, stamp, MODEL))
    descriptor = os.open(folder / "parts", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # Some cannot sync one.
            raise
    finally:
        os.close(descriptor)


def load(store: Store, part: Path, only: list[str]) -> None:
    try:
        store._native.load(part, only)
    except Error as error:
        if error.code != "not_found":  # A script would take that for its first start.
            raise
        raise Error(
            "data_loss", f"the checkpoint lacks its part {part}. Copy the whole folder."
        ) from None


def read_tensor(store: Store, key: str, like: Tensor) -> Tensor:
    out = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    store._read(key, "value", _as_key(out))
    return out


def _as_key(tensor: Tensor) -> Tensor:
    """What a key cannot hold, such as bool, goes as its bytes."""
    return tensor if tensor.dtype in _SUMMABLE else tensor.view(-1).view(torch.uint8)
