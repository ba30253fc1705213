"""The WordNet example and its readers."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "client/examples/wordnet.py"
DATA = Path("/usr/share/wordnet")
WN18RR = ROOT.parent / "shared/wn18rr"

needs_wordnet = pytest.mark.skipif(not (DATA / "data.verb").exists(), reason="needs wordnet-base")


def import_example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE.parent)
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def wordnet():
    return import_example("wordnet")


@pytest.fixture(scope="module")
def triples():
    return import_example("triples")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.txt").write_bytes("cat\tis a\tpet\ncafé\thas\tcat\n".encode())
    (tmp_path / "valid.txt").write_bytes(b"cat\thas\tpet\n")
    (tmp_path / "test.txt").write_bytes(b"dog\tis a\tpet\n")
    return tmp_path


@pytest.fixture
def run_alone(wordnet, monkeypatch, capsys):
    """Runs the example in this process, which saves importing PyTorch again."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["wordnet.py", *map(str, arguments)])
        wordnet.main()
        return capsys.readouterr().out

    return run


def read_mrr(output):
    rows = re.findall(r"^(\w+) +[\d.]+% +[\d.]+% +([\d.]+)$", output, re.M)
    return {name: float(mrr) for name, mrr in rows}


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="clean"),
        pytest.param(lambda text: b"\xef\xbb\xbf" + text, id="bom"),
        pytest.param(lambda text: text.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda text: b"\n" + text.replace(b"\n", b"\n \t\n\n"), id="blank lines"),
        pytest.param(lambda text: text.replace(b"\t", b" \t "), id="padding"),
        pytest.param(bytes.rstrip, id="no last newline"),
    ],
)
def test_files_read_alike_however_they_were_saved(triples, folder, save):
    for path in folder.iterdir():
        path.write_bytes(save(path.read_bytes()))
    graph = triples.read_graph(folder)
    assert (graph.entities, graph.relations) == (4, 2)
    assert graph.training.tolist() == [[0, 0, 1], [2, 1, 0]]
    held_out = {name: links.tolist() for name, links in graph.held_out.items()}
    assert held_out == {"valid": [[0, 1, 1]], "test": [[3, 0, 1]]}
    assert graph.known.tolist() == [[0, 0, 1], [2, 1, 0], [0, 1, 1], [3, 0, 1]]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"a\tb\tc\r\n\r\na b c\r\n", [], r"valid\.txt, line 3: expected a head.*'a b c'"),
        (b"a\tb\tc\td\n", [], r"valid\.txt, line 1: expected a head"),
        (b"a\t\tc\n", [], r"valid\.txt, line 1: expected a head"),
        (b"a\tb\tc\ncaf\xe9\tb\tc\n", [], r"valid\.txt, line 2: not UTF-8"),
        (b"\n", [], r"valid\.txt has no triples"),
        (None, [], r"cannot read .*valid\.txt"),
        (b"a\tb\tc\n", ["--parts", "verb"], "--parts selects from WordNet's database"),
        (b"a\tb\tc\n", ["--data", "absent"], r"no train\.txt or data\.noun in absent"),
    ],
)
def test_bad_data_ends_the_run_with_a_message(run_alone, folder, content, arguments, message):
    if content is None:
        (folder / "valid.txt").unlink()
    else:
        (folder / "valid.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_alone("--data", folder, *arguments)


@pytest.mark.skipif(not WN18RR.exists(), reason="needs WN18RR")
def test_wn18rr_has_its_published_sizes(triples):
    graph = triples.read_graph(WN18RR)
    assert (graph.entities, graph.relations) == (40943, 11)
    sizes = [len(links) for links in (graph.training, *graph.held_out.values())]
    assert sizes == [86835, 3034, 3134]


@needs_wordnet
def test_no_held_out_link_can_be_read_off_another(triples):
    synsets, links = triples.read_links(DATA, ["verb"])
    training, held_out = triples.split(links, 500)
    assert (synsets, len(held_out), len(training)) == (13767, 500, len(links) - 500)  # wnstats(7).
    pairs = {frozenset(ends) for ends in training[:, ::2].tolist()}
    assert not pairs & {frozenset(ends) for ends in held_out[:, ::2].tolist()}
    assert set(held_out[:, ::2].flatten().tolist()) <= set().union(*pairs)


def test_ranks_count_the_entities_that_score_no_less_and_are_not_true_answers(wordnet):
    model = wordnet.ComplEx(1030, 2, seed=0)
    line = torch.zeros(1030, wordnet.WIDTH)
    line[:, 0] = torch.arange(1030)
    line[7, 0] = 1022  # A tie with the tail.
    model.entities.load_state_dict({"weight": line})
    with torch.no_grad():
        model.relations[:2], model.relations[2:] = 1, -1
    links = torch.tensor([[5, 0, 1022], [5, 0, 1024], [5, 1, 1023], [3, 0, 1022], [2, 0, 1025]])
    # Ahead of the tail are 7 and 1023 to 1029, which span two blocks, less the true 1024.
    # Ahead of the head are 0 to 4, less the true 3.
    assert wordnet.filtered_ranks(model, links[:1], links).tolist() == [8, 5]


def test_three_workers_learn_what_one_does_from_a_folder_of_triples(wordnet, run_alone, tmp_path):
    groups = [range(first, first + 6) for first in range(0, 300, 6)]
    lines = [f"{a}\tknows\t{b}\n" for group in groups for a in group for b in group if a != b]
    lines = [lines[i] for i in torch.randperm(1500, generator=torch.Generator().manual_seed(0))]
    # The last batch has one link, so two workers get none of it.
    (tmp_path / "train.txt").write_text("".join(lines[: wordnet.GLOBAL_BATCH + 1]))
    (tmp_path / "valid.txt").write_text("".join(lines[-400:-200]))
    (tmp_path / "test.txt").write_text("".join(lines[-200:]))
    arguments = ["--data", tmp_path, "--epochs", "8"]
    one = read_mrr(run_alone(*arguments))
    assert min(one["valid"], one["test"]) > 10 * one["chance"]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    command = [*torchrun, EXAMPLE, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert read_mrr(result.stdout) == pytest.approx(one, abs=0.01)
    state = [float(size) for size in re.findall(r"([\d.]+) MiB of state", result.stdout)]
    assert state == pytest.approx([100 * wordnet.WIDTH * 4 / 2**20] * 3, abs=0.05)


@needs_wordnet
def test_the_default_data_is_wordnets_database(run_alone):
    output = run_alone("--parts", "verb", "--epochs", "1", "--seed", "1")
    assert "13767 entities, 15466 links to train on, 315 in test" in output
    assert list(read_mrr(output)) == ["test", "chance"]
