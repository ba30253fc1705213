"""Gives each parameter of an optimizer that needs whole tensors to one rank.

Ranks step them in *waves*, between which they exchange the results. So a rank holds whole copies of
only a few tensors at a time, and every wave has about the same work for each.
"""

from collections.abc import Mapping

_WAVE_BYTES = 16 << 20  # Of weights, for each rank.

Wave = dict[int, int]
"""By slot, its rank."""


def deal(costs: Mapping[int, int], sizes: Mapping[int, int], ranks: int) -> list[Wave]:
    """The costliest go first, each to the rank that has least in this wave."""
    waves: list[Wave] = []
    totals, loads, filled = [0] * ranks, [0] * ranks, [0] * ranks
    for index in sorted(costs, key=lambda each: -costs[each]):
        is_even = max(loads) - min(loads) < costs[index]
        if not waves or (is_even and max(filled) >= _WAVE_BYTES):
            waves.append({})
            loads, filled = [0] * ranks, [0] * ranks
        *_, rank = min(zip(loads, totals, range(ranks), strict=True))
        waves[-1][index] = rank
        totals[rank] += costs[index]
        loads[rank] += costs[index]
        filled[rank] += sizes[index]
    return waves
