"""The parts of a checkpoint that the optimizer's store does not hold.

Each is a checkpoint of its own under `parts/`, with a new name at every save. They are written
first and the main manifest names them, so its one rename commits all.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

import gradkv
from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._params import layout

MODEL = "model"
"""The part with the buffers, and the parameters and state that no rule of the store updates."""

_NAME = re.compile(r"([0-9a-f]{16})-(model|tables\d+)")


def path(folder: str | Path, stamp: str, part: str) -> str:
    return os.path.join(folder, "parts", f"{stamp}-{part}")


def read_record(folder: str | Path) -> str:
    text: str = json.loads(_core.read_manifest(folder)).get("adapter", "")
    return text


def require_unreplaced(folder: str, record: str) -> None:
    """Another job's save removes the old parts, which is no damage."""
    if read_record(folder) != record:
        raise Error(
            "failed_precondition",
            f"the checkpoint in {folder} was replaced while it was read. Load it again.",
        )


class NewParts(contextlib.ExitStack):
    """The parts of a save under way. Before and after it, those that are not in use are removed."""

    def begin(self, typed: str) -> str:
        """Returns their stamp."""
        self._folder = folder = Path(os.fsdecode(_core.resolve_folder(typed))).absolute()
        self.callback(_remove_if_empty, folder / "parts")
        self._locked = self.enter_context(contextlib.closing(_core.LockedFolder(folder / "parts")))
        self._stamp = stamp = secrets.token_hex(8)
        _sweep(folder, stamp)  # What killed saves have left would fill the disk.
        self.callback(_sweep, folder, stamp)
        return stamp

    def finish(self, tensors: Mapping[str, Tensor]) -> None:
        """Writes the model's part, and makes the names of all parts last."""
        if tensors:
            with lone_store() as store:
                for key, tensor in tensors.items():
                    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                    store.init(key, layout.summable(dense.copy_(tensor.data)))
                store.save(path(self._folder, self._stamp, MODEL))
        self._locked.sync()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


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


def load(store: Store, part: str, only: list[str], grows_tables: bool = False) -> None:
    try:
        store._native.load(part, only, grows_tables=grows_tables)
    except Error as error:
        if error.code != "not_found":  # A script would take that for its first start.
            raise
        raise Error(
            "data_loss", f"the checkpoint lacks its part {part}. Copy the whole folder."
        ) from None


def read_tensor(store: Store, key: str, like: Tensor) -> Tensor:
    out = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    store._read(key, "value", layout.summable(out))
    return out
