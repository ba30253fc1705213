"""From training to serving: a checkpoint's weights, with no store and no optimizer."""

import json
import math
import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Folder
from gradkv.torch._checkpoint import parts, record
from gradkv.torch._checkpoint.saving import as_path


def load_weights(folder: Folder, optimizer: int = 0) -> dict[str, Tensor]:
    """The `state_dict` of the model that `optimizer.store.save` saved, with whole tables.

    It checks the files, and maps the tensors from them: they take no memory until they are read,
    and a write to one changes no file. `load_state_dict(weights, assign=True)` copies nothing.

    Args:
        folder: The checkpoint's.
        optimizer: Whose model, if the store had several, counted in the order of wrapping.
    """
    path = as_path(folder)
    contents = record.parse(text := parts.read_record(path))
    if (saved := contents["optimizers"].get(f"optimizer{optimizer}")) is None:
        raise Error(
            "invalid_argument",
            f"this checkpoint has {', '.join(contents['optimizers'])}. Pass one of those numbers.",
        )
    values_of = cache(partial(_map_values, path, contents["stamp"], text))
    weights = {
        name: _tensor(values_of(entry["part"]), entry) for name, entry in saved["tensors"].items()
    }
    parts.require_unreplaced(path, text)
    return weights | {name: weights[first] for name, first in saved.get("aliases", {}).items()}


def _map_values(folder: str, stamp: str, text: str, part: str | None) -> dict[str, Tensor]:
    """By key: the file's bytes from its value on."""
    path = parts.path(folder, stamp, part) if part else folder
    with parts.lone_store() as store:  # A load of no keys only verifies.
        parts.load(store, path, []) if part else store._native.load(path, [], text)
    manifest = json.loads(_core.read_manifest(path))
    file = Path(os.fsdecode(_core.resolve_folder(path)), manifest["folder"], "value.safetensors")
    mapped = torch.from_file(str(file), False, file.stat().st_size, dtype=torch.uint8, device="cpu")
    return {_decoded(key["name"]): mapped[key["offsets"]["value"] :] for key in manifest["keys"]}


def _decoded(name: str) -> str:
    return bytes.fromhex(name[4:]).decode() if name.startswith("hex:") else name


def _tensor(values: dict[str, Tensor], entry: dict[str, Any]) -> Tensor:
    dtype, shape = getattr(torch, entry["dtype"]), entry["shape"]
    order = entry["order"] or range(len(shape))
    data = values[entry["key"]][: math.prod(shape) * dtype.itemsize]
    if data.storage_offset() % dtype.itemsize:  # It was saved as bytes, as complex numbers are.
        data = data.clone()
    return (
        data.view(dtype)
        .view([shape[dim] for dim in order])
        .permute([order.index(d) for d in range(len(shape))])
    )
