"""The WordNet example, on the verbs alone."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).resolve().parents[2] / "client/examples/wordnet.py"
DATA = Path("/usr/share/wordnet")

pytestmark = pytest.mark.skipif(not (DATA / "data.verb").exists(), reason="needs wordnet-base")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_no_held_out_link_can_be_read_off_another(example):
    synsets, links = example["read_links"](DATA, ["verb"])
    training, held_out = example["split"](links, 500)
    assert (synsets, len(held_out), len(training)) == (13767, 500, len(links) - 500)  # wnstats(7).
    pairs = {frozenset(ends) for ends in training[:, ::2].tolist()}
    assert not pairs & {frozenset(ends) for ends in held_out[:, ::2].tolist()}
    assert set(held_out[:, ::2].flatten().tolist()) <= set().union(*pairs)


def test_ranks_count_the_nearer_synsets_that_are_not_true_answers(example):
    model = example["TransE"](3000, seed=0)
    line = torch.zeros(3000, example["WIDTH"])
    line[:, 0] = torch.arange(3000) - 1024  # Around the end of a block.
    model.synsets.load_state_dict({"weight": line})
    links = torch.tensor([[1022, 0, 1025], [1022, 0, 1024], [1022, 1, 1023], [1021, 0, 1026]])
    # From 1022, 1019 to 1024 are no farther than the tail, and 1024 is another true one.
    assert example["filtered_ranks"](model, links[:1], links).tolist() == [6, 7]


def test_two_workers_predict_links_far_above_chance():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, EXAMPLE, "--parts", "verb", "--epochs", "8"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    hits = dict(re.findall(r"^(learnt|chance) +[\d.]+% +([\d.]+)%", result.stdout, re.M))
    assert float(hits["learnt"]) > 20 * float(hits["chance"])
    state = re.findall(r"([\d.]+) MiB of state", result.stdout)
    assert [float(size) for size in state] == pytest.approx([13767 * 64 * 2 / 2**20] * 2, abs=0.1)
