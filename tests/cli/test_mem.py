"""The options, exit statuses, JSON and terminal output of `gradkv mem`."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from mem_outputs import PLAIN, Terminal, memory_csv, on_terminal
from program import GRADKV, run

HEAVY = Path(__file__).resolve().parents[2] / "docs" / "images" / "mem-input.txt"
MONITOR = (
    "gradkv memory: step=1 gpu=0 allocated=2000MiB reserved=6000MiB peak=5000MiB total=8000MiB\n"
)


def lines_of(text):
    done = run("mem", stdin=text, env=PLAIN)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def rows_of(text):
    return [line for line in lines_of(text) if re.match(r"GPU \d+  ", line)]


def test_json_has_its_whole_shape_with_null_for_what_is_not_said():
    report = json.loads(run("mem", "-", "--json", stdin=memory_csv([1000, 300, "[N/A]"])).stdout)
    assert list(report) == ["gpus", "imbalance", "findings", "notes"]
    unsaid = ["name", "total_mib", "allocated_mib", "reserved_mib", "utilization_percent"]
    unsaid += ["pcie_rx_mib_s", "pcie_tx_mib_s"]
    assert report["gpus"] == [
        dict.fromkeys(unsaid) | {"index": index, "used_mib": used, "processes": []}
        for index, used in enumerate([1000, 300, None])
    ]
    assert report["imbalance"] == {"heaviest": 0, "ratio": 3.33}
    assert {tuple(f) for f in report["findings"]} == {("cause", "gpus", "evidence", "fix")}


def test_json_has_whole_mib_and_an_imbalance_even_for_one_gpu():
    report = json.loads(run("mem", "--json", stdin=MONITOR.replace("6000", "6000.6")).stdout)
    assert repr(report["gpus"][0]["used_mib"]) == "6001"
    assert repr(report["gpus"][0]["allocated_mib"]) == "2000"
    assert report["imbalance"] == {"heaviest": 0, "ratio": None}


def test_a_file_a_pipe_and_a_redirection_give_one_answer():
    named = run("mem", HEAVY, "--json").stdout
    process = {"pid": 4242, "name": "python", "used_mib": 21408, "store": None}
    assert json.loads(named)["gpus"][0]["processes"] == [process]
    assert run("mem", "--json", stdin=HEAVY.read_bytes()).stdout == named
    with HEAVY.open() as file:
        assert subprocess.check_output([GRADKV, "mem", "--json"], stdin=file, text=True) == named


def test_a_table_can_be_pasted_into_the_terminal():
    with Terminal("-") as terminal:
        terminal.read(until="Ctrl-D")
        os.write(terminal.master, memory_csv([9000, 3000]).encode() + b"\x04")
        assert "Imbalance: 3.00" in terminal.read()


@pytest.mark.parametrize(
    ("used", "limit", "status"),
    [
        ([15000, 10000], 1.5, 0),
        ([15001, 10000], 1.5, 1),  # Shown as 1.50.
        ([14960, 10000], 1.499, 0),  # Likewise.
        ([15000], 1, 0),
        (["[N/A]", "[N/A]"], 1.5, 2),
    ],
)
def test_fail_above_judges_the_unrounded_ratio(used, limit, status):
    done = run("mem", "--json", "--fail-above", limit, stdin=memory_csv(used, 20000))
    assert done.returncode == status
    assert len(json.loads(done.stdout)["gpus"]) == len(used)
    assert bool(done.stderr) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("in.csv --watch", "Leave out --watch"),
        ("- --watch", "Leave out --watch"),
        ("in.csv --interval 1", "--interval needs --watch"),
        ("in.csv --samples 1", "--samples needs --watch"),
        ("in.csv --record in.csv", "--record needs --watch"),
        ("--watch --interval 0", "--interval is 0"),
        ("--watch --interval nan", "--interval is nan"),
        ("--watch --samples 0", "--samples is 0"),
        ("--watch --html new --record ./new", "the same file"),
        ("in.csv --fail-above 0.2", "1 or more"),
        ("in.csv --fail-above nan", "1 or more"),
        ("in.csv --fail-above=", "--fail-above"),
        ("in.csv --html ./in.csv", "overwrite the input"),
        ("in.csv --html soft", "overwrite the input"),
        ("in.csv --html hard", "overwrite the input"),
        ("--html in.csv", "overwrite the input"),
        ("--watch --record in.csv", "overwrite the input"),
        ("in.csv --html .", "must name a file"),
        ("in.csv --html -", "must name a file"),
        ("--watch --html absent/out.html", "No such file"),
        (".", "is a directory"),
        ("absent.csv", "No such file"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, arguments, complaint):
    source = tmp_path / "in.csv"
    source.write_text(memory_csv([9000, 3000]))
    (tmp_path / "soft").symlink_to(source)
    os.link(source, tmp_path / "hard")
    with source.open() as file:
        command = [GRADKV, "mem", *arguments.split()]
        done = subprocess.run(command, stdin=file, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert source.read_text() == memory_csv([9000, 3000])
    assert sorted(os.listdir(tmp_path)) == ["hard", "in.csv", "soft"]


def test_bars_are_aligned_and_in_proportion_to_the_total():
    used = [16000, 8000, 4000, 10, 0]
    rows = rows_of(memory_csv(used, 16000))
    width = rows[0].count("#")
    assert [row.count("#") for row in rows] == [width, width / 2, width / 4, 1, 0]
    assert {row.count("#") + row.count(".") for row in rows} == {width}
    assert len({len(row) for row in rows}) == 1
    assert [row.split()[3] for row in rows] == [f"{mib:,}" for mib in used]


def test_with_no_total_bars_are_against_the_heaviest_and_show_nothing_as_free():
    first, second = rows_of(memory_csv([3000, 6000]))
    assert second.count("#") == 2 * first.count("#") > 0
    assert "." not in first


def test_tensors_are_apart_from_cache():
    (row,) = rows_of(MONITOR)
    assert row.count("+") == 2 * row.count("#") == 2 * row.count(".") > 0
    assert row.split()[3:] == ["6,000", "8,000", "2,000", "4,000"]


def test_a_missing_figure_is_unknown_and_has_no_bar():
    header = "index, memory.used [MiB], memory.total [MiB], utilization.gpu [%]\n"
    first, second = rows_of(header + "0, 500, 8000, [N/A]\n1, [N/A], 8000, 0\n")
    assert first.split()[3:] == ["500", "8,000", "unknown"]
    assert second.split() == ["GPU", "1", "unknown", "8,000", "0"]


def test_running_out_of_memory_is_the_headline():
    message = (
        "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; "
        "12.00 GiB already allocated; 1.00 GiB free; 14.00 GiB reserved in total by PyTorch)"
    )
    assert "GPU 0 ran out of memory [single-gpu]" in lines_of(message)


def test_a_long_process_list_is_folded_with_its_sum():
    rows = [f"|  0  N/A  N/A  {7000 + n}  C  python  {100 + n}MiB |\n" for n in range(30)]
    text = "\n".join(lines_of("".join(rows)))
    assert re.findall(r"(\d+) MiB  pid", text) == [str(mib) for mib in range(129, 121, -1)]
    assert f"and 22 more, with {sum(range(100, 122)):,} MiB" in text


@pytest.mark.parametrize("columns", [40, 60, 80, 200])
def test_findings_are_wrapped_to_the_terminal_and_lose_no_word(columns):
    text = on_terminal(HEAVY, columns=columns, env=PLAIN | {"NO_COLOR": "1"})
    assert min(columns, 100) - 10 < max(map(len, text.splitlines())) <= columns
    for finding in json.loads(run("mem", HEAVY, "--json").stdout)["findings"]:
        for part in (finding["evidence"], finding["fix"]):
            assert "".join(part.split()) in "".join(text.split())


def test_colour_is_only_for_a_terminal_that_wants_it():
    plain = on_terminal(HEAVY, env=PLAIN | {"NO_COLOR": "1"})
    coloured = on_terminal(HEAVY)
    assert "\x1b" not in plain
    assert coloured != plain == re.sub(r"\x1b\[[\d;]*m", "", coloured)
    assert on_terminal(HEAVY, env=PLAIN | {"TERM": "dumb"}) == plain
    assert "\x1b" not in run("mem", HEAVY, env=PLAIN).stdout
    assert "\x1b" not in on_terminal(HEAVY, "--json")


def test_block_characters_need_a_utf8_locale():
    assert run("mem", HEAVY, env=PLAIN).stdout.isascii()
    assert "█" in run("mem", HEAVY, env=PLAIN | {"LC_ALL": "C.UTF-8"}).stdout
