"""Lets the next forward pass start while GPUs are still gathering the new weights.

Until the gather has ended a parameter has another class, under which each use first makes the
current stream wait for that parameter's bucket. Code that reaches the memory in another way would
not wait. So wherever such code may exist, the stream waits for the whole gather in `step`.
"""

import contextlib
import functools
import os
import weakref
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves

from gradkv import _core
from gradkv._errors import Error
from gradkv._store import Handle
from gradkv.torch._params import layout
from gradkv.torch._params.masks import exist, get_each, mask, pick, set_each, take, where
from gradkv.torch._params.plan import Plan

# These read no element, and loops use them between the step and the next pass.
_METADATA = {
    *("grad", "requires_grad", "is_leaf", "device", "is_cuda", "is_cpu", "is_sparse", "layout"),
    *("dtype", "is_floating_point", "shape", "size", "ndim", "dim", "numel"),
}
_TORCH_FOLDER = os.fsencode(os.path.realpath(torch.__path__[0]))

_gathers: weakref.WeakSet["Gather"] = weakref.WeakSet()


class Gather:
    """One step's. It lasts until it is released or dropped."""

    def __init__(self, handle: Handle, plan: Plan, indices: list[int]) -> None:
        """`indices` are the slots of the call's keys."""
        self._handle, self._on_stream = handle, plan.on_stream
        self._stream = torch.cuda.current_stream(plan.gpu) if plan.gpu.type == "cuda" else None  # type: ignore[union-attr]
        self._parameters = take(plan.parameters, indices)
        self._entries: dict[int, int] = {}
        self._hook: Any = None
        _gathers.add(self)

        # The plan keeps a view of each weight that has an order of its own.
        ours = exist(get_each(take(plan.slots, indices), "order"))
        self._watched = mask(map(is_, map(type, self._parameters), repeat(nn.Parameter)))
        self._watched &= layout.other_users(self._parameters) == ours
        self._watched &= ~plan.staged.copied[indices]
        if not (self._watched.any() and _sees_every_use()):
            self.release()
        else:
            any(map(handle._native.order, repeat(self._on_stream), where(~self._watched)))

    def watch(self) -> None:
        """Call it once the step no longer touches the parameters."""
        if self in _gathers:
            self._parameters = pick(self._parameters, self._watched)
            self._entries = dict(zip(map(id, self._parameters), where(self._watched), strict=True))
            self._hook = register_module_forward_pre_hook(_before_forward)
            set_each(self._parameters, "__class__", repeat(ArrivingParameter))

    def await_one(self, parameter: Tensor) -> None:
        """At each use, since the next may be on another stream."""
        if (entry := self._entries.get(id(parameter))) is not None:
            self.release() if self._handle.done() else self._handle._order(self._on_stream, entry)

    def release(self) -> None:
        """Orders the step's stream and the current one after all of it."""
        try:
            self._handle._order(self._on_stream)
            if self._stream is not None and self._stream != torch.cuda.current_stream():
                with torch.cuda.stream(self._stream):
                    self._handle._order(self._on_stream)
        finally:
            _gathers.discard(self)
            if self._entries:
                set_each(self._parameters, "__class__", repeat(nn.Parameter))
                self._hook.remove()
            self._parameters, self._entries = [], {}

    def __del__(self) -> None:
        if self._parameters:
            with contextlib.suppress(Error):  # The store's next call raises it.
                self.release()


class ArrivingParameter(nn.Parameter):
    """What a parameter is while its new value may still be on its way."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not {cls, Tensor}.issuperset(types) or func in _RUN_OTHER_CODE:
            release_all()  # The call may not run with other subclasses turned off.
            return func(*args, **kwargs)
        if getattr(getattr(func, "__self__", func), "__name__", "") not in _METADATA:
            for leaf in tree_leaves((args, kwargs)):
                for gather in list(_gathers) if type(leaf) is cls else ():
                    gather.await_one(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        release_all()  # Or the copy would be of this class.
        return nn.Parameter.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]


_RUN_OTHER_CODE = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_foreach_utils._foreach_supported_types.append(ArrivingParameter)  # type: ignore[arg-type]


def release_all(*_: object) -> None:
    for gather in list(_gathers):
        gather.release()


def _before_forward(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Another subclass that comes first among an operator's arguments may hide the call."""
    for each in tree_leaves(inputs):
        if isinstance(each, Tensor) and type(each) not in (Tensor, nn.Parameter, ArrivingParameter):
            release_all()


def _sees_every_use() -> bool:
    """Compiled code, CUDA graphs and C++ extensions take a tensor with no __torch_function__."""
    dynamo: Any = torch._dynamo
    scripts: Any = torch.jit._state._python_cu
    if release_all not in dynamo.callback_handler.start_callbacks:  # A reset clears them.
        dynamo.callback_handler.register_start_callback(release_all)
    return (
        _hears_of_replays()
        and not dynamo.convert_frame.input_codes.seen
        and not scripts.get_functions()
        and all(map(_is_torchs, _core.tensor_libraries()))
    )


@functools.cache
def _hears_of_replays() -> bool:
    if register := getattr(torch.cuda.graphs, "register_graph_replay_start_hook", None):
        register(release_all)
        os.register_at_fork(before=release_all)
    return register is not None


@functools.cache
def _is_torchs(library: bytes) -> bool:
    return os.path.realpath(library).startswith(_TORCH_FOLDER + b"/")
