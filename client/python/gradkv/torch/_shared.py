"""Moves weights and gradients into the memory that a host's workers share.

Owners then read and write them in place. For a weight that saves a copy in each step. A gradient
that autograd has newly allocated is still copied once, but then freed, so it is not held twice.
Whatever cannot be moved safely, or does not fit under the store's memory limit, stays where it is.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from gradkv._errors import Error
from gradkv._store import Store

SMALLEST_MOVED_GRADIENT = 64 << 10  # Bytes. A smaller one is not worth the calls.


def helps(store: Store, tensor: Tensor) -> bool:
    return store.type == "local" and store.num_workers > 1 and tensor.is_cpu and tensor.numel() > 0


def empty_like(store: Store, tensor: Tensor) -> Tensor | None:
    """With the strides that its gradient would have, and a storage of its own for torch.save."""
    try:
        memory = from_dlpack(store.empty(tensor.numel(), tensor.dtype, "host"))
    except Error as error:
        if error.code != "resource_exhausted":
            raise
        return None
    strides = torch.empty_like(tensor, device="meta").stride()
    return memory.as_strided(tensor.shape, strides).data  # A view would count as a second user.


def move_weight(store: Store, parameter: Tensor) -> None:
    if _is_private(parameter) and (moved := empty_like(store, parameter)) is not None:
        parameter.data = moved.copy_(parameter.data)


def _is_private(parameter: Tensor) -> bool:
    """Whether nothing else sees its memory: no view, NumPy array or other process."""
    storage = parameter.untyped_storage()
    return (
        type(parameter) is nn.Parameter
        and storage.nbytes() == parameter.nbytes
        and (storage.resizable() or _is_copy_of_file(storage.data_ptr()))
        and not storage.is_shared()
        and _users(parameter) == _users(torch.empty(1, device="cpu"))
    )


def _is_copy_of_file(address: int) -> bool:
    """Whether it is in a private mapping of a file, as Hugging Face leaves loaded weights."""
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    for mapping in mappings:
        span, access, _, _, inode, *_ = mapping.split()
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        if start <= address < end:
            return access.endswith(b"p") and inode != b"0"
    return False


def _users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)
