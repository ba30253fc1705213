"""Disks that misbehave: a hook before each file-system call, and a tiny file system."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from support.namespaces import private_namespace

SHIM = Path(__file__).resolve().parents[2] / "build/cmake/tests/checkpoints/libdisk_shim.so"
CTRL_C = -1_000_000  # As in disk_shim.cc, which lists a hook's other answers.
LIFETIME_S = 120


@contextlib.contextmanager
def shimmed_process():
    """Gives `run(function, *arguments)`, which calls it in a new process that has the shim.

    That returns the function's result, or `signal.SIGKILL` if the process was killed.
    """
    if not SHIM.exists():
        pytest.skip("the C++ tests are not built")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(SHIM), prepend=":")
            patch.setenv("OPENBLAS_NUM_THREADS", "1")
            pool.submit(int).result()
        yield lambda *call: pool.submit(_in_a_child, *call).result()


def _in_a_child(function, *arguments):
    def run():
        signal.alarm(LIFETIME_S)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        try:
            sender.send((function(*arguments), None))
        except BaseException as error:
            sender.send((None, repr(error)))
            raise

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    with receiver:
        with sender:
            child.start()
        try:
            result, error = receiver.recv()
        except EOFError:
            result, error = signal.SIGKILL, None
    child.join()
    assert error is None, error
    assert child.exitcode == (-result if result is signal.SIGKILL else 0), child.exitcode
    return result


@contextlib.contextmanager
def hooked(folder, hook=lambda *_: 0):
    """Asks `hook(number, call, path)` before each call under `folder`, and lists those calls."""
    calls = []

    @ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p)
    def ask(call, path):
        calls.append((call.decode(), os.path.relpath(os.fsdecode(path), folder)))
        return hook(len(calls) - 1, *calls[-1]) or 0

    shim, prefix = ctypes.CDLL(str(SHIM)), os.fsencode(os.path.realpath(folder))
    shim.SetHook(prefix, ask)
    try:
        yield calls
    finally:
        shim.SetHook(prefix, None)


@contextlib.contextmanager
def small_disk(mount_point, size):
    """A tmpfs in a private mount namespace. Gives a path to it, and another that is read-only."""
    for name in ("writable", "read-only"):
        (mount_point / name).mkdir()
    setup = f"mount -t tmpfs -o size={size} none writable && mount --bind -o ro writable read-only"
    with private_namespace("--mount", setup, cwd=mount_point) as pid:
        inside = Path(f"/proc/{pid}/cwd")
        yield inside / "writable", inside / "read-only"
