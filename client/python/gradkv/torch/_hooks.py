"""Connects the C++ GradientTracker to autograd, and disconnects it with its optimizer."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradkv import _core
from gradkv.torch import _guard

_trainers: Counter[int] = Counter()  # How many live optimizers list each parameter, by its id.

# Those that act at the end of `backward`, oldest first.
_listeners: weakref.WeakValueDictionary[int, Hooks] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def is_claimed(parameter: Tensor) -> bool:
    return id(parameter) in _trainers


class Hooks:
    """Nothing that autograd holds refers to this, so dropping the optimizer removes the hooks."""

    def __init__(self, follows: bool, guards: bool) -> None:
        self.tracker = _core.GradientTracker()
        self._follows = follows
        self._guards = guards
        self._handles: list[RemovableHandle] = []
        self._claimed: list[Tensor] = []
        self._size = 0
        self._at_end: weakref.WeakMethod[Callable[[], None]] | None = None
        self._in_backward = False
        self._task = -1  # The graph task whose end it waits for.
        if guards:
            self.tracker.guard(_guard.Gradient, _guard.ZeroedGradient, _guard.check_gradient)
        self.remove = weakref.finalize(self, _remove, self._handles, self._claimed)

    def add(self, parameter: Tensor | None, name: str, sparse: bool) -> None:
        """Gives the tracker its next slot."""
        index, self._size = self._size, self._size + 1
        self.tracker.add(parameter, name, sparse)
        if parameter is None or not (self._follows and parameter.is_floating_point()):
            return
        # A frozen parameter refuses new hooks but keeps old ones, and may be unfrozen at any time.
        requires_grad = parameter.requires_grad
        parameter.requires_grad_(True)
        hooked: Any = parameter
        if self._guards:
            self._handles.append(hooked.register_hook(_hook(self.tracker.before, index)))
        after = _hook(self.tracker.after, index)
        self._handles.append(hooked.register_post_accumulate_grad_hook(after))
        parameter.requires_grad_(requires_grad)

    def claim(self, parameter: Tensor) -> None:
        self._claimed.append(parameter)
        _trainers[id(parameter)] += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Backward passes in this context only accumulate."""
        before = self.tracker.pause(True)
        try:
            yield
        finally:
            self.tracker.pause(before)

    def after_backward(self, method: Callable[[], None]) -> None:
        """Calls `method` at the end of each `backward` that reaches a slot, unless paused."""
        self._at_end = weakref.WeakMethod(method)
        _listeners[next(_numbers)] = self
        self.tracker.on_backward(weakly(self._begin_task))

    def _begin_task(self) -> None:
        self._in_backward = True
        self._await_task()

    def _await_task(self, *_: object) -> None:
        self._task = task = torch._C._current_graph_task_id()
        torch.autograd.Variable._execution_engine.queue_callback(partial(self._end_task, task))

    def _end_task(self, task: int) -> None:
        # Reentrant checkpointing runs a task of its own, inside a node of the one that counts.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(weakly(self._await_task))
            return
        # The first callback serves all, since ranks may have reached them in different orders.
        for hooks in list(_listeners.values()):
            if hooks._in_backward and hooks._task == task:
                hooks._in_backward = False
                if hooks._at_end and (method := hooks._at_end()):
                    method()


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `method`, or nothing once its object is gone."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (alive := reference()) and alive(*arguments)


def _hook(method: Callable[[int, Tensor], None], index: int) -> Any:
    """A partial runs no Python."""
    return unserializable_hook(partial(method, index))  # type: ignore[no-untyped-call]


def _remove(handles: list[RemovableHandle], claimed: list[Tensor]) -> None:
    for handle in handles:
        handle.remove()
    for parameter in claimed:
        _trainers[id(parameter)] -= 1
        if not _trainers[id(parameter)]:
            del _trainers[id(parameter)]
            _guard.release(parameter)
