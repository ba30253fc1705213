"""Runs one scenario on several backends. The marks set the `launcher` fixture's."""

import pytest

from support.servers import addresses

BACKENDS = ("local", "device", "distributed")

# An emulated device belongs to its process, so each worker's "emu:0" is another.
ROUTES = {
    "local": {"type": "local"},
    "device": {"type": "device", "devices": ["emu:0"]},
    "distributed": {"type": "distributed", "host_sum": False},
    "host_sum": {"type": "distributed", "host_sum": True},
}


def on(*backends):
    return pytest.mark.parametrize("launcher", backends, indirect=True)


on_one_host = on("local", "device")
on_each_backend = on(*BACKENDS)
on_each_route = on(*ROUTES)  # Workers that sum on a host have both shared memory and servers.


def options_of(backend, servers):
    """For a Launcher. `servers()` is called only if the backend needs some."""
    options = ROUTES[backend]
    if options["type"] != "distributed":
        return options
    return options | {"servers": addresses(servers())}
