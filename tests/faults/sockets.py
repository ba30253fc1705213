"""The Unix sockets of the workers that a test has started."""

import contextlib
import os
from pathlib import Path


def unix_sockets():
    """The name of each named Unix socket, by inode. Abstract ones start with @."""
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return {f"socket:[{row[6]}]": row[7] for row in rows if len(row) > 7}


def socket_names(worker):
    sockets = unix_sockets()
    # The standard streams are the test runner's.
    files = [fd for fd in Path(f"/proc/{worker.process.pid}/fd").iterdir() if int(fd.name) > 2]
    targets = []
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            targets.append(os.readlink(file))
    return {sockets[target] for target in targets if target in sockets}
