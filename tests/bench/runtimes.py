"""How each runtime's workers are started: PyTorch's, DeepSpeed's, Open MPI's and MXNet's."""

import shutil
import socket
import sys
import tempfile
from pathlib import Path

import machine

from support.bench_workers import BenchWorkers, Unavailable
from support.processes import python_path

WORKER = Path(__file__).with_name("worker.py")


def _start(runtime, count, commands):
    program = [WORKER, runtime, count]
    return BenchWorkers(count, [([*command, *program], env) for command, env in commands])


def start_torch(workers):
    commands = [([sys.executable], {"BENCH_RANK": rank}) for rank in range(workers)]
    return _start("ways_torch", workers, commands)


def start_deepspeed(workers):
    if not (machine.DEEPSPEED / "ready").exists():
        raise Unavailable("DeepSpeed is not in build/deepspeed. `make bench` puts it there.")
    variables = {
        "PYTHONPATH": f"{python_path()['PYTHONPATH']}:{machine.DEEPSPEED}",
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": machine.DEEPSPEED / "extensions",
    }
    commands = [([sys.executable], variables | {"BENCH_RANK": rank}) for rank in range(workers)]
    return _start("ways_deepspeed", workers, commands)


def start_mpi(workers, single_copy):
    if not shutil.which("mpirun") or "Open MPI" not in machine.output_of("mpirun", "--version"):
        raise Unavailable("Open MPI's mpirun is not on the PATH. Install openmpi-bin.")
    _require_private_network()
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["-n", str(workers), sys.executable]
    files = tempfile.mkdtemp(prefix="gradkv-bench-", dir="/dev/shm")  # A killed job leaves them.
    machine.remove_at_exit(files)
    variables = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_btl_vader_single_copy_mechanism": single_copy,
        "OMPI_MCA_btl_vader_backing_directory": files,
        "OMPI_MCA_orte_tmpdir_base": files,
    }
    return _start("ways_mpi", workers, [(command, variables)])


def start_mxnet_local(_workers, engine):
    """One process has a context for each worker, as that store is meant to be used."""
    variables = {
        "threads in an operator": {"OMP_NUM_THREADS": 2},
        "operators side by side": {"MXNET_CPU_WORKER_NTHREADS": 2},
        "naive": {"OMP_NUM_THREADS": 2, "MXNET_ENGINE_TYPE": "NaiveEngine"},
    }[engine]
    return _start("ways_mxnet", 1, [(_mxnet_python(), variables | {"BENCH_RANK": 0})])


def start_mxnet_dist(workers, servers):
    """In the scheduler and the servers, `import mxnet` never returns."""
    python = _mxnet_python()
    _require_private_network()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": port,
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_WORKER": workers,
        "DMLC_NUM_SERVER": servers,
        "BENCH_RANK": 0,  # The scheduler gives out the ranks.
    }
    roles = ["scheduler", *["server"] * servers, *["worker"] * workers]
    return _start("ways_mxnet", workers, [(python, job | {"DMLC_ROLE": role}) for role in roles])


def _mxnet_python():
    if not machine.MXNET_PYTHON.exists():
        raise Unavailable(
            "MXNet is not in build/mxnet. `make bench` puts it there on x86-64 with Python 3.11 "
            "or older."
        )
    return [str(machine.MXNET_PYTHON)]


def _require_private_network():
    if not machine.has_only_loopback():
        raise Unavailable(
            "it may listen on every interface, and no private network namespace could be made. "
            "Run as root, or allow user namespaces."
        )
