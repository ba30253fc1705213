"""Draws each way's training step, in time against memory, from the benchmark's JSON file."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import targets

WORKS = {"step": "Six Linear(2048, 2048), batch 8", "gpt2-step": "GPT-2, 32 tokens"}
SHORT = {"zero": "DDP + ZeRO-1"}
# The background is transparent, and these colours stand out on both white and black.
INK = "#767d86"
COLOURS = {"gradkv": "#2f81f7", "peer": "#d9822b"}
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "gradkv",  # The same figures give the same file.
    **dict.fromkeys(
        ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK
    ),
}


def draw_panel(axes, result):
    ms = {name: 1e3 * seconds for name, seconds in targets.seconds_of(result).items()}
    ways = {way["way"]: way for group in result["groups"] for way in group}
    memory = {name: targets.bytes_a_parameter(result, way) for name, way in ways.items()}
    for name, way in ways.items():
        if way["role"] == "floor":
            axes.axhline(ms[name], color=INK, linewidth=1, linestyle=":")
            axes.annotate(way["title"], (0, ms[name]), (4, -11), textcoords="offset points")
            continue
        axes.scatter(memory[name], ms[name], 60, COLOURS[way["role"]])
        axes.annotate(
            f"{SHORT.get(name, way['title'])}\n{ms[name]:,.0f} ms",
            (memory[name], ms[name]),
            (0, 7),
            textcoords="offset points",
            ha="center",
            weight="bold" if name == "gradkv" else "normal",
        )
    axes.set_title(WORKS[result["work"]], loc="left", fontsize=10, weight="bold")
    axes.set(xlim=(0, 1.2 * max(memory.values())), ylim=(0, 1.2 * max(ms.values())))
    axes.set(xlabel="bytes a parameter, in both workers together", ylabel="ms a step")
    axes.spines[["top", "right"]].set_visible(False)


def draw(run, results):
    figure, grid = plt.subplots(
        1, len(results), figsize=(9, 4.4), squeeze=False, layout="constrained"
    )
    for axes, result in zip(grid[0], results, strict=True):
        draw_panel(axes, result)
    scale = f" Sizes scaled by {run['scale']}." if run["scale"] != 1 else ""
    figure.suptitle("A training step with AdamW and clip_grad_norm_", weight="bold")
    figure.supxlabel(
        f"Two workers on {run['hardware']['cores']} cores of {run['hardware']['cpu']}. Each peer "
        f"has its fastest settings. Lower and further left is better.{scale}",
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
