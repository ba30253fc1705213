"""The page of `gradkv mem --html`. Plots are read as a person reads them: by their labels."""

import json
from datetime import datetime, timedelta

import pytest
from mem_outputs import memory_csv, page_of
from program import run

HEADER = (
    "timestamp, index, name, memory.total [MiB], memory.used [MiB], utilization.gpu [%], "
    "pcie.rx [MiB/s], pcie.tx [MiB/s]\n"
)


def recording(samples):
    """Each is the second, then GPU 0's memory, utilization and PCIe traffic in and out."""
    text = [HEADER]
    for second, *figures in samples:
        time = datetime(2026, 7, 14, 8) + timedelta(seconds=second)
        text.append(
            f"{time:%Y/%m/%d %H:%M:%S}.000, 0, A10G, 23028, {', '.join(map(str, figures))}\n"
        )
    return "".join(text)


def percent(text):
    return float(text.removesuffix("%"))


def scale(panel, axis):
    labels = panel.all("text", {"class": axis})
    ticks = [(percent(label[axis]), float(label.text.replace(",", ""))) for label in labels]
    (first, low), (last, high) = ticks[0], ticks[-1]
    return lambda place: low + (high - low) * (float(place) - first) / (last - first)


def shapes(page, panel, trace, tag="polyline"):
    """For each shape, its points' places along and up, in the axes' units."""
    figure = page.one("figure", {"id": panel})
    x, y = scale(figure, "x"), scale(figure, "y")
    found = []
    for shape in figure.one("g", {"data-trace": trace}).all(tag):
        if tag == "circle":
            points = [(percent(shape["cx"]), percent(shape["cy"]))]
        else:
            points = [point.split(",") for point in shape["points"].split()]
        found.append(([x(p[0]) for p in points], [y(p[1]) for p in points]))
    return found


def near(along, up):
    return pytest.approx(list(along), abs=0.05), pytest.approx(list(up), abs=max(up) / 500)


def test_the_page_stands_alone_and_starts_with_the_verdict(tmp_path):
    text = memory_csv([12000, 6000, 6000], 16000)
    page = page_of(text, tmp_path)
    policy = page.one("meta", {"http-equiv": "Content-Security-Policy"})["content"]
    assert policy.startswith("default-src 'none';")
    assert "script" not in policy
    assert not [e for e in page.inside if e.tag == "script" or {"src", "href"} & set(e.attributes)]
    style = page.one("style").text
    assert "prefers-color-scheme: dark" in style
    assert "url(" not in style
    assert "@import" not in style

    finding = json.loads(run("mem", "--json", stdin=text).stdout)["findings"][0]
    first = next(e for e in page.inside if e.tag in {"article", "section"})
    assert "GPU 0" in first.one("h1").text
    for part in ("cause", "evidence", "fix"):
        assert finding[part].replace("`", "") in first.text
    assert not page.all("figure")


@pytest.mark.parametrize(("total", "widths"), [(16000, [75, 25]), (None, [100, 33.33])])
def test_bars_are_in_proportion_and_a_missing_figure_has_none(tmp_path, total, widths):
    page = page_of(memory_csv([12000, 4000, "[N/A]"], total), tmp_path)
    assert [percent(bar["width"]) for bar in page.all("rect", {"class": "used"})] == widths
    assert [e.text for e in page.all("td", {"data-title": "used"})] == [
        "12,000",
        "4,000",
        "unknown",
    ]
    assert not page.all("svg", {"id": "bar-2"})


def test_plots_follow_the_data(tmp_path):
    samples = [
        (0, 900, 5, 10, 700),
        (2, 5000, 95, 800, 20),
        (3, 7000, 40, 0, 30),
        (8, 6500, 0, 5, 9),
    ]
    page = page_of(recording(samples), tmp_path)
    seconds, used, busy, rx, tx = zip(*samples, strict=True)
    assert shapes(page, "memory-0", "used") == [near(seconds, used)]
    assert shapes(page, "utilization-0", "busy") == [near(seconds, busy)]
    assert shapes(page, "pcie-0", "in") == [near(seconds, rx)]
    assert shapes(page, "pcie-0", "out") == [near(seconds, tx)]
    assert [e.text for e in page.all("text", {"class": "y-title"})] == ["MiB", "%", "MiB/s"]
    assert page.all("text", {"class": "x-title"})[0].text == "seconds from the start"


def test_each_gpu_has_allocated_against_reserved_on_the_same_axes(tmp_path):
    log = "".join(
        f"gradkv memory: step={step} gpu={gpu} allocated={100 * step * (gpu + 1)}MiB "
        f"reserved={1000 * (gpu + 1)}MiB peak=900MiB total=8000MiB\n"
        for step in (1, 2, 3)
        for gpu in (0, 1)
    )
    page = page_of(log, tmp_path)
    assert shapes(page, "allocator-0", "allocated") == [near([1, 2, 3], [100, 200, 300])]
    assert shapes(page, "allocator-1", "reserved") == [near([1, 2, 3], [2000] * 3)]
    first, second = (page.one("figure", {"id": f"allocator-{gpu}"}) for gpu in (0, 1))
    assert [e.text for e in first.all("text")] == [e.text for e in second.all("text")]
    bar = page.one("svg", {"id": "bar-1"})
    assert percent(bar.one("rect", {"class": "tensors"})["width"]) == 100 * 600 / 8000
    assert percent(bar.one("rect", {"class": "cache"})["width"]) == 100 * 1400 / 8000


def test_missing_samples_and_pauses_leave_gaps(tmp_path):
    used = {0: 500, 1: 600, 2: "[N/A]", 3: 700, 4: "[N/A]", 5: 800, 6: 900, 60: 400, 61: 300}
    page = page_of(recording((t, mib, 90, "[N/A]", "[N/A]") for t, mib in used.items()), tmp_path)
    runs = [near([0, 1], [500, 600]), near([5, 6], [800, 900]), near([60, 61], [400, 300])]
    assert shapes(page, "memory-0", "used") == runs
    assert shapes(page, "memory-0", "used", "circle") == [near([3], [700])]
    assert not page.all("figure", {"id": "pcie-0"})


def test_a_long_series_keeps_its_one_sample_peak_and_its_pause_on_a_small_page(tmp_path):
    seconds = [*range(9001), *range(10800, 13000)]
    page = page_of(
        recording((t, 20000 if t == 6000 else 4000, 90, 1, 1) for t in seconds), tmp_path
    )
    ((minutes, mib),) = shapes(page, "memory-0", "used", "polygon")
    assert max(mib) == pytest.approx(20000, abs=50)
    assert minutes[mib.index(max(mib))] == pytest.approx(100, abs=1)
    before, after = shapes(page, "memory-0", "used")
    assert [before[0][-1], after[0][0]] == pytest.approx([150, 180], abs=1)
    assert (tmp_path / "out.html").stat().st_size < 100_000
