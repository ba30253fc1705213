"""GRADKV_TRACE, on every backend. tests/cli/test_trace_summary.py checks the summary's sums."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from traced_worker import ELEMENTS, ODD_KEY, STEPS, TINY_KEYS

import gradkv
from support.processes import HANG_TIMEOUT_S, refusal, run
from support.servers import GRADKV, SERVER

WORKER = (sys.executable, Path(__file__).with_name("traced_worker.py"))


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


def traced(path):
    return {"GRADKV_TRACE": str(path), "OPENBLAS_NUM_THREADS": "1"}


def play(path, *scene, env=None):
    done = run(*WORKER, *scene, env=traced(path) | (env or {}))
    assert done.returncode == 0, done.stderr
    return done


def spans_by_process(path):
    events = json.loads(path.read_bytes())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    spans = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            spans[names[event["pid"]]].append(event)
    return spans


def summary(*paths):
    done = run(GRADKV, "trace", "--json", *paths)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def steps_by_job(path):
    return {job["job"]: [rank["steps"] for rank in job["ranks"]] for job in summary(path)["jobs"]}


def assert_nested(spans):
    """Perfetto drops a span that partly overlaps another in its row."""
    open_ends = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        ends = open_ends[span["tid"]]
        while ends and ends[-1] <= span["ts"]:
            ends.pop()
        assert not ends or span["ts"] + span["dur"] <= ends[-1], span
        ends.append(span["ts"] + span["dur"])


def assert_straggler_is_named(*paths):
    report = summary(*paths)
    [job] = report["jobs"]
    assert [(rank["rank"], rank["steps"]) for rank in job["ranks"]] == [
        (rank, STEPS) for rank in range(3)
    ]
    assert (job["slowest_rank"], report["notes"]) == (1, [])
    assert job["ranks"][1]["seconds"]["outside"] >= STEPS * 0.08
    return report


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("local", {"copy", "sum+update"}),
        ("device", {"pack", "reduce-scatter", "update", "all-gather", "unpack"}),
    ],
)
def test_one_file_has_every_rank_and_names_the_straggler(trace, backend, names):
    trace.write_text("An earlier run. " * 100_000)
    began = time.time()
    play(trace, "straggle", backend)
    assert os.listdir(trace.parent) == [trace.name]
    assert_straggler_is_named(trace)

    processes = spans_by_process(trace)
    assert "wait" in {span["name"] for span in processes["rank 0"]}
    for spans in processes.values():
        assert_nested(spans)
        assert all(began <= span["ts"] / 1e6 <= time.time() for span in spans)
        counts = Counter(span["name"] for span in spans)
        assert names | {"init", "set_optimizer", "close"} <= counts.keys()
        assert sum(counts[name] for name in names) < STEPS * TINY_KEYS / 2
        size = 4 * (ELEMENTS + 16 * TINY_KEYS)
        described = {"key": ODD_KEY, "keys": 1 + TINY_KEYS, "bytes": size}
        assert [span["args"] for span in spans if span["name"] == "pushpull"] == [described] * STEPS
    if backend == "local":
        passes = [s for spans in processes.values() for s in spans if s["name"] == "sum+update"]
        assert sum(span["args"]["bytes"] for span in passes) == STEPS * size


def test_a_server_shares_its_hosts_file_with_each_new_run(trace, start_server):
    elsewhere = trace.with_name("another host.json")
    servers = [start_server(env=traced(path)) for path in (trace, elsewhere)]
    play(trace, "alone")
    play(trace, "straggle", "distributed", *(server.address for server in servers))
    assert [server.stop() for server in servers] == [0, 0]

    report = assert_straggler_is_named(trace, elsewhere)
    assert {server["address"] for server in report["servers"]} == {s.address for s in servers}
    assert all(0 < server["idle_share"] < 1 for server in report["servers"])
    processes = spans_by_process(trace)
    for spans in processes.values():
        assert_nested(spans)
        assert {"copy", "send"} <= {span["name"] for span in spans}
    served = processes[f"server {servers[0].address}"]
    assert {"wait", "receive"} <= {span["name"] for span in served}
    passes = [span["args"] for span in served if span["name"] == "sum+update"]
    assert {args["round"] for args in passes} == set(range(1, STEPS + 1))
    assert len(passes) < STEPS * TINY_KEYS / 4


def test_stores_of_one_process_add_up_and_a_forked_child_has_no_part(trace):
    command = [*WORKER, "two_stores_and_a_child"]
    with subprocess.Popen(command, env=os.environ | traced(trace), stdin=subprocess.PIPE) as parent:
        assert parent.wait(HANG_TIMEOUT_S) == 0
        assert steps_by_job(trace) == {"first": [STEPS], "second": [STEPS], "third": [STEPS]}
        play(trace, "alone", "next")
        assert steps_by_job(trace) == {"next": [STEPS]}


def test_spans_are_written_as_the_run_goes(trace):
    assert run(*WORKER, "killed", env=traced(trace)).returncode == -signal.SIGKILL
    assert steps_by_job(trace) == {"": [STEPS]}


def test_half_a_line_from_a_killed_writer_is_removed(trace):
    play(trace, "after", "a killed writer")
    assert Counter(span["name"] for span in spans_by_process(trace)["rank 0"])["pull"] == STEPS


@pytest.mark.parametrize(
    ("mishap", "warning"),
    [("a stopped writer", "keeps it locked"), ("a full disk", "File too large")],
)
def test_a_file_that_takes_no_spans_costs_a_warning_and_stays_valid(trace, mishap, warning):
    assert play(trace, "after", mishap).stderr.count(warning) == 1
    assert "pull" not in {span["name"] for span in spans_by_process(trace)["rank 0"]}


def test_the_file_stops_growing_at_its_limit(trace):
    assert play(trace, "after", "a long run").stderr.count("has reached 256") == 1
    with trace.open("rb") as file:
        file.seek((256 << 20) - 100)
        assert file.read().endswith(b'"the file reached its limit"}}\n]}')


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no/such.json", "No such file"), (".", "Is a directory"), ("/dev/null", "not a regular")],
)
def test_an_unwritable_path_is_refused_at_the_start(tmp_path, monkeypatch, name, cause):
    monkeypatch.setenv("GRADKV_TRACE", str(tmp_path / name))
    with pytest.raises(gradkv.Error, match=f"{cause}.*GRADKV_TRACE"):
        gradkv.create("local")
    assert cause in refusal(SERVER, "--listen", "127.0.0.1:0")


def test_a_profiler_sees_each_span_as_an_nvtx_range(trace):
    include = Path(shutil.which("nvcc") or "/nowhere/bin/nvcc").resolve().parents[1] / "include"
    if not (include / "nvtx3").is_dir():
        pytest.skip("there is no CUDA toolkit with NVTX")
    library, source = trace.with_name("injection.so"), Path(__file__).with_name("nvtx_injection.c")
    built = run("cc", "-shared", "-fPIC", "-I", include, "-o", library, source)
    assert built.returncode == 0, built.stderr
    env = {"NVTX_INJECTION64_PATH": str(library)}

    lines = Counter(play(trace, "alone", env=env).stdout.splitlines())
    spans = spans_by_process(trace)["rank 0"]
    pushes = Counter(f"push gradkv {span['name']}" for span in spans)
    assert lines == pushes + Counter({"pop gradkv": len(spans)})
    assert play("", "alone", env=env).stdout == ""
