"""Times one work under one rule.

Ways that do not fit in memory together are split into groups. gradkv's way takes turns in every
group, and a way is compared only with gradkv's times from its own group.
"""

import catalog
import machine
import numpy as np

from support.bench_workers import Unavailable

ROUNDS = 15
FEWEST_TURNS = 3
REGROWTH = 3
ALLOWANCE_S = 1  # A slow way sits rounds out, so that its turns take about this long in all.
LONGER_ALLOWANCE_S = {"gloo": 4, "bare": 2}  # Their ratios are the closest to the targets.
USABLE_MEMORY = 0.88


def contest(stage, trials, work, rule, entries, resting, rounds):
    """`rounds`, if given, holds for every way, however slow."""
    reason = f"to save time, it runs under the first rule only. Pass --rules {rule}."
    settings, skipped = {}, {entry.name: reason for entry in resting}
    for entry in (entry for entry in entries if entry not in resting):
        try:
            settings[entry.name] = trials.best_settings(work, rule, entry)
        except Unavailable as refusal:
            skipped[entry.name] = str(refusal)
    own, *others = (entry for entry in entries if entry.name in settings)
    groups, too_large = _pack(work, rule, own, others)
    results = []
    if groups:
        anchor = stage.enter(work, rule, own, settings[own.name]).warm_up()
        for group in groups:
            rivals = []
            for entry in group:
                try:
                    rivals.append(stage.enter(work, rule, entry, settings[entry.name]).warm_up())
                except Unavailable as refusal:
                    skipped[entry.name] = str(refusal)
            turns = {each: rounds or _turns(work, each) for each in [anchor, *rivals]}
            turns[anchor] = max(turns[each] for each in rivals or [anchor])
            if work.model:  # Measuring memory has trimmed the heaps, which take some steps to grow.
                _interleave(dict.fromkeys(turns, REGROWTH), REGROWTH)
            seconds = _interleave(turns, turns[anchor])
            results.append([_figures(each, seconds[each], settings) for each in turns])
            for rival in rivals:
                rival.check()
            for rival in rivals:
                stage.leave(rival)
        anchor.check()
        stage.leave(anchor)
    skipped |= too_large
    return {
        "work": work.name,
        "title": work.title,
        "rule": rule,
        "workers": work.workers,
        "keys": len(work.sizes),
        "values": sum(work.sizes),
        "note": work.note,
        "groups": results,
        "skipped": [
            {
                "way": entry.name,
                "title": entry.title,
                "role": entry.role,
                "reason": skipped[entry.name],
            }
            for entry in entries
            if entry.name in skipped
        ],
    }


def _pack(work, rule, own, others):
    """Groups that each fit beside `own`, and why any way fits in none."""

    def need(entries):
        copies = sum(e.copies[0] + e.copies[1] * catalog.states(rule) for e in [own, *entries])
        return copies * 4 * sum(work.sizes) * work.workers / 2

    room = USABLE_MEMORY * machine.available_bytes()
    parties, groups, too_large = [], [[]], {}
    for entry in others:
        if parties and parties[-1][-1].name == entry.beside:
            parties[-1].append(entry)
        else:
            parties.append([entry])
    for party in [[], *parties]:
        if need(party) > room:
            reason = f"it needs {need(party) / USABLE_MEMORY / 2**30:.1f} GiB of free memory."
            too_large |= {entry.name: reason for entry in party or [own]}
        elif (group := next((g for g in groups if need(g + party) <= room), None)) is not None:
            group.extend(party)
        else:
            groups.append(party)
    return [] if own.name in too_large else groups, too_large


def _turns(work, contestant):
    if work.turns:
        return work.turns
    allowance = LONGER_ALLOWANCE_S.get(contestant.entry.name, ALLOWANCE_S)
    return max(FEWEST_TURNS, min(ROUNDS, int(allowance / contestant.turn_seconds)))


def _interleave(turns, rounds):
    """Each contestant's times. `turns` gives its number of turns, which are spread evenly."""
    seconds = {contestant: [] for contestant in turns}
    for done in range(1, rounds + 1):
        for contestant, times in seconds.items():
            if len(times) < round(done * turns[contestant] / rounds):
                times.append(contestant.take_turn())
    return seconds


def _figures(contestant, seconds, settings):
    entry = contestant.entry
    low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
    return {
        "way": entry.name,
        "title": entry.title,
        "role": entry.role,
        "settings": settings[entry.name],
        "median_s": median,
        "quartiles_s": [low, high],
        "seconds": seconds,
        "bytes_per_worker": contestant.bytes_per_worker,
    }
