"""Runs the installed `gradkv` program."""

import subprocess
import sys
from pathlib import Path

GRADKV = str(Path(sys.executable).with_name("gradkv"))
SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "smi"


def run(*arguments, stdin=b"", env=None):
    """Output comes back as text. `stdin` may be text or bytes."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    command = [GRADKV, *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True, env=env, timeout=60)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done
