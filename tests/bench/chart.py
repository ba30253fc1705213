"""Draws ResNet-50's and GPT-2's times from the benchmark's JSON file."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

WORKS = ("resnet50", "gpt2")
LABELS = {
    "gradkv": "gradkv, kv.empty memory",
    "ordinary": "gradkv, ordinary tensors",
    "mpi": "Open MPI + torch.optim",
    "gloo": "PyTorch: gloo + torch.optim",
    "zero": "ZeroRedundancyOptimizer",
    "mxnet-local": "MXNet local",
    "mxnet-dist": "MXNet dist_sync",
    "bare": "a bare loop (the floor)",
}
# The background is transparent, and these colours stand out on both white and black.
INK = "#767d86"
COLOURS = {"gradkv": "#2f81f7", "peer": "#d9822b", "floor": INK}
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "gradkv",  # The same figures give the same file.
    **dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
}


def draw_panel(axes, result, rows):
    """A bar is a way's time over gradkv's in the same group."""
    first = result["groups"][0][0]["median_s"]
    ways = {way["way"]: (way, group[0]) for group in reversed(result["groups"]) for way in group}
    longest = 1
    for row, name in enumerate(rows):
        if name not in ways:
            axes.text(0, row, " not timed", va="center", style="italic")
            continue
        way, own = ways[name]
        ratio = way["median_s"] / own["median_s"]
        low, high = (each / own["median_s"] for each in way["quartiles_s"])
        axes.barh(row, ratio, 0.68, color=COLOURS[way["role"]])
        axes.plot([low, high], [row, row], color=INK, linewidth=1)
        label = (
            f"{1e3 * first:.0f} ms" if name == "gradkv" else f"{ratio:.1f}\N{MULTIPLICATION SIGN}"
        )
        weight = "bold" if name == "gradkv" else "normal"
        axes.annotate(
            label, (high, row), (4, 0), textcoords="offset points", va="center", weight=weight
        )
        longest = max(longest, high)
    axes.set_title(f"{result['title']}, {result['rule']}", loc="left", fontsize=10, weight="bold")
    axes.set(xlim=(0, 1.3 * longest), xticks=[], ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), [LABELS[name] for name in rows])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(run, results):
    works, rules = (list(dict.fromkeys(r[field] for r in results)) for field in ("work", "rule"))
    named = {way["way"] for r in results for group in [*r["groups"], r["skipped"]] for way in group}
    rows = [name for name in LABELS if name in named]
    size = (9, 0.9 + len(works) * (0.5 + 0.22 * len(rows)))
    figure, grid = plt.subplots(
        len(works), len(rules), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for result in results:
        draw_panel(grid[works.index(result["work"]), rules.index(result["rule"])], result, rows)
    scale = f" Sizes scaled by {run['scale']}." if run["scale"] != 1 else ""
    figure.suptitle("Time of one exchange and update, as a multiple of gradkv's", weight="bold")
    figure.supxlabel(
        f"Two workers on {run['hardware']['cores']} cores of {run['hardware']['cpu']}. Medians, "
        f"with lines between the quartiles.\nSGD has momentum. MXNet runs Adam for AdamW.{scale}",
        fontsize=9,
    )
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="its ending, such as .svg, gives the format")
    arguments = parser.parse_args()
    run = json.loads(arguments.json.read_text())
    results = [each for each in run["results"] if each["work"] in WORKS and each["groups"]]
    if not results:
        print(f"No chart: {arguments.json} has neither {' nor '.join(WORKS)}.")
        return
    with plt.rc_context(STYLE):
        draw(run, results).savefig(arguments.picture, transparent=True, metadata={"Date": None})
    print(f"Wrote {arguments.picture}.")


if __name__ == "__main__":
    main()
