"""Times gradkv beside its peers and floors, on two cores.

The ways take turns within one run, so that the machine's noise falls on all alike. Each ends with
a reference's weights, or the run fails. A missed target is reported, and does not fail it.
"""

import argparse
import contextlib
import json
import time
from pathlib import Path

import catalog
import machine
import tables
import targets
from contest import ROUNDS, contest
from stage import Stage
from trials import Trials

MOST_ROUNDS = 45  # With more, fp32's rounding alone could part a way from its reference.


def add_filter(parser, flag, names, note=""):
    known = list(dict.fromkeys(names))

    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not among {','.join(known)}")
        return text.split(",")

    parser.add_argument(flag, type=parse, default=known, help=f"some of {','.join(known)}{note}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add_filter(parser, "--works", (work.name for work in catalog.WORKS))
    add_filter(parser, "--rules", (rule for work in catalog.WORKS for rule in work.rules))
    ways = (entry.name for work in catalog.WORKS for entry in work.entries)
    add_filter(parser, "--ways", ways, ". gradkv always runs")
    parser.add_argument(
        "--rounds",
        type=int,
        help=f"timed turns of each way: by default {ROUNDS}, and fewer of a slow one",
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies each tensor's size")
    parser.add_argument("--json", type=Path, default=machine.ROOT / "build/bench.json")
    arguments = parser.parse_args()
    if arguments.rounds is not None and not 1 <= arguments.rounds <= MOST_ROUNDS:
        parser.error(f"--rounds must be from 1 to {MOST_ROUNDS}")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if not machine.BARE_LOOP.exists():
        parser.error(f"{machine.BARE_LOOP} is missing. Run `make build` first.")
    if not list(selection(catalog.WORKS, arguments)):
        parser.error("none of those works runs under those rules")
    return arguments


def selection(works, arguments):
    for work in (work for work in works if work.name in arguments.works):
        for number, rule in enumerate(rule for rule in work.rules if rule in arguments.rules):
            own, *others = work.entries
            others = [e for e in others if e.name in arguments.ways]
            resting = [e for e in others if number > 0 and e.first_rule_only]
            yield work, rule, [own, *others], resting


def main():
    arguments = parse_arguments()
    machine.confine()
    works = [catalog.scaled(work, arguments.scale) for work in catalog.WORKS]
    run = machine.describe() | {"scale": arguments.scale, "method": tables.METHOD, "results": []}
    print(tables.heading(run), flush=True)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with contextlib.closing(Stage()) as stage:
        trials = Trials(stage, works)
        for work, rule, entries, resting in selection(works, arguments):
            result = contest(stage, trials, work, rule, entries, resting, arguments.rounds)
            result |= {"verdicts": targets.judge(result), "done_at_s": time.monotonic() - start}
            run["results"].append(result)
            arguments.json.write_text(json.dumps(run | {"trials": trials.records}, indent=1) + "\n")
            print(tables.section(result), flush=True)
    print(tables.verdicts(run))
    print(f"\nEvery way matched its reference. The run took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
