"""The one wheel that `make wheel-abi3` left in dist/, under each of several Pythons."""

import os
from pathlib import Path

import pytest
from installation import HERE, ROOT, Environment, serving

PYTHONS = os.environ.get("GRADKV_TEST_PYTHONS", "").split()


@pytest.mark.timeout(1800)  # It downloads PyTorch.
@pytest.mark.parametrize("python", PYTHONS)
def test_it_trains_alone_and_with_pytorch(python, tmp_path):
    (wheel,) = ROOT.glob("dist/gradkv-*-cp312-abi3-*.whl")
    environment = Environment(tmp_path, python)
    environment.install(wheel, "-r", ROOT / "deploy/requirements-demo.txt")
    with serving(environment.bin) as server:
        origin = environment.run("python", HERE / "outside/train.py", server)
    assert Path(origin.strip()).is_relative_to(environment.site)

    # The example fails unless it is accurate.
    torchrun = "torchrun", "--standalone", "--nproc-per-node", "2"
    environment.run(*torchrun, ROOT / "client/examples/digits.py")
