"""The check that dependencies point one way can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / ".ci/layers.py"


@pytest.mark.parametrize(
    ("source", "header", "allowed"),
    [
        ("client/store/a.cc", "client/checkpoint/b.h", True),
        ("client/checkpoint/a.cc", "client/store/b.h", False),
        ("client/store/a.cc", "client/backends/local/b.h", False),
        ("client/diagnose/plan/a.cc", "client/backends/device/b.h", False),
        ("common/trace/a.h", "common/kernels/b.h", False),
        ("client/unlisted/a.cc", "common/core/b.h", False),
    ],
)
def test_an_include_may_only_point_down(tmp_path, source, header, allowed):
    for name, text in ((source, f'#include "{header}"\n'), (header, "")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, CHECK, tmp_path], capture_output=True, text=True)
    assert (done.returncode == 0, source in done.stderr) == (allowed, not allowed)
