"""What a tensor subclass needs to read a call in `__torch_function__`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Kind = TypeVar("_Kind")

ZEROING = {"zero_", "_foreach_zero_"}


def name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0]  # torch.ops has "mul_.Tensor".


def instances(kind: type[_Kind], value: Any) -> Iterator[_Kind]:
    """Those in an argument, which may be a list or tuple at any depth."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from instances(kind, item)
