"""The demo, started as `make demo` starts it."""

import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).resolve().parents[2] / "client/examples/digits.py"
PARAMETERS = (64 + 1) * 512 + (512 + 1) * 512 + (512 + 1) * 10


def test_two_workers_learn_the_digits():
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    result = subprocess.run(
        [*torchrun, "--standalone", "--nproc-per-node", "2", DEMO],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr, "the progress bar did not finish"

    rows = dict(re.findall(r"^(gradkv local|DDP gloo) +([\d.]+)% +[\d.]+ ms$", result.stdout, re.M))
    assert rows.keys() == {"gradkv local", "DDP gloo"}
    assert float(rows["gradkv local"]) >= 95
    assert float(re.search(r"DDP's weights: (\S+) \(in one step\)", result.stdout)[1]) < 1e-6

    state = dict(re.findall(r"^worker (\d) .* optimizer state ([\d.]+) MiB$", result.stdout, re.M))
    assert state.keys() == {"0", "1"}
    assert abs(sum(map(float, state.values())) - 4 * PARAMETERS / 2**20) < 0.05
