"""What PyTorch knows about the job, which the launcher's variables may not say."""

import os
import secrets
import socket
import sys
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


def job_name() -> str | None:
    """A name that the first rank to ask leaves in PyTorch's store, where there is one.

    It is the same however ranks spell the master's address, and needs no variable at all.
    """
    proposal = f"torch:{socket.gethostname()}:{secrets.token_hex(8)}"
    try:
        store = _shared_store()
        return store.compare_set("gradkv/job", "", proposal).decode() if store else None
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            "unavailable",
            f"PyTorch's store did not give the job's name ({reason}). Check that rank 0 is still "
            "running, or name the job with job= or GRADKV_JOB.",
        ) from None


def _shared_store() -> Any:
    if dist := _initialized():
        has_store = dist.get_world_size() > 1 and dist.get_backend() != "mpi"
        return dist.distributed_c10d._get_default_store() if has_store else None
    variables = os.environ
    several_nodes = variables.get("GROUP_WORLD_SIZE", "1") != "1"
    if not several_nodes or variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
    return TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
