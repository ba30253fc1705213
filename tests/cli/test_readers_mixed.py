"""Figures that do not make one series: of different kinds, hosts or ranks."""

import pytest
from reader_support import causes, column, read, refusal

from support.readings import (
    FORMATS,
    NEW_MESSAGE,
    TOTAL,
    USED,
    csv,
    gpustat,
    monitor,
    prefixed,
    steps,
    table,
)


def log(line, used=USED):
    return "".join(line.format(gpu=gpu, mib=mib) + "\n" for gpu, mib in enumerate(used))


@pytest.mark.parametrize(
    "line",
    [
        "Free Memory on GPU {gpu}: {mib} MB",
        "FREE GPU {gpu}: {mib} MB",
        "memAvailable, step 3, device {gpu}: {mib} MB",
        "Total Memory of Device {gpu}: {mib} MB",
        "GPU {gpu}: {mib} MB (free)",
        "GPU {gpu}: {mib} MB [Capacity]",
        "GPU {gpu}: {mib} MB (free of 16384 MB)",
        "GPU {gpu}: {mib} MB, free",
        "Free memory:\nGPU {gpu}: {mib} MB",
        "Free: GPU {gpu}: {mib} MB, GPU 3: 5 MB",
    ],
)
def test_free_or_total_memory_is_not_in_use(line):
    spare = log(line, [TOTAL] * 3)
    assert "free or total memory" in refusal(spare)
    assert column(read(spare * 2 + steps())) == USED
    assert column(read(spare + NEW_MESSAGE)) == [15872]


@pytest.mark.parametrize(
    "line",
    [
        "Total memory used on GPU {gpu}: {mib} MB",
        "total loss 0.25, GPU {gpu}: {mib} MB",
        "GPU {gpu}: {mib} MB (total: 16384 MB)",
        "GPU {gpu}: {mib} MB (4000 MB free)",
        "GPU {gpu}: {mib} MB used, 4000 MB free",
    ],
)
def test_words_about_another_figure_do_not_hide_the_one_in_use(line):
    assert column(read(log(line))) == USED


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("Memory GPU {gpu}: {mib} MB", "Peak GPU {gpu}: {mib} MB"),
        ("GPU {gpu}: {mib} MB", "GPU {gpu}: {mib} MB (max)"),
        ("after backward GPU {gpu}: {mib} MB", "after forward GPU {gpu}: {mib} MB"),
    ],
)
def test_each_wording_is_a_series_of_its_own(usual, other):
    report = read((log(usual) + log(other, [TOTAL] * 3)) * 5)
    assert column(report) == USED
    assert any("several kinds" in note for note in report["notes"])


@pytest.mark.parametrize("write", FORMATS)
@pytest.mark.parametrize(
    ("prefix", "names"), [("node{}: ", '"node0" and "node1"'), ("[rank{}]: ", "ranks 0 and 1")]
)
def test_two_hosts_or_ranks_are_not_one_series(write, prefix, names):
    first, second = (
        prefixed(prefix.format(0))(write()),
        prefixed(prefix.format(1))(write([9000] * 3)),
    )
    message = refusal(first + second)
    assert names in message
    assert "grep" in message
    assert column(read(first)) == USED


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("10.0.0.{}: ", '"10.0.0.0" and "10.0.0.1"'),
        ("2026-07-14 08:12:38 [gpu-{}] ", '"gpu-0" and "gpu-1"'),
        ("worker-{}  | ", '"worker-0" and "worker-1"'),
        ("[1,{}]<stdout>: ", "ranks 0 and 1"),
        ("{}: ", "labelled 0 and 1"),
    ],
)
@pytest.mark.parametrize("write", [table, steps])
def test_other_launchers_prefixes(write, prefix, names):
    lines = write().splitlines(keepends=True) * 2
    assert names in refusal("".join(prefix.format(n) + line for line in lines for n in (0, 1)))


@pytest.mark.parametrize(
    "write",
    [
        lambda host: "hostname, index, memory.used [MiB]\n" + log(host + ", {gpu}, {mib} MiB"),
        lambda host: log(host + ", {gpu}, {mib} MiB, 16384 MiB"),
        lambda host: log(host + ": {gpu}, {mib} MiB, 16384 MiB"),
        lambda host: f"{host}   Tue Jul 14 08:12:38 2026  535.54\n{gpustat()}",
        lambda host: f"{host}   Tue Jul 14 08:12:38 2026\n{gpustat()}",
    ],
    ids=["column", "bare column", "pdsh", "gpustat", "old gpustat"],
)
def test_a_host_in_a_column_or_a_header(write):
    assert '"north" and "south"' in refusal(write("north") + write("south"))
    assert column(read(write("north") * 2)) == USED


@pytest.mark.parametrize("write", [table, csv, steps, monitor])
@pytest.mark.parametrize(
    "prefix", ["{n}: ", "step{n}: ", "[epoch {n}] ", "Jul 14 08:12:{n:02} node1: ", "{level}: "]
)
def test_times_counters_and_levels_are_not_hosts(write, prefix):
    text = ""
    for n in range(25):
        paste = prefixed(prefix.format(n=n, level=["INFO", "WARNING"][n % 2]))
        text += paste(write([mib - 300 * (24 - n) for mib in USED]))
    report = read(text)
    assert column(report) == USED
    assert "growing" in causes(report)


@pytest.mark.parametrize("prefix", ["[rank{gpu}]: ", "[default{gpu}]:", "{gpu}: "])
def test_ranks_on_their_own_gpus_are_one_host(prefix):
    assert column(read(log(prefix + "Device {gpu}: {mib} MB.") * 3)) == USED
