"""One key, and the route that its pushes and pulls take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from gradkv._errors import Error
from gradkv._optimizers import Optimizer, Sum
from gradkv._store import Key, Store
from gradkv.mxnet import _arrays, _states
from gradkv.mxnet._arrays import Host, NDArray, is_dense, to_read, to_write
from gradkv.mxnet._owner import Owner
from gradkv.mxnet._rules import Translation, has_rule


class StoredKey:
    """The value is usually the store's. Each worker has its own copy in two cases.

    Under an updater for which the store has no rule, the store sums and each worker updates. And
    with no updater, a row_sparse sum replaces the whole value, where the store would replace rows.
    """

    def __init__(self, store: Store, name: Key, value: NDArray, owner: Owner | None) -> None:
        self._store = store
        self.name = name
        self.owner = owner
        self.shape = value.shape
        self.dtype = value.dtype
        self.stype = "default" if is_dense(value) else "row_sparse"
        self._copy: NDArray | None = None
        self._updater: Any = None
        self._translation: Translation | None = None
        self._rule: Optimizer | None = None
        self._has_state = False
        store.init(name, self._tensor(value))
        self._note(value)

    @property
    def updates_on_workers(self) -> bool:
        return self._updater is not None and self._translation is None

    @property
    def fills_in_rows(self) -> bool:
        """Whether a row_sparse gradient is made dense."""
        return self._translation is not None and not self._translation.is_lazy

    def check(self, call: str, arrays: Sequence[NDArray]) -> None:
        for array in arrays:
            if (array.shape, array.dtype) != (self.shape, self.dtype):
                raise Error(
                    "invalid_argument",
                    f"{call} of {self.name!r}: an array is {_describe(array)}, but the key holds "
                    f"{_describe(self)}. Pass that shape and dtype.",
                )

    def init_again(self, value: NDArray) -> None:
        """Collective. Takes what the key's Parameter holds after Gluon's reset."""
        if is_dense(value):
            self._replace(value)
            return
        assert self.owner is not None
        verdict = self._store._all_gather("init", self.owner.judge(value).encode())[0].decode()
        if verdict == "partial":
            raise Error(
                "invalid_argument",
                f"{self.owner.name} was set to a row_sparse array that lacks some rows, which "
                "would zero them in the store. Give set_data every row, even those of zeros: "
                "mx.nd.sparse.row_sparse_array((table, range(len(table)))).",
            )
        if verdict == "whole":
            self._replace(value)
            self._note(value)

    def _replace(self, value: NDArray) -> None:
        self._store._write(self.name, "value", self._tensor(value))
        self._copy = self._fetch() if self.updates_on_workers else None

    def follow(self, updater: Any) -> None:
        """Collective. Starts again under `updater`, from the state that it has for this key."""
        translation = self._translate(updater)
        rule = translation.rule() if translation else Sum()
        self._store.set_optimizer(rule, self.name, reset=True)
        self._updater, self._translation, self._rule = updater, translation, rule
        self._has_state = False
        if self._copy is not None:
            self._replace(self._copy)
        elif translation is None:
            self._copy = self._fetch()
        if translation and self.name in updater.states:
            arrays = _states.arrays_in(updater.states.pop(self.name))
            for name, array in zip(translation.arrays(), arrays, strict=True):
                values = array.asnumpy().astype(np.float32, copy=False)
                self._store._write(self.name, name, values, translation.steps)
            self._has_state = True

    def check_updater(self, updater: Any) -> None:
        """Raises what `follow` would, before any key has changed."""
        translation = self._translate(updater)
        if translation is None:
            return
        translation.rule()
        if self.name not in updater.states:
            return
        found = [getattr(a, "shape", None) for a in _states.arrays_in(updater.states[self.name])]
        needed = [self.shape] * len(translation.arrays())
        if found != needed:
            raise Error(
                "invalid_argument",
                f"the saved state of {self.name!r} has arrays of the shapes {found}, but "
                f"{type(translation.optimizer).__name__} needs {needed}. Load the states of the "
                "same model and optimizer.",
            )

    def states(self) -> dict[Key, Any]:
        """This key's entry in MXNet's table of states, if the store has one."""
        translation = self._translation
        if translation is None or not self._has_state:
            return {}
        weight = mx.nd.zeros(self.shape, mx.cpu(), self.dtype, self.stype)
        template = translation.optimizer.create_state_multi_precision(self.name, weight)
        arrays = []
        for name, like in zip(translation.arrays(), _states.arrays_in(template), strict=True):
            values = np.empty(self.shape, np.float32)
            self._store._read(self.name, name, values)
            if name == "master":
                # The store ignores a master that does not round to its weight, as in a row that
                # was never pushed. MXNet would obey it.
                value = self._store.pull(self.name)
                values = np.where(values.astype(self.dtype) == value, values, value)
            arrays.append(_arrays.from_host(values.astype(like.dtype, copy=False), like.stype))
        return {self.name: _states.shaped_like(template, iter(arrays))}

    def push(self, gradients: Sequence[NDArray], priority: int) -> None:
        dense = is_dense(gradients[0])
        if self.updates_on_workers:
            self._updater(self.name, self._sum(gradients, priority), self._copy)
            return
        if not dense and self._translation is None:
            self._copy = self._sum(gradients, priority)
            return
        self._start_round()
        if dense:
            self._store.push(self.name, to_read(gradients), priority)
        elif self._translation and self._translation.is_lazy:
            self._store.push_rows(self.name, *_arrays.rows_of(gradients))
        else:
            self._store.push(self.name, _arrays.dense_sum(gradients), priority)

    def pushpull(
        self, gradients: Sequence[NDArray], outs: Sequence[NDArray], priority: int
    ) -> None:
        if self.updates_on_workers or not outs or not is_dense(gradients[0]):
            self.push(gradients, priority)
            self.pull(outs, priority)
        else:
            self._start_round()
            self._store.pushpull(self.name, to_read(gradients), to_write(outs), priority)

    def pull(self, outs: Sequence[NDArray], priority: int) -> None:
        if not outs:
            return
        if self._copy is None and all(map(is_dense, outs)):
            self._store.pull(self.name, to_write(outs), priority)
            return
        value = self._fetch() if self._copy is None else self._copy
        for out in outs:
            value.copyto(out.as_nd_ndarray())
            self._note(out)

    def pull_rows(self, ids: Host, out: NDArray) -> None:
        rows = self._rows(ids)
        rows.copyto(out)
        self._note(out, rows)

    def _rows(self, ids: Host) -> NDArray:
        if not len(ids):
            rows = np.empty(0, self.dtype)
        elif self._copy is None:
            rows = self._store.pull_rows(self.name, ids)
        else:
            wanted = mx.nd.array(ids, mx.cpu(), np.int64)
            if not is_dense(self._copy):
                return mx.nd.sparse.retain(self._copy, wanted)
            rows = self._copy.take(wanted).asnumpy()
        return _arrays.row_sparse(ids, rows, self.shape)

    def _note(self, array: NDArray, on_host: NDArray | None = None) -> None:
        """Call it when `array` and the store agree."""
        if self.owner and not is_dense(array) and self.owner.holds(array):
            self.owner.remember(array if on_host is None else on_host)

    def _translate(self, updater: Any) -> Translation | None:
        asynchronous = self._store.mode == "async"
        if type(updater) is mx.optimizer.Updater and has_rule(updater.optimizer, self.dtype):
            return Translation(updater.optimizer, self.name, self.dtype, self.stype, asynchronous)
        if asynchronous:
            raise Error(
                "unimplemented",
                f"in async mode the servers update {self.name!r}, and they have only MXNet's SGD, "
                "NAG, RMSProp, Adam and AdaGrad, for float32 and float16. Use one, or dist_sync.",
            )
        return None

    def _start_round(self) -> None:
        self._copy = None
        if self._translation is None:
            return
        rule = self._translation.count_step()
        if rule != self._rule:
            self._store.set_optimizer(rule, self.name)
            self._rule = rule
        self._has_state = True

    def _sum(self, gradients: Sequence[NDArray], priority: int) -> NDArray:
        """Over all workers. A row_sparse sum has the rows that any of them gave."""
        if is_dense(gradients[0]):
            total = mx.nd.empty(self.shape, mx.cpu(), self.dtype)
            self._store.pushpull(self.name, to_read(gradients), to_write([total]), priority)
            return total
        ids, rows = _arrays.rows_of(gradients)
        self._store.push_rows(self.name, ids, rows)
        everyones = self._store._all_gather("row ids", np.unique(ids).tobytes())
        ids = np.unique(np.frombuffer(b"".join(everyones), np.int64))
        if len(ids):
            rows = self._store.pull_rows(self.name, ids)
        return _arrays.row_sparse(ids, rows, self.shape)

    def _fetch(self) -> NDArray:
        return _arrays.from_host(self._store.pull(self.name), self.stype)

    def _tensor(self, value: NDArray) -> Any:
        if is_dense(value):
            return to_read([value])[0]
        if self._store.rank != 0:  # Only its shape is read, so it never takes memory.
            return np.empty(self.shape, self.dtype)
        return _arrays.whole(value)


def _describe(array: Any) -> str:
    return f"{np.dtype(array.dtype).name}{list(array.shape)}"
