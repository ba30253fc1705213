"""The calls of MXNet's KVStore: their arguments, and what spans the keys."""

from __future__ import annotations

import logging
import math
import pickle
from collections.abc import Mapping
from typing import Any, NoReturn

import mxnet as mx

from gradkv import _store
from gradkv._errors import Error
from gradkv._store import Key, Keys, Store
from gradkv.mxnet import _arrays, _states
from gradkv.mxnet._arrays import NDArray, is_dense
from gradkv.mxnet._key import StoredKey
from gradkv.mxnet._owner import Owner

_log = logging.getLogger("gradkv")

_LARGE_KEY = 1 << 20  # Elements. Below it, a dense step costs too little to speak of.
_SGDS = ("SGD", "NAG")  # With a master copy, they are never lazy.
_DEVICE = ("device", "local_allreduce_device")
_OWN_STORE = "Give each Trainer a store of its own."


class KVStore(mx.kv.KVStore):  # type: ignore[misc]
    """Has the calls of `mx.kv.KVStore`. Gluon takes sparse parameters only from a subclass."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._store = _open(name, options)
        self._name = name.lower()
        self._options = options
        self._keys: dict[Key, StoredKey] = {}
        self._resetting = False  # From a second set_optimizer until the next push.
        self._updater: Any = None  # Trainer.load_states reads this.
        self._warned_of_rule = False
        self._warned_of_rows = False

    def __del__(self) -> None:
        """There is no handle of MXNet's to free."""

    @property
    def store(self) -> Store:
        """The store underneath, for `memory_report` and `close`."""
        return self._store

    @property
    def type(self) -> str:
        """The name given to `create`. Gluon and Module look for "dist" and "async" in it."""
        if self._store.mode == "async" and "async" not in self._name:
            return "dist_async"
        return self._name

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def num_workers(self) -> int:
        return self._store.num_workers

    def is_capable(self, capability: str) -> bool:
        return bool(capability.lower() == self.OPTIMIZER)

    def init(self, key: Keys, value: Any) -> None:
        """Collective. Makes each key from rank 0's value."""
        values = _group("init", key, value)
        for name, arrays in values.items():
            _check_storage("init", name, arrays)
            if name not in self._keys:
                continue
            owner = self._keys[name].owner
            if not (self._resetting and owner and owner.holds(arrays[0])):
                raise Error(
                    "already_exists",
                    f"init of {name!r}: that key exists. Init each key once. {_OWN_STORE}",
                )
            self._keys[name].check("init", arrays)
        with mx.autograd.pause():
            for name, arrays in values.items():
                if name in self._keys:
                    self._keys[name].init_again(arrays[0])
                    continue
                owner = Owner.find(self._updater, name, arrays[0])
                self._keys[name] = StoredKey(self._store, name, arrays[0], owner)
                if self._updater is not None:
                    self._follow(self._updater, [self._keys[name]])

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> None:
        """Collective. `init`, then `pull`."""
        _group("broadcast", key, out)
        self.init(key, value)
        self.pull(key, out, priority)

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        with mx.autograd.pause():
            for stored, gradients in self._gradients("push", key, value).items():
                stored.push(gradients, priority)

    def pull(
        self, key: Keys, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        with mx.autograd.pause():
            for stored, outs in self._find("pull", key, out).items():
                stored.pull(list(filter(is_dense, outs)) if ignore_sparse else outs, priority)

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> None:
        gradients = self._gradients("pushpull", key, value)
        outs = gradients if out is None else self._find("pushpull", key, out)
        with mx.autograd.pause():
            for stored, arrays in gradients.items():
                stored.pushpull(arrays, list(filter(is_dense, outs[stored])), priority)

    def row_sparse_pull(
        self, key: Keys, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> None:
        """Fills each `out` with the rows in its `row_ids`. One array of ids may serve them all."""
        call = "row_sparse_pull"
        outs = self._find(call, key, out)
        if _is_list(row_ids) and len(row_ids) == 1 and isinstance(row_ids[0], mx.nd.NDArray):
            row_ids = row_ids[0]
        if isinstance(key, list | tuple) and not _is_list(row_ids):
            row_ids = [row_ids] * len(key)
        wanted = _group(f"{call}'s row_ids", key, row_ids)
        pulls = []
        for stored, arrays in outs.items():
            context = f"{call} of {stored.name!r}"
            ids = [_arrays.distinct_ids(i, stored.shape[0], context) for i in wanted[stored.name]]
            if len(ids) == 1:
                ids *= len(arrays)
            if len(ids) != len(arrays) or any(array.stype != "row_sparse" for array in arrays):
                raise Error(
                    "invalid_argument",
                    f"{context}: pass row_sparse outputs, with one array of row_ids for each or "
                    "one for all.",
                )
            pulls += [(stored, *pair) for pair in zip(ids, arrays, strict=True)]
        with mx.autograd.pause():
            for stored, rows, array in pulls:
                stored.pull_rows(rows, array)

    def set_optimizer(self, optimizer: Any) -> None:
        """Collective. Starts from empty state. Each push reads `optimizer`'s settings afresh."""
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise Error(
                "invalid_argument",
                f"the optimizer is a {type(optimizer).__module__}.{type(optimizer).__name__}. "
                'Pass one of MXNet\'s, such as mx.optimizer.create("sgd").',
            )
        for name, stored in self._keys.items() if optimizer.param_dict else ():
            if stored.owner and optimizer.param_dict.get(name) is not stored.owner.parameter:
                raise Error(
                    "already_exists",
                    f"key {name!r} holds {stored.owner.name}, for another Trainer. {_OWN_STORE}",
                )
        self._set_updater(mx.optimizer.get_updater(optimizer))
        self._resetting = bool(self._keys)

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """Collective, and before the first `init`. Takes MXNet's "2bit", or "fp16" or "bf16"."""
        if not isinstance(compression_params, Mapping):
            raise Error("invalid_argument", 'pass compression as a dict, as {"type": "2bit"}.')
        compression = None if compression_params == {"type": "none"} else dict(compression_params)
        if compression == self._options.get("compression"):
            return
        if self._keys:
            raise Error(
                "failed_precondition",
                "the store has keys already. Call set_gradient_compression before the first init.",
            )
        # A store's compression is fixed when it is made. If this fails, the old one still works.
        options: dict[str, Any] = {**self._options, "compression": compression}
        old, self._store = self._store, _open(self._name, options)
        self._options = options
        old.close()

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """Writes MXNet's format. Any one worker can do it alone."""
        updater = self._updater_with_optimizer("save_optimizer_states")
        states = dict(updater.states)
        with mx.autograd.pause():
            for stored in self._keys.values():
                states |= stored.states()
        data = pickle.dumps((states, updater.optimizer) if dump_optimizer else states)
        with open(fname, "wb") as file:
            file.write(data)

    def load_optimizer_states(self, fname: str) -> None:
        """Collective. The file is a pickle, which can run any code: load only your own."""
        optimizer = self._updater_with_optimizer("load_optimizer_states").optimizer
        self._set_updater(_states.read_updater(fname, optimizer))

    def _set_updater(self, updater: Any) -> None:
        with mx.autograd.pause():
            self._follow(updater, list(self._keys.values()))
        self._updater = updater

    def _barrier(self) -> None:
        self._store.barrier()

    def _send_command_to_servers(self, head: int, body: str) -> None:
        raise Error(
            "unimplemented", "gradkv's servers take no commands. Use gradkv-server's flags."
        )

    def _follow(self, updater: Any, keys: list[StoredKey]) -> None:
        for stored in keys:
            stored.check_updater(updater)
        for stored in keys:
            stored.follow(updater)
            if stored.updates_on_workers and self.rank == 0 and not self._warned_of_rule:
                self._warned_of_rule = True
                _log.warning(
                    "the store has no rule for %s on key %r, so it only sums, and each worker "
                    "keeps the value and its state in host memory",
                    type(getattr(updater, "optimizer", updater)).__name__,
                    stored.name,
                )

    def _updater_with_optimizer(self, call: str) -> Any:
        if not isinstance(self._updater, mx.optimizer.Updater):
            raise Error("failed_precondition", f"{call} needs an optimizer. Call set_optimizer.")
        return self._updater

    def _find(self, call: str, key: Keys, value: Any) -> dict[StoredKey, list[NDArray]]:
        found = {}
        for name, arrays in _group(call, key, value).items():
            if name not in self._keys:
                raise Error(
                    "not_found",
                    f"{call} of {name!r}: there is no such key. Call init for it first.",
                )
            self._keys[name].check(call, arrays)
            found[self._keys[name]] = arrays
        return found

    def _gradients(self, call: str, key: Keys, value: Any) -> dict[StoredKey, list[NDArray]]:
        found = self._find(call, key, value)
        for stored, arrays in found.items():
            _check_storage(call, stored.name, arrays)
            if not is_dense(arrays[0]) and stored.fills_in_rows:
                self._warn_of_rows(stored)
        self._resetting = False
        return found

    def _warn_of_rows(self, stored: StoredKey) -> None:
        if self._warned_of_rows or self.rank != 0 or math.prod(stored.shape) < _LARGE_KEY:
            return
        self._warned_of_rows = True
        optimizer = self._updater.optimizer
        kind = type(optimizer).__name__
        _log.warning(
            "%s is not lazy here, so each step sums and updates all %d rows of key %r. To touch "
            "only the batch's rows, train with `opt = mx.optimizer.%s(); opt.lazy_update = True`%s",
            kind,
            stored.shape[0],
            stored.name,
            kind,
            ", without multi_precision" if optimizer.multi_precision and kind in _SGDS else "",
        )


def create(name: str = "local", **options: Any) -> KVStore:
    """Collective. Takes the place of `mx.kv.create`; pass the result as `kvstore=`.

    Args:
        name: One of MXNet's types, such as "device" or "dist_sync", or one of gradkv's.
        options: Those of `gradkv.create`, apart from its `name`.
    """
    return KVStore(name, options)


def _open(name: str, options: dict[str, Any]) -> Store:
    store = _choose(name, options)
    store._adapter = _refuse_checkpoint
    return store


def _refuse_checkpoint(_: Store) -> NoReturn:
    raise Error(
        "unimplemented",
        "MXNet keeps the update counts and its own copy of the weights, so the store's save and "
        "load would not resume a run. Use save_parameters and Trainer.save_states, or "
        "save_optimizer_states, and their loads.",
    )


def _choose(name: str, options: dict[str, Any]) -> Store:
    """MXNet's "device" also serves CPU contexts."""
    wants_gpus = isinstance(name, str) and name.lower() in _DEVICE
    if not wants_gpus or options.get("devices") is not None or mx.context.num_gpus():
        return _store.create(name, **options)
    store = _store.create("local", **options)
    if store.rank == 0:
        _log.warning('MXNet sees no GPU, so the "%s" store sums on the CPU, as "local" does', name)
    return store


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _group(call: str, key: Any, value: Any) -> dict[Key, list[NDArray]]:
    """Each key's arrays. As in MXNet, a key that is named twice has the arrays of both places."""
    if not _is_list(key):
        key, value = [key], [value]
    elif not _is_list(value) or len(value) != len(key):
        raise Error(
            "invalid_argument", f"{call} has a list of {len(key)} keys. Pass a list of that length."
        )
    grouped: dict[Key, list[NDArray]] = {}
    for name, given in zip(key, value, strict=True):
        if not isinstance(name, str | int):
            raise Error("invalid_argument", f"{call}: {name!r} is no key. Pass a str or an int.")
        arrays = given if _is_list(given) else [given]
        if not arrays or not all(isinstance(array, mx.nd.NDArray) for array in arrays):
            raise Error(
                "invalid_argument",
                f"{call} of {name!r}: pass an NDArray, or a list with one for each context.",
            )
        grouped.setdefault(name, []).extend(arrays)
    return grouped


def _check_storage(call: str, name: Key, arrays: list[NDArray]) -> None:
    if all(map(is_dense, arrays)):
        return
    if not all(isinstance(array, mx.nd.sparse.RowSparseNDArray) for array in arrays):
        raise Error(
            "invalid_argument",
            f"{call} of {name!r}: the arrays must be all dense or all row_sparse. Use tostype.",
        )
