"""Between MXNet's arrays and the tensors that the store takes."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import mxnet as mx
import numpy as np

from gradkv._errors import Error

NDArray: TypeAlias = Any
"""MXNet's."""
Host: TypeAlias = Any
"""NumPy's."""


class _Shared:
    """A dense array's own memory. Exporting it waits for the work that MXNet has queued on it."""

    def __init__(self, array: NDArray) -> None:
        self._array = array

    def __dlpack__(self, **_: object) -> object:
        # In inference a convolution, though it only reads its weights, queues their change to
        # oneDNN's blocked layout. So wait for the readers, then for what they queued. Asking for
        # the address then puts the elements back in order.
        library, handle = mx.base._LIB, self._array.handle
        mx.base.check_call(library.MXNDArrayWaitToWrite(handle))
        self._array.wait_to_read()
        mx.base.check_call(library.MXNDArrayGetData(handle, ctypes.byref(ctypes.c_void_p())))
        return mx.nd.to_dlpack_for_read(self._array)


def to_read(arrays: Sequence[NDArray]) -> list[_Shared]:
    return [_Shared(array) for array in arrays]


def to_write(arrays: Sequence[NDArray]) -> list[_Shared]:
    """The store refuses an output that is named twice, and MXNet does not."""
    return to_read(list({id(array): array for array in arrays}.values()))


def is_dense(array: NDArray) -> bool:
    return not isinstance(array, mx.nd.sparse.BaseSparseNDArray)


class _StoredRows:
    """A row_sparse array's own memory, on the host. Its `data` would be a copy."""

    def __init__(self, array: NDArray, count: int) -> None:
        self._array = array if array.context.device_type != "gpu" else array.copyto(mx.cpu())
        self._array.wait_to_read()
        address = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(self._array.handle, ctypes.byref(address)))
        self.__array_interface__ = {
            "version": 3,
            "shape": (count, *array.shape[1:]),
            "typestr": np.dtype(array.dtype).str,
            "data": (address.value, False),
        }


def view_rows(array: NDArray) -> tuple[Host, Host]:
    """A row_sparse array's ids and rows. The rows are good only until the array next changes."""
    ids = array.indices
    if not ids.size:
        return np.empty(0, np.int64), np.empty((0, *array.shape[1:]), array.dtype)
    return ids.asnumpy(), np.asarray(_StoredRows(array, ids.size))


def checksum(ids: Host, rows: Host) -> int:
    return zlib.crc32(rows, zlib.crc32(ids))


def rows_of(arrays: Sequence[NDArray]) -> tuple[Host, Host]:
    """The ids and rows of some row_sparse arrays, one after another."""
    ids, rows = zip(*map(view_rows, arrays), strict=True)
    return np.concatenate(ids), np.concatenate(rows)


def dense_sum(arrays: Sequence[NDArray]) -> Host:
    """Adds row_sparse arrays on the host, so that no GPU holds them at their full size."""
    total = np.zeros(arrays[0].shape, arrays[0].dtype)
    for array in arrays:
        ids, rows = view_rows(array)
        total[ids] += rows
    return total


def whole(array: NDArray) -> Host:
    """A row_sparse array as a dense one. It is copied only if it lacks rows."""
    ids, rows = view_rows(array)
    if len(ids) == array.shape[0]:
        return rows
    filled = np.zeros(array.shape, array.dtype)
    filled[ids] = rows
    return filled


def row_sparse(ids: Host, rows: Host, shape: tuple[int, ...]) -> NDArray:
    """`ids` are unique and ascending. Rows of zeros are kept."""
    if not len(ids):
        return mx.nd.sparse.zeros("row_sparse", shape, mx.cpu(), rows.dtype)
    return mx.nd.sparse.row_sparse_array((rows, ids), shape, mx.cpu(), rows.dtype)


def from_host(value: Host, stype: str) -> NDArray:
    """MXNet's optimizers need a row_sparse weight or state to have every row."""
    if stype == "row_sparse":
        return row_sparse(np.arange(len(value)), value, value.shape)
    return mx.nd.array(value, mx.cpu(), value.dtype)


def distinct_ids(row_ids: NDArray, rows: int, context: str) -> Host:
    """Sorts ids and drops the repeats. Gluon's are often floats, as its data is."""
    ids = np.unique(row_ids.asnumpy())
    wrong = ids[(ids < 0) | (ids >= rows) | (ids != np.floor(ids))]
    if len(wrong):
        raise Error(
            "invalid_argument",
            f"{context}: {wrong[0]} is not a row. Pass whole numbers from 0 to {rows - 1}.",
        )
    return ids.astype(np.int64)
