"""Writes the results as Markdown. As a program, it prints an earlier run's JSON file."""

import json
import sys
from pathlib import Path

import targets

METHOD = """\
Times are medians, with quartiles. The ways of a group take turns, and each is compared with the
gradkv row that opens its group. Memory is what building and warming up a way adds to the
proportional set size of its processes, servers included, divided by the workers. It counts weights
and gradients, counts a shared page once, and leaves out what a step frees again. For a training
step it is taken after backward. Elsewhere DistributedOptimizer counts a backward pass that only
hands over the gradients. MXNet runs Adam in place of AdamW."""
VERDICT = {True: "met", False: "**MISSED**", None: "not measured"}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ms(seconds):
    return f"{1e3 * seconds:,.{2 if seconds < 0.01 else 1}f}"


def heading(run):
    hardware = run["hardware"]
    versions = ", ".join(f"{name} {value}" for name, value in run["versions"].items() if value)
    scale = f" **Sizes are scaled by {run['scale']}.**" if run["scale"] != 1 else ""
    return (
        f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['memory_bytes'] / 2**30:.0f} "
        f"GiB. {versions}.{scale}\n\n{METHOD}\n"
    )


def section(result):
    rows = [
        [
            way["title"] + (f" (group {number})" if way is group[0] and number > 1 else ""),
            _ms(way["median_s"]),
            " to ".join(map(_ms, way["quartiles_s"])),
            str(len(way["seconds"])),
            f"{way['median_s'] / group[0]['median_s']:.2f}",
            f"{way['bytes_per_worker'] / 2**20:,.0f}",
            f"{targets.bytes_a_parameter(result, way):.1f}",
            "; ".join(f"{knob}: {choice}" for knob, choice in way["settings"].items()),
        ]
        for number, group in enumerate(result["groups"], 1)
        for way in group
    ]
    header = ["way", "ms", "quartiles", "turns", "over gradkv", "MiB a worker"]
    header += ["bytes a value", "settings"]
    parts = [f"### {result['title']}: {result['rule']}", _table(header, rows), result["note"]]
    parts += [f"{way['title']} did not run: {way['reason']}" for way in result["skipped"]]
    return "\n\n".join(filter(None, parts)) + "\n"


def verdicts(run):
    rows = [
        [
            result["work"],
            result["rule"],
            verdict["claim"],
            "" if verdict["value"] is None else f"{verdict['value']:.2f}",
            f"{verdict['bound']} {verdict['target']:.3g}",
            VERDICT[verdict["met"]],
        ]
        for result in run["results"]
        for verdict in result["verdicts"]
    ]
    return "### Targets\n\n" + _table(
        ["work", "rule", "gradkv", "measured", "target", "verdict"], rows
    )


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    print(heading(saved), *map(section, saved["results"]), verdicts(saved), sep="\n")
