"""`gradkv trace`, on written traces. tests/servers/test_tracing.py makes real ones."""

import json
import random

import pytest
from program import run

EPOCH_US = 1_800_000_000_000_000
KINDS = ["call", "wait", "poll", "send", "copy", "sum", "update", "sum+update"]  # Lowest first.


def process(pid, **facts):
    return {"ph": "M", "name": "process_name", "pid": pid, "args": {"host": "h", **facts}}


def span(pid, kind, start, end, name=None, **args):
    times = {"ts": EPOCH_US + start, "dur": end - start}
    return {"ph": "X", "cat": kind, "name": name or kind, "pid": pid, **times, "args": args}


def call(pid, name, start, end, key="w", size=100):
    return span(pid, "call", start, end, name, key=key, bytes=size)


def rank(number, arrives, steps=3):
    """Steps of 1 ms, in which the round closes after 0.8."""
    events = [process(number, rank=number, world_size=2, job="j"), call(number, "init", -50, 0)]
    for start in range(0, steps * 1000, 1000):
        events += [
            call(number, "pushpull", start + arrives, start + 1000),
            span(number, "wait", start + arrives, start + 800),
            span(number, "sum+update", start + 800, start + 950),
        ]
    return events


@pytest.fixture
def write(tmp_path):
    def write(events, name="trace.json"):
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
        return tmp_path / name

    return write


def summary(*paths):
    done = run("trace", "--json", *paths)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_files_of_several_hosts_merge(write):
    server = [process(9, server="s:1\x1b"), span(9, "call", 800, 900), span(9, "copy", 810, 840)]
    paths = [write(rank(0, 200), "a"), write(rank(1, 700), "b"), write(server, "c")]
    lines = [" ".join(line.split()) for line in run("trace", *paths).stdout.splitlines()]
    assert lines[1] == (
        "The slowest is rank 1 on h: it is idle for 10% of a step, and others for up to 60%."
    )
    assert "rank 0 3 60% 1.00 0.60 - - - - - 0.15 0.05 0.20" in lines
    assert r"server s:1\x1b 3 97% 1.00 0.97 - - 0.01 - - - 0.02 -" in lines
    assert summary(*paths)["servers"][0]["idle_share_by_step"] == [0.9, 1, 1]

    lacking = summary(paths[0])
    assert lacking["jobs"][0]["slowest_rank"] is None
    assert "has 2 ranks, and these files have 1" in lacking["notes"][0]
    assert "repeats" in run("trace", paths[0], paths[0]).stderr


def test_waiting_for_gpus_casts_doubt_on_the_verdict(write):
    events = rank(0, 780) + rank(1, 790)
    assert summary(write(events))["notes"] == []
    events += [span(0, "poll", start, start + 700) for start in (0, 1000, 2000)]
    (note,) = summary(write(events))["notes"]
    assert "another rank may be the slowest" in note


def test_each_microsecond_counts_once(write):
    chance = random.Random(1)
    spans = [("call", 0, 0), ("call", 990, 1000)]
    for _ in range(60):
        start = chance.randrange(1, 1000)
        spans.append((chance.choice(KINDS[1:]), start, start + chance.randrange(60)))
    events = [process(1, rank=0, world_size=1), call(1, "init", 0, 0), call(1, "push", 990, 1000)]
    events += [span(1, *each) for each in spans[2:]]
    chance.shuffle(events)

    expected = dict.fromkeys([*KINDS, "outside"], 0)
    for now in range(1000):
        kinds = [kind for kind, start, end in spans if start <= now < end]
        expected[max(kinds, key=KINDS.index, default="outside")] += 1e-6
    expected["other"] = expected.pop("call")
    assert summary(write(events))["jobs"][0]["ranks"][0]["seconds"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "step",
    [
        [("push", "a", 100), ("push", "b", 100), ("pull", "a", 100), ("pull", "b", 100)],
        [("pushpull", "loss", 4), ("pushpull_async", "w", 100), ("pushpull", "loss", 4)],
        [("reduce", "w", 900), ("pushpull", "loss", 999), ("pushpull", "loss", 999),
         ("training_step_async", "w", 900), ("training_step", "b", 8)],
    ],
)  # fmt: skip
def test_a_step_may_have_many_calls(write, step):
    calls = [("pushpull", "warm-up", 10**9), *step * 5]
    events = [call(1, name, 10 * i, 10 * i + 5, *rest) for i, (name, *rest) in enumerate(calls)]
    path = write([process(1, rank=0, world_size=1), *events])
    assert summary(path)["jobs"][0]["ranks"][0]["steps"] == 5


def test_a_file_that_a_kill_cut_short_counts_as_far_as_it_goes(write):
    path = write(rank(0, 200) + rank(1, 700))
    text = path.read_text()
    path.write_text(text[: text.rindex("pushpull")])
    report = summary(path)
    assert [each["steps"] for each in report["jobs"][0]["ranks"]] == [3, 2]
    assert "ends early" in report["notes"][0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "no rank or server"),
        ("[" * 100_000, "no rank or server"),
        ('{"traceEvents": [{"ph": "X", "cat": "cpu_op"}]}', "no rank or server"),
        ('{"traceEvents": [oops]}', "not JSON at byte 18"),
        (json.dumps({"traceEvents": [span(1, "wait", 5, 0)]}), 'event 1 has no valid "dur"'),
    ],
    ids=["missing", "empty", "deep", "another program's", "damaged", "backwards"],
)
def test_bad_files_are_refused(tmp_path, text, cause):
    path = tmp_path / "bad.json"
    if text is not None:
        path.write_text(text)
    done = run("trace", path)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "bad.json" in done.stderr
