"""Whether a backward pass inside `no_sync()` only accumulates.

DistributedDataParallel decides that in the forward pass, which gradkv does not see. But autograd
numbers its nodes as they are made, so a graph shows whether it is older than the context.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gradkv import _core


class NoSync:
    """One reducer's. Most loops make no node outside the context, and then no graph is searched."""

    def __init__(self, hook: _core.GradientHook) -> None:
        self._hook = hook
        self._depth = self._thread = 0
        self._outside = range(0)  # The numbers of the nodes that were made just before it.
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._start = _next_number()

    @contextmanager
    def entered(self) -> Iterator[None]:
        if not self._depth:
            self._outside = range(self._start, _next_number())
            self._thread = threading.get_ident()
            self._hook.paused = not self._outside
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._hook.paused = False
                self.forget_graphs()

    def holds_back(self) -> bool:
        """For a hook: whether the forward pass that used its parameter was in the context."""
        accumulator, newest_function = torch._C._current_autograd_node(), -1
        if not (self._depth and hasattr(accumulator, "variable")):  # Or the pass has begun.
            return False
        for node in _walk(_roots(self._thread)):
            if accumulator in dict(node.next_functions):
                return node._sequence_nr() not in self._outside
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                newest_function = max(newest_function, node._sequence_nr())
        return newest_function not in self._outside  # A reentrant checkpoint hides its parameters.


def _roots(thread: int) -> list[Any]:
    """What that thread called `backward` on. Autograd does not tell its hooks."""
    stack = traceback.walk_stack(sys._current_frames().get(thread))
    calls = [frame for frame, _ in stack if frame.f_code is torch.autograd.backward.__code__]
    tensors = tree_leaves(calls[-1].f_locals["tensors"]) if calls else []
    return [getattr(each, "grad_fn", None) for each in tensors]


def _walk(nodes: list[Any]) -> Iterator[Any]:
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            yield node
            nodes += dict(node.next_functions)


def _next_number() -> int:
    number: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return number
