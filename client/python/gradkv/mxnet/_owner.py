"""The Gluon Parameter that a key belongs to.

After `set_data` or `load_parameters` on any parameter, a Trainer sets its optimizer and inits all
its keys a second time. That must be told from another Trainer's doing the same. And a row_sparse
parameter then holds only the rows that it last pulled, which must be told from a new table.
"""

from __future__ import annotations

from typing import Any, Literal

from gradkv._store import Key
from gradkv.mxnet._arrays import NDArray, checksum, view_rows


class Owner:
    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self._checksum: int | None = None

    @classmethod
    def find(cls, updater: Any, key: Key, value: NDArray) -> Owner | None:
        """The one whose array `value` is. A Trainer lists its Parameters in its optimizer."""
        parameter = getattr(getattr(updater, "optimizer", None), "param_dict", {}).get(key)
        owner = cls(parameter)
        return owner if owner.holds(value) else None

    @property
    def name(self) -> str:
        return str(self.parameter.name)

    def holds(self, array: NDArray) -> bool:
        """Whether it is the first context's, which is the one that a Trainer gives to `init`."""
        arrays = getattr(self.parameter, "_data", None)
        return arrays is not None and arrays[0] is array

    def remember(self, rows: NDArray) -> None:
        self._checksum = checksum(*view_rows(rows))

    def judge(self, value: NDArray) -> Literal["unchanged", "whole", "partial"]:
        """What a row_sparse `value` is, against the rows last remembered."""
        ids, rows = view_rows(value)
        if checksum(ids, rows) == self._checksum:
            return "unchanged"
        return "whole" if len(ids) == value.shape[0] else "partial"
