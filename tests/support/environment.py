"""Keeps tests apart from the job and the servers of whoever runs them."""

import os

PREFIXES = (
    *("TORCHELASTIC_", "MASTER_", "OMPI_COMM_", "PMIX_", "SLURM_", "DMLC_"),
    *("GRADKV_TOKEN", "GRADKV_TLS_"),
)
NAMES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("GRADKV_JOB", "GRADKV_SERVERS", "GRADKV_HOST_SUM", "GRADKV_KEEPALIVE", "GRADKV_LOG"),
    *("GRADKV_COLOCATE", "GRADKV_SOCKET_IFNAME"),
}


def clear_outside_settings(*more_prefixes):
    """The suite may run under Slurm or mpirun, or beside real servers that it must not reach."""
    for name in list(os.environ):
        if name in NAMES or name.startswith(PREFIXES + more_prefixes):
            del os.environ[name]
