"""What a recipe is, and the list of them all."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Same:
    """gradkv gives DDP's results. The default tolerance is a few roundings of float32."""

    label: str = "as DDP"
    rtol: float = 1e-5
    atol: float = 2e-6


@dataclass(frozen=True)
class Refused:
    """gradkv raises an error whose message has each of `fixes`."""

    fixes: tuple[str, ...]
    label: str = "error"


SAME = Same()


def refused(*fixes):
    return Refused(fixes)


class Leg(NamedTuple):
    """One run of a script. It gets the checkpoint that rank 0 of the leg before it made."""

    always_ddp: bool = False
    workers: int | None = None


@dataclass(frozen=True)
class Recipe:
    """A script, and what must come of it.

    Attributes:
        row: Its row in the table of docs/pytorch.md.
        script: Takes a `ways.Way`, and trains with it.
        outcome: `Same` or `Refused`.
        eager: Whether to run it with average_grads=True as well.
        workers: The one size of job to run it on, for a recipe that is slow or needs that size.
        alone: Whether it means anything with one worker.
        process_group: Whether gradkv's workers have a process group too.
        log_lines: How many lines rank 0 logs in each leg.
        sends_early: Whether gradients must leave during `backward`.
        gathers: False if no gradient may be fetched from its owners.
        state: Whether the optimizer's state is compared too.
    """

    row: str
    script: Callable
    outcome: Same | Refused
    eager: bool = False
    legs: tuple[Leg, ...] = (Leg(),)
    workers: int | None = None
    alone: bool = True
    process_group: bool = False
    log_lines: int = 0
    sends_early: bool = False
    gathers: bool = True
    state: bool = True


RECIPES = {}


def recipe(row, outcome=SAME, *, cases=None, **fields):
    """Adds a script, once for each of `cases`, which it takes as its second argument."""

    def add(script):
        for case in cases or [None]:
            name = f"{script.__name__}:{case}" if cases else script.__name__
            assert name not in RECIPES, name
            bound = functools.partial(script, case=case) if cases else script
            RECIPES[name] = Recipe(row, bound, outcome, **fields)
        return script

    return add
