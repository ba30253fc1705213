"""Finds each way's best settings, one knob at a time. A trial's times are not results."""

import math

import catalog

from support.bench_workers import Unavailable

ROUNDS = 7  # The fastest counts, so the first ones serve to warm up.
HOPELESS = 2  # A choice that is so many times slower than the best stops after WARMING.
WARMING = 4  # A new way's first steps fault their memory in.
MARGIN = 0.95  # A knob lists its usual winner first, which noise must not unseat.


class Trials:
    def __init__(self, stage, works):
        self._stage, self._works, self._chosen = stage, {work.name: work for work in works}, {}
        self.records = []

    def best_settings(self, work, rule, entry):
        work = self._works[work.tried_on or work.name]
        keys = {
            knob: (work.name, knob, knob == "optimizer" and (rule, entry.name))
            for knob in entry.knobs
        }
        settings = {
            knob: self._chosen.get(key, catalog.choices(entry, knob, rule)[0])
            for knob, key in keys.items()
        }
        for knob, key in keys.items():
            if key not in self._chosen:
                self._chosen[key] = settings[knob] = self._try(work, rule, entry, settings, knob)
        return settings

    def _try(self, work, rule, entry, settings, knob):
        rivals, refusals = {}, []
        for choice in catalog.choices(entry, knob, rule):
            try:
                rivals[self._stage.enter(work, rule, entry, settings | {knob: choice})] = choice
            except Unavailable as refusal:
                refusals.append(refusal)
        if not rivals:
            raise refusals[0]
        fastest = dict.fromkeys(rivals.values(), math.inf)
        for done in range(ROUNDS):
            for rival, choice in rivals.items():
                if done < WARMING or fastest[choice] < HOPELESS * min(fastest.values()):
                    fastest[choice] = min(fastest[choice], rival.take_turn())
        for rival in rivals:
            self._stage.leave(rival)
        self.records.append(
            {"work": work.name, "rule": rule, "way": entry.name, "knob": knob, "seconds": fastest}
        )
        usual, best = next(iter(fastest)), min(fastest, key=fastest.get)
        return best if fastest[best] < MARGIN * fastest[usual] else usual
