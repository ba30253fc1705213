"""Uneven inputs: a rank that has run out of batches has *joined*, and follows the *active* ones.

Inside `join()`, active ranks announce each collective event before they begin it. A joined rank
waits for the announcement and takes part with no gradient, until nobody announces anything. Nested
blocks share one Join, so that it follows all of their optimizers in whatever order they step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._sync import collectives
from gradkv.torch._sync.collectives import Event

_entered = threading.local()


class Member(Protocol):
    def follow(self, event: Event, settings: Any, active: list[int]) -> None:
        """Takes part in an event with the settings of the last active rank."""

    def rejoin(self, source: int) -> None:
        """Takes what only the active ranks have changed from `source`, one of the last of them."""


class Join:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._members: list[Member] = []
        self._last_active = 0

    @classmethod
    @contextmanager
    def entered(cls, store: Store, member: Member) -> Iterator[Join]:
        outer: Join | None = getattr(_entered, "join", None)
        join = _entered.join = outer or cls(store)
        join._members.append(member)
        try:
            yield join
            join.follow()
            for each in join._members:
                each.rejoin(join._last_active)
        finally:
            join._members.pop()
            _entered.join = outer

    def announce(self, member: Member, event: Event, settings: Any) -> list[int]:
        """Collective. Returns the active ranks."""
        return list(self._listen([self._members.index(member), event, settings]))

    def follow(self, until: Event | None = None) -> None:
        while announcements := self._listen(None):
            number, event, settings = announcements[self._last_active]
            self._members[number].follow(Event(event), settings, list(announcements))
            if event == until:
                return

    def _listen(self, mine: object) -> dict[int, Any]:
        with collectives.expecting_everyone():
            heard = collectives.gather_json(self._store, "join", mine)
        announcements = {rank: each for rank, each in enumerate(heard) if each}
        self._last_active = last = max(announcements, default=self._last_active)  # As DDP chooses.
        for rank, (number, event, _) in announcements.items():
            last_number, last_event, _ = announcements[last]
            if (number, event) != (last_number, last_event):
                raise Error(
                    "failed_precondition",
                    f"inside join(), rank {rank} is in {Event(event)} for optimizer {number} and "
                    f"rank {last} in {Event(last_event)} for optimizer {last_number}. Make the "
                    "same calls for each batch on every rank. Put extra passes under no_sync().",
                )
        return announcements


class BeforeTrainingPass:
    """A forward pre-hook. Only when a pass begins is it known which rank's buffers count."""

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = torch.compiler.disable(act)  # type: ignore[no-untyped-call]

    def __call__(self, model: nn.Module, _: object) -> None:
        if model.training and torch.is_grad_enabled():
            self._act()

    def __reduce__(self) -> Any:
        """A copy of the model gets a hook that returns its arguments, and needs no gradkv."""
        return getattr, ({}, "get")
