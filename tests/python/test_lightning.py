"""Lightning 2.6 under gradkv's strategies, beside its own "ddp"."""

import sys
from pathlib import Path

from support.processes import Child, run

SCRIPT = Path(__file__).with_name("lightning_script.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def agreements(*command):
    with Child(*command, env={"OMP_NUM_THREADS": "1"}) as job:
        output = "".join(iter(lambda: job.read_line(120), ""))
        assert job.exit() == 0
    return output.count("agrees")


def test_every_recipe_gives_ddps_run_under_torchrun(tmp_path):
    assert agreements(*TORCHRUN, SCRIPT, tmp_path, "cpu") == 2 * 7


def test_lightnings_own_launcher_starts_the_workers(tmp_path):
    assert agreements(sys.executable, SCRIPT, tmp_path, "cpu", "automatic") == 2


def test_fabric_has_the_private_names_of_lightning_2_6():
    code = """if True:
        import lightning
        from gradkv.lightning import GradKVStrategy
        assert lightning.Fabric(strategy="ddp").strategy._backward_sync_control
        ours = lightning.Fabric(strategy=GradKVStrategy("local", start_method="fork")).strategy
        print(type(ours).__name__, ours._options["store"], ours._start_method)
    """
    assert run(sys.executable, "-c", code).stdout.split() == ["_ForFabric", "local", "fork"]


def test_importing_gradkv_imports_no_framework():
    frameworks = {"lightning", "accelerate", "transformers"}
    code = f"import sys, gradkv, gradkv.torch; print({frameworks} & sys.modules.keys())"
    assert run(sys.executable, "-c", code).stdout.strip() == "set()"
