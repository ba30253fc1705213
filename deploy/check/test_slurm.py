"""Runs train.sbatch on a real Slurm, which lives and ends in the cluster's namespaces.

Opt-in: install slurmctld, slurmd, slurm-client and munge, and set GRADKV_TEST_SLURM=1.
"""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEMO = ("python", ROOT / "client/examples/digits.py")
SETTINGS = """
ClusterName=check
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={nodes} CPUs=2
PartitionName=all Nodes=ALL Default=YES MaxTime=5
"""

pytestmark = pytest.mark.skipif(
    os.environ.get("GRADKV_TEST_SLURM") != "1", reason="set GRADKV_TEST_SLURM=1 to start a Slurm"
)


class Slurm:
    def __init__(self, cluster, folder, count):
        self._cluster, self._folder, self._count = cluster, folder, count
        self._env = {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}
        nodes = [f"node{number}" for number in range(count)]
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, nodes=",".join(nodes)))
        # No plugin here uses cgroups, but slurmd would look for them if not told which kind.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        # --force, because munged objects to a folder that other users cannot enter.
        munged = ["munged", "--foreground", "--force"]
        munged += [f"--{flag}={folder}/munge.{ending}" for flag, ending in files.items()]

        cluster.add(*nodes)
        cluster.wait_for(cluster.start("node0", munged), "Created 2 work threads")
        cluster.wait_for(cluster.start("node0", ["slurmctld", "-D"], self._env), "as primary")
        for node in nodes:
            (folder / f"spool-{node}").mkdir()
            cluster.wait_for(cluster.start(node, ["slurmd", "-D"], self._env), "slurmd started")

    def submit(self, *command, servers=0):
        """The job's exit status and output."""
        output = self._folder / "job.out"
        sbatch = ["sbatch", "--wait", f"--nodes={self._count}", f"--output={output}"]
        sbatch += [f"--export=ALL,SERVERS={servers}"] * bool(servers)
        script = ROOT / "deploy/slurm/train.sbatch"
        job = self._cluster.start("node0", [*sbatch, script, *command], self._env)
        return job.wait(), output.read_text()


@pytest.mark.parametrize(
    ("nodes", "servers", "placement"),
    [
        (2, 0, r"servers: none; workers: 2 on each of node0 node1\n"),
        (1, 2, r"servers: node0:\d+,node0:\d+; workers: 2 on each of node0\n"),
        (4, 2, r"servers: node0:\d+,node1:\d+; workers: 2 on each of node2 node3\n"),
    ],
    ids=["no servers", "one node", "four nodes"],
)
def test_the_job_trains_the_demo(cluster, tmp_path, nodes, servers, placement):
    status, output = Slurm(cluster, tmp_path, nodes).submit(*DEMO, servers=servers)
    assert status == 0, output
    assert re.search(placement, output), output
    assert float(re.search(r"gradkv distributed +([\d.]+)%", output)[1]) >= 95
    assert len(re.findall(r"worker \d store memory", output)) == min(2 * nodes, 4)
    assert "error" not in output, "Slurm had to end a step"


def test_the_job_ends_with_its_workers_failure(cluster, tmp_path):
    status, output = Slurm(cluster, tmp_path, 1).submit("sh", "-c", "exit 7")
    assert status == 7, output
