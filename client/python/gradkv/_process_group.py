"""What PyTorch knows about the job, which the launcher's variables may not say."""

import contextlib
import functools
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from gradkv._errors import Error

_CONNECT_TIMEOUT = timedelta(seconds=60)


def _initialized() -> Any:
    """`torch.distributed`, if this process has a process group."""
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def membership() -> tuple[int, int] | None:
    """This process's rank and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if (dist := _initialized()) else None


def is_whole_job(rank: int | None, world_size: int | None) -> bool:
    """Whether numbers that were given by hand are for all of the launcher's workers."""
    if group := membership():
        return group[1] == world_size
    return (os.getenv("RANK"), os.getenv("WORLD_SIZE")) == (str(rank), str(world_size))


def job_name() -> str | None:
    """A name that the first rank to ask leaves in PyTorch's store, where there is one.

    It is the same however ranks spell the master's address, and needs no variable at all.
    """
    several_nodes = os.getenv("GROUP_WORLD_SIZE", "1") != "1"
    if not (_group_store() if _initialized() else several_nodes and _agent_has_store()):
        return None
    proposal = f"torch:{socket.gethostname()}:{secrets.token_hex(8)}"
    with _asking("the job's name", ", or name the job with job= or GRADKV_JOB") as store:
        name: str = store.compare_set("gradkv/job", "", proposal).decode()
    return name


def has_store() -> bool:
    """Whether `exchange` has a store to use, or may start one at MASTER_ADDR."""
    if _group_store():
        return True
    launched = all(map(os.getenv, ("MASTER_ADDR", "MASTER_PORT")))
    return launched and (_agent_has_store() or "torch" in sys.modules)


def master() -> str | None:
    """The host of the process group's store, which `init_method` may have named."""
    store = _group_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def exchange(key: bytes, value: bytes) -> bytes:
    """Returns what a key holds for all ranks. Rank 0 alone gives a `value`, which sets it."""
    if not (value or _group_store() or _master_listens()):
        return b""  # The caller asks again, within its own timeout.
    name = key.decode(errors="backslashreplace")
    with _asking("the address of rank 0's server", is_first=bool(value)) as store:
        if value:
            store.set(name, value)
        held: bytes = store.get(name) if store.check([name]) else b""
    return held


@contextlib.contextmanager
def _asking(what: str, way_out: str = "", *, is_first: bool = False) -> Iterator[Any]:
    try:
        serves = is_first and not _agent_has_store()
        yield _group_store() or _store_at(
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], serves
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            "unavailable",
            f"PyTorch's store did not give {what} ({reason}). Check MASTER_ADDR and MASTER_PORT, "
            f"and that rank 0 is still running{way_out}.",
        ) from None


def _master_listens() -> bool:
    try:
        socket.create_connection(
            (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 2
        ).close()
    except OSError:
        return False
    except (ValueError, OverflowError):
        pass  # PyTorch says what is wrong with the port.
    return True


def _group_store() -> Any:
    dist = _initialized()
    usable = dist and dist.get_world_size() > 1 and dist.get_backend() != "mpi"
    return dist.distributed_c10d._get_default_store() if usable else None


def _agent_has_store() -> bool:
    return os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"


@functools.cache
def _store_at(address: str, port: str, serves: bool) -> Any:
    """torchrun's, or else one in rank 0, which a later init_process_group can share."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(
        address,
        int(port),
        is_master=serves,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
    )
