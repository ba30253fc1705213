"""Lets the next forward pass start while GPUs are still gathering the new weights.

Until the gather has ended a parameter has another class, under which each use first makes the
current stream wait for that parameter's bucket. But `vmap`, `torch.tensor` and others take a
tensor with no __torch_function__. So until its first use a parameter also trades places with a
differentiable alias of itself, whose operators all come to __torch_dispatch__.

Compiled code, CUDA graphs and C++ extensions could still read its memory. Wherever those may
exist, the stream waits for the whole gather in `step`. A read through a kept address cannot be
seen at all, so the script has to ask for the overlap.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Handle
from gradkv.torch._params import layout
from gradkv.torch._params.masks import exist, get_each, mask, pick, set_each, take, where
from gradkv.torch._params.plan import Plan
from gradkv.torch._sync import streams

# These read no element, and loops use them between the step and the next pass.
_METADATA = {
    *("grad", "requires_grad", "is_leaf", "device", "is_cuda", "is_cpu", "is_sparse", "layout"),
    *("dtype", "is_floating_point", "shape", "size", "ndim", "dim", "numel"),
}
_RUN_OTHER_CODE = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_TORCH_FOLDER = os.fsencode(os.path.realpath(torch.__path__[0]))

_gathers: weakref.WeakSet["Gather"] = weakref.WeakSet()
_leaves: dict[int, Tensor] = {}  # By a parameter's id: what has its place in autograd meanwhile.


class Gather:
    """One step's. It lasts until it is released or dropped."""

    def __init__(self, handle: Handle, plan: Plan, indices: list[int], overlap: bool) -> None:
        """`indices` are the slots of the call's keys."""
        self._handle, self._on_stream = handle, plan.on_stream
        self._stream = streams.current(plan.gpu)
        self._parameters = take(plan.parameters, indices)
        self._entries: dict[int, int] = {}
        _gathers.add(self)

        # The plan keeps a view of each weight that has an order of its own.
        ours = exist(get_each(take(plan.slots, indices), "order"))
        self._watched = mask(map(is_, map(type, self._parameters), repeat(nn.Parameter)))
        self._watched &= layout.other_users(self._parameters) == ours
        self._watched &= ~plan.staged.copied[indices]
        if not (overlap and self._watched.any() and _sees_every_use()):
            self.release()
        else:
            any(map(handle._native.order, repeat(self._on_stream), where(~self._watched)))

    def watch(self) -> None:
        """Call it once the step no longer touches the parameters."""
        if self not in _gathers:
            return
        self._parameters = parameters = pick(self._parameters, self._watched)
        with torch.inference_mode(False), torch.enable_grad():
            aliases: Any = list(map(Tensor.as_subclass, parameters, repeat(ArrivingParameter)))
        self._entries = dict(zip(map(id, parameters), where(self._watched), strict=True))
        _leaves.update(zip(self._entries, aliases, strict=True))
        _trade(parameters, aliases, nn.Parameter)
        set_each(parameters, "__class__", repeat(ArrivingParameter))

    def await_one(self, parameter: Tensor) -> None:
        """At each use, since the next may be on another stream."""
        if (entry := self._entries.get(id(parameter))) is None:
            return
        if self._handle.done():
            return self.release()
        self.order(entry)
        if (leaf := _leaves.pop(id(parameter), None)) is not None:
            _trade([parameter], [leaf], ArrivingParameter)

    def order(self, entry: int | None = None) -> None:
        """Orders the current stream and the step's after one key, or after all."""
        self._handle._order(self._on_stream, entry)
        with streams.using(self._stream):
            self._handle._order(self._on_stream, entry)

    def release(self) -> None:
        try:
            self.order()
        finally:
            _gathers.discard(self)
            parameters, entries = self._parameters, self._entries
            self._parameters, self._entries = [], {}
            if entries:
                leaves: Any = list(map(_leaves.pop, entries, repeat(None)))
                unused = exist(leaves)
                _trade(pick(parameters, unused), pick(leaves, unused), ArrivingParameter)
                set_each(parameters, "__class__", repeat(nn.Parameter))

    def __del__(self) -> None:
        if self._parameters:
            with contextlib.suppress(Error):  # The store's next call raises it.
                self.release()


def _trade(parameters: list[Tensor], others: list[Tensor], others_class: type) -> None:
    any(map(torch._C._swap_tensor_impl, parameters, others))
    set_each(others, "__class__", repeat(others_class))


class ArrivingParameter(nn.Parameter):
    """What a parameter is while its new value may still be on its way."""

    __dlpack_c_exchange_api__ = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # For `type(p)(data)`, as in a deep copy.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(getattr(func, "__self__", func), "__name__", "") in _METADATA:
            args = tuple(leaves_of(args))
        elif sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            release_all()  # It wants the result of `detach` to have the class of its argument.
            return nn.Parameter(args[0])
        elif not {cls, Tensor}.issuperset(types) or func in (*_RUN_OTHER_CODE, Tensor.__repr__):
            release_all()  # The call may not run with other subclasses turned off.
            if not any(type(each) is cls for each in tree_leaves((args, kwargs))):
                return func(*args, **kwargs)
        else:
            for leaf in tree_leaves((args, kwargs)):
                for gather in list(_gathers) if type(leaf) is cls else ():
                    gather.await_one(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for gather in list(_gathers):
            gather.order()
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, Tensor.detach, (args, kwargs or {}))
        return func(*args, **kwargs)


_foreach_utils._foreach_supported_types.append(ArrivingParameter)


def leaves_of(parameters: Sequence[Any]) -> Iterator[Any]:
    """What has the `.grad` of each, to be reached with no Python."""
    return map(_leaves.get, map(id, parameters), parameters)


def release_all(*_: object) -> None:
    for gather in list(_gathers):
        gather.release()


def _sees_every_use() -> bool:
    dynamo: Any = torch._dynamo
    scripts: Any = torch.jit._state._python_cu
    if release_all not in dynamo.callback_handler.start_callbacks:  # A reset clears them.
        dynamo.callback_handler.register_start_callback(release_all)
    _release_before_replays_and_forks()
    return (
        not dynamo.convert_frame.input_codes.seen
        and not scripts.get_functions()
        and all(map(_is_torchs, _core.tensor_libraries()))
    )


@functools.cache
def _release_before_replays_and_forks() -> None:
    os.register_at_fork(before=release_all)
    if register := getattr(torch.cuda.graphs, "register_graph_replay_start_hook", None):
        register(release_all)
        return
    graph: Any = torch.cuda.CUDAGraph  # This PyTorch has no such hook.
    replay = graph.replay

    @functools.wraps(replay)
    def release_and_replay(self: Any) -> None:
        release_all()
        replay(self)

    graph.replay = release_and_replay


@functools.cache
def _is_torchs(library: bytes) -> bool:
    return os.path.realpath(library).startswith(_TORCH_FOLDER + b"/")
