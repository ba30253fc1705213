"""Uneven inputs: a rank that has run out of batches *shadows* the ranks that are still *active*.

Inside `join()`, active ranks announce each collective event before they begin it. A shadow waits
for the announcement and takes part with no gradient, until nobody announces anything. Nested blocks
share one Join, so that a shadow follows all of their optimizers in whatever order they step.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _gather
from gradkv.torch._vote import Event, expecting_everyone

_entered = threading.local()


class Member(Protocol):
    def shadow(self, event: Event, settings: Any, active: list[int]) -> None:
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
            join._shadow()
        finally:
            join._members.pop()
            _entered.join = outer

    def announce(self, member: Member, event: Event, settings: Any) -> list[int]:
        """Collective. Returns the active ranks."""
        return list(self._listen([self._members.index(member), event, settings]))

    def _shadow(self) -> None:
        while announcements := self._listen(None):
            number, event, settings = announcements[self._last_active]
            self._members[number].shadow(Event(event), settings, list(announcements))
        for member in self._members:
            member.rejoin(self._last_active)

    def _listen(self, mine: object) -> dict[int, Any]:
        with expecting_everyone():
            heard = map(json.loads, _gather.gather(self._store, "join", json.dumps(mine).encode()))
        announcements = {rank: each for rank, each in enumerate(heard) if each is not None}
        self._last_active = max(announcements, default=self._last_active)  # As DDP chooses.
        for rank, (number, event, _) in announcements.items():
            last_number, last_event, _ = announcements[self._last_active]
            if (number, event) != (last_number, last_event):
                raise Error(
                    "failed_precondition",
                    f"inside join(), rank {rank} is in {_describe(number, event)} and rank "
                    f"{self._last_active} in {_describe(last_number, last_event)}. Make the same "
                    "calls for each batch on every rank. Put extra backward passes under "
                    "no_sync(), and extra forward passes under eval() or no_grad().",
                )
        return announcements


def _describe(number: int, event: int) -> str:
    return f"{Event(event).name.lower()}() for optimizer {number}"
