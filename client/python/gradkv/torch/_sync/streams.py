"""The store orders a tensor's current stream. These let it order one that was current earlier."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def current(gpu: Any) -> torch.cuda.Stream | None:
    """None for an emulated GPU, or none."""
    return torch.cuda.current_stream(gpu) if gpu is not None and gpu.type == "cuda" else None


@contextmanager
def using(stream: torch.cuda.Stream | None) -> Iterator[None]:
    if stream is None or stream == current(stream.device):
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):  # No context on GPU 0.
        yield
