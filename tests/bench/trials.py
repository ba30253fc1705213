"""Finds each way's best settings, one knob at a time. A trial's times are not results."""

import catalog
from stage import interleave
from troupe import Unavailable

ROUNDS = 4  # The fastest counts, so the first ones serve to warm up.


class Trials:
    def __init__(self, stage, works):
        self._stage, self._works, self._chosen = stage, {work.name: work for work in works}, {}
        self.records = []

    def best_settings(self, work, rule, entry):
        work = self._works[work.tried_on or work.name]
        keys = {knob: (work.name, knob, knob == "optimizer" and rule) for knob in entry.knobs}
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
        seconds = interleave(dict.fromkeys(rivals, ROUNDS), ROUNDS)
        for rival in rivals:
            self._stage.leave(rival)
        fastest = {choice: min(seconds[rival]) for rival, choice in rivals.items()}
        self.records.append(
            {"work": work.name, "rule": rule, "way": entry.name, "knob": knob, "seconds": fastest}
        )
        return min(fastest, key=fastest.get)
