"""Carries the groups' hyperparameters to a rank that has missed their changes."""

import numbers
from typing import Any, TypeAlias

from torch import Tensor

Settings: TypeAlias = list[dict[str, Any]]
"""By group: those of its entries that JSON can hold."""


def read(groups: list[dict[str, Any]]) -> Settings:
    return [
        {
            name: plain
            for name, value in group.items()
            if name not in ("params", "param_names") and (plain := _plain(value)) is not ...
        }
        for group in groups
    ]


def assign(groups: list[dict[str, Any]], settings: Settings) -> None:
    for group, theirs, mine in zip(groups, settings, read(groups), strict=True):
        for name, value in theirs.items():
            if name in mine and mine[name] == value:
                continue
            if isinstance(group.get(name), Tensor):
                group[name].fill_(value)
            else:
                group[name] = tuple(value) if isinstance(value, list) else value


def _plain(value: object) -> Any:
    """Ellipsis for what cannot be carried."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return ... if ... in items else items
    return ...
