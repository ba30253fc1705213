"""`gradkv mem` on the fake driver: watching, and names that only a driver passes on whole."""

import json
import os
import re
import signal
import subprocess

import pytest
from live_support import MIB, environment, needs_fake_nvml
from mem_outputs import PLAIN_SETTINGS, Terminal, on_terminal, read_page
from program import GRADKV, run
from test_live_stores import CUDA, JOB, machine, running

pytestmark = needs_fake_nvml

ENTER, LEAVE, SHOW_CURSOR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[?25h"


def driver(first=(9000,), name="python"):
    """Two GPUs with one process. The first's memory goes through `first`, a value to a sample."""
    lines = ["count 2", f"name.4242 {name}", f"1.memory {16000 * MIB} 0 {3000 * MIB}"]
    lines += [f"0.memory {16000 * MIB} 0 {mib * MIB}" for mib in first]
    lines += [f"0.compute 4242 {8990 * MIB}", f"1.compute 4242 {2990 * MIB}"]
    lines += [f"{gpu}.name {name}" for gpu in (0, 1)]
    return environment(lines) | PLAIN_SETTINGS


def samples_on(page):
    (line,) = page.one("figure", {"id": "memory-0"}).all("polyline")
    return len(line["points"].split())


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (b"<script>alert(1)</script>", "<script>alert(1)</script>"),
        (b"\"'><img src=x>`&amp;`{}", "\"'><img src=x>`&amp;`{}"),
        (b"a\x1b[2J\x1b]0;b\x07\r", r"a\x1b[2J\x1b]0;b\x07\x0d"),
        (b"a\xff\xc3(\xc2\x9b2J", r"a\xff\xc3(\xc2\x9b2J"),
        ("训练.py".encode(), "训练.py"),
    ],
)
def test_a_name_stays_text_in_every_output(tmp_path, name, shown):
    env = driver(name=os.fsdecode(name))
    text = on_terminal("--html", tmp_path / "out.html", env=env | {"NO_COLOR": "1"})
    assert f"pid 4242  {shown}\n" in text
    assert text.replace("\n", "").isprintable()

    gpu = json.loads(run("mem", "--json", env=env).stdout)["gpus"][0]
    assert gpu["name"] == gpu["processes"][0]["name"] == shown

    page = read_page(tmp_path / "out.html")
    assert [e.text for e in page.all("bdi")] == [shown, shown]
    assert not page.all("script")
    assert not page.all("img")
    assert page.text.replace("\n", "").isprintable()


def test_a_name_cannot_reverse_the_text_or_overrun_the_line():
    text = on_terminal(env=driver(name="a\u202e" + "b" * 90 + ".py") | {"NO_COLOR": "1"})
    assert re.search(r"pid 4242  a\\xe2\\x80\\xaeb+\.\.\.b+\.py\n", text)
    assert "\u202e" not in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.skipif(not (CUDA / "libnccl.so.2").exists(), reason="built without CUDA")
def test_a_stores_bytes_are_shown_by_purpose_under_its_process(tmp_path):
    libraries = {"LD_LIBRARY_PATH": str(CUDA), "GRADKV_NCCL": str(CUDA / "libnccl.so.2")}
    with running(JOB, **libraries) as (pid, next_report):
        (held, _), _ = next_report()
        done = run("mem", "--html", tmp_path / "out.html", env=environment(machine(pid)))
    below = " ".join(done.stdout.split(f"900 MiB  pid {pid}")[1].split("Imbalance")[0].split())
    beside = read_page(tmp_path / "out.html").one("td", {"class": "name"}).text
    for text in (below, beside):
        for purpose in ("weights", "gradients", "optimizer state"):
            number, unit = re.search(rf"{purpose} ([\d.]+) (.)iB", text).groups()
            shown = float(number) * {"K": 1 << 10, "M": MIB}[unit]
            assert shown == pytest.approx(held[purpose.replace(" ", "_")], rel=0.05)


def test_an_idle_pipe_is_given_up_on_but_a_dash_waits_for_it():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen([GRADKV, "mem", "-", "--json"], env=driver(), **pipes) as piped,
        subprocess.Popen([GRADKV, "mem", "--json"], env=driver(), **pipes) as live,
    ):
        assert live.wait(30) == 0
        assert json.load(live.stdout)["gpus"][0]["used_mib"] == 9000
        assert b"gradkv mem -" in live.stderr.read()
        late, _ = piped.communicate(b"index, memory.used [MiB]\n0, 777\n")
        assert json.loads(late)["gpus"][0]["used_mib"] == 777


def test_watching_prints_an_object_a_line_and_judges_the_last(tmp_path):
    options = ["--watch", "--interval", 0.01, "--samples", 3, "--json", "--fail-above", 2]
    done = run("mem", *options, "--html", tmp_path / "out.html", env=driver([3000, 4000, 9000]))
    used = [json.loads(line)["gpus"][0]["used_mib"] for line in done.stdout.splitlines()]
    assert (used, done.returncode) == ([3000, 4000, 9000], 1)
    assert samples_on(read_page(tmp_path / "out.html")) == 3


def test_frames_follow_each_other_where_they_cannot_be_redrawn():
    options = ["--watch", "--interval", 0.01, "--samples", 2]
    dumb = on_terminal(*options, env=driver() | {"TERM": "dumb"})
    for text in (dumb, run("mem", *options, env=driver()).stdout):
        assert text.count("Imbalance:") == 2
        assert "\x1b" not in text


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_and_the_page_has_the_whole_series(tmp_path, stop):
    files = ["--html", tmp_path / "out.html", "--record", tmp_path / "out.csv"]
    with Terminal("--watch", "--interval", 0.05, *files, env=driver(), rows=12) as terminal:
        text = terminal.read(until="Ctrl-C") + terminal.read(until=" samples")
        terminal.process.send_signal(stop)
        text += terminal.read()
        assert terminal.process.wait() == 0
    watched, left = text.removeprefix(ENTER).split(LEAVE)
    assert text.startswith(ENTER)
    assert watched.endswith(SHOW_CURSOR)
    frames = watched.split("\x1b[H")[1:]
    assert max(frame.count("\n") for frame in frames) < 12
    assert "Fix:" in left
    assert "pid 4242" in left
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + 2 * len(frames)
    assert f"the last of {len(frames)} samples" in read_page(tmp_path / "out.html").text


def test_a_long_interval_still_follows_the_window_and_ctrl_z():
    with Terminal("--watch", "--interval", 3600, env=driver() | {"NO_COLOR": "1"}) as terminal:
        terminal.read(until="\x1b[J")
        terminal.resize(50, 44)
        terminal.process.send_signal(signal.SIGWINCH)
        frame = re.sub(r"\x1b\[[HJK]", "", terminal.read(until="\x1b[J"))
        assert max(map(len, frame.splitlines())) <= 44

        terminal.process.send_signal(signal.SIGTSTP)
        terminal.read(until=LEAVE)
        assert os.WIFSTOPPED(os.waitpid(terminal.process.pid, os.WUNTRACED)[1])
        terminal.process.send_signal(signal.SIGCONT)
        assert terminal.read(until="\x1b[J").startswith(ENTER)


def test_watching_ends_cleanly_when_its_reader_goes(tmp_path):
    command = [GRADKV, "mem", "--watch", "--interval", "0.01", "--html", tmp_path / "out.html"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=driver()) as process:
        assert b"NVML" in process.stdout.readline()
        process.stdout.close()
        assert process.wait(30) == 0
    assert read_page(tmp_path / "out.html").all("figure")
