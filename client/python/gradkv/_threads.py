"""Tells a store that is stuck whether another thread might yet make the missing call."""

import sys
import threading
import traceback
from types import FrameType

# Threads that run only these modules serve a progress bar, a DataLoader or a compiler.
_SERVICES = ("tqdm._monitor", "multiprocessing.queues", "torch.utils.data", "torch._inductor")


def others_may_call() -> bool:
    others = [top for ident, top in sys._current_frames().items() if ident != threading.get_ident()]
    return any(map(_may_call, others))


def _may_call(top: FrameType) -> bool:
    is_autograds = isinstance(threading.current_thread(), threading._DummyThread)
    if is_autograds and top.f_code.co_name == "_engine_run_backward":  # It waits for this thread.
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top)]
    entry = next((module for module in reversed(modules) if module != "threading"), "")
    return not entry.startswith(_SERVICES)
