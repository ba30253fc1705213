"""New virtual environments, and commands that run in them."""

import contextlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build/cmake"

# Nothing else gets through, so no launcher, server or search path of the caller's does.
CLEAN = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ}


def run(*command, env=CLEAN, cwd=None):
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_setting(name, default):
    found = re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found[1] if found else default


@contextlib.contextmanager
def serving(folder):
    """Yields the address of the gradkv-server in a folder."""
    command = ["gradkv-server", "--listen", "127.0.0.1:0"]
    env = CLEAN | {"PATH": str(folder)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
    assert server.returncode == 0


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.bin = folder / "bin"
        run(python, "-m", "venv", "--without-pip", folder)
        (self.site,) = folder.glob("lib/python*/site-packages")

    def install(self, *arguments, **variables):
        pip = (sys.executable, "-m", "pip", "--python", self.bin / "python")
        run(*pip, "install", "--no-compile", *arguments, env=os.environ | variables)

    def borrow_packages(self):
        """The .pth files of a folder added this way go unread, the editable gradkv's too."""
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("platlib"))

    def run(self, *command):
        return run(*command, env=CLEAN | {"PATH": str(self.bin)}, cwd=self.folder)
