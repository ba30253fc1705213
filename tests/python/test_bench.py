"""The benchmark, on tensors too small to time: it runs, reports, and notices wrong weights."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.processes import python_path

BENCH = Path(__file__).resolve().parents[1] / "bench"


def test_a_short_run_reports_its_ways_and_targets(tmp_path):
    flags = "--works resnet50 --rules RMSprop --ways bare,gloo --rounds 3 --scale 0.001"
    command = [sys.executable, BENCH / "run.py", *flags.split(), "--json", tmp_path / "run.json"]
    env = os.environ | python_path()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    run = json.loads((tmp_path / "run.json").read_text())
    (result,) = run["results"]
    ((own, bare, gloo),) = result["groups"]
    assert [way["way"] for way in (own, bare, gloo)] == ["gradkv", "bare", "gloo"]
    assert gloo["median_s"] == sorted(gloo["seconds"])[1]
    chosen = gloo["settings"] | {"prefetch": str(bare["settings"]["prefetch"])}
    tried = {trial["knob"]: trial["seconds"] for trial in run["trials"]}
    assert chosen.keys() == tried.keys()
    for knob, seconds in tried.items():
        assert 0.95 * seconds[chosen[knob]] <= min(seconds.values()), knob
    of_floor, over_torch = own["median_s"] / bare["median_s"], gloo["median_s"] / own["median_s"]
    assert [(verdict["value"], verdict["met"]) for verdict in result["verdicts"]] == [
        (pytest.approx(of_floor), of_floor <= 1.1),
        (pytest.approx(over_torch), over_torch >= 8),
    ]
    assert f"| {over_torch:.2f} | at least 8 |" in done.stdout


@pytest.mark.parametrize("rule", ["RMSprop", "SGD", "AdamW"])
def test_the_check_notices_one_value_that_missed_a_step(rule):
    pattern = runpy.run_path(str(BENCH / "pattern.py"))
    before, after = (pattern["torch_weights"](rule, 2, steps) for steps in (16, 17))
    tensors = np.split(flat := np.resize(after, 200_000).astype(np.float32), [7, 150_000])
    pattern["require"](tensors, after)
    flat[-1] = np.resize(before, len(flat))[-1]
    with pytest.raises(AssertionError, match="away from the reference"):
        pattern["require"](tensors, after)
