"""Linux namespaces: private ones for a process, and a network of several hosts on one machine.

Nothing is added to the machine's own network, and the hosts have no route out.
"""

import contextlib
import os
import shutil
import subprocess
import uuid
from typing import NamedTuple

import pytest

from support.processes import Child

INTERFACE = "eth0"  # Every host's.
BURST = "128kb"  # Two of TCP's largest segments. A larger one would let more by above the rate.
QUEUE = "50ms"


def _run(command):
    result = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"`{command}` failed: {result.stderr.strip()}")


class Host(NamedTuple):
    namespace: str
    ip: str

    @property
    def prefix(self):
        """Before a command, runs it on this host. The command keeps the process id."""
        return ("ip", "netns", "exec", self.namespace)


class Network:
    """Hosts and their switch. With `megabits`, each link carries that many a second each way."""

    def __init__(self, megabits=None):
        self._megabits = megabits
        self._name = f"gradkv-{uuid.uuid4().hex[:12]}"
        self._ports = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._switch = self._add_namespace("switch")
            _run(f"ip -n {self._switch} link add name switch up type bridge")
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_host(self):
        number = len(self._ports) + 1
        host = Host(self._add_namespace(number), f"192.0.2.{number}")  # Routed nowhere.
        port = self._ports[host] = f"port{number}"
        _run(
            f"ip -n {self._switch} link add name {port} up master switch "
            f"type veth peer name {INTERFACE} netns {host.namespace}"
        )
        _run(f"ip -n {host.namespace} address add {host.ip}/24 dev {INTERFACE}")
        for interface in ("lo", INTERFACE):
            _run(f"ip -n {host.namespace} link set dev {interface} up")
        if self._megabits:
            for namespace, interface in [(host.namespace, INTERFACE), (self._switch, port)]:
                _run(
                    f"tc -n {namespace} qdisc add dev {interface} root "
                    f"tbf rate {self._megabits}mbit burst {BURST} latency {QUEUE}"
                )
        return host

    def unplug(self, host):
        """Takes the host's link down. No connection is closed, so its peers hear nothing."""
        _run(f"ip -n {self._switch} link set dev {self._ports[host]} down")

    def _add_namespace(self, suffix):
        name = f"{self._name}-{suffix}"
        _run(f"ip netns add {name}")
        self._cleanup.callback(_run, f"ip netns delete {name}")
        return name


def why_unavailable(megabits=None):
    """Why this process cannot make such a Network, or None if it can."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need ip and tc, from the package iproute2"
    try:
        with Network(megabits) as network:
            network.add_host()
    except RuntimeError as error:  # Root in a container, or a kernel without veth or tbf.
        return str(error)
    return None


@contextlib.contextmanager
def network_or_skip():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network:
        yield network


def unshare_prefix(flag, setup="true", *, map_root=True):
    """Gives a command a new namespace, and runs `setup` there first. Or skips the test."""
    user = ["--map-root-user"] if map_root else []
    command = ["unshare", *user, flag, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    probe = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        pytest.skip(f"namespaces are not permitted here: {probe.stderr.strip()}")
    return command


@contextlib.contextmanager
def private_namespace(flag, setup, cwd=None):
    """The id of a process that holds a new namespace, in which `setup` ran. Or skips the test."""
    command = ["unshare", "--map-root-user", flag, "sh", "-c", f"{setup} && echo ready && exec cat"]
    with Child(*command, cwd=cwd, stderr=subprocess.STDOUT) as holder:
        if (line := holder.read_line().strip()) != "ready":
            pytest.skip(f"namespaces are not permitted here: {line}")
        yield holder.process.pid
