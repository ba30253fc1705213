"""First values that a key's owners make themselves.

An element depends only on the initializer and its own index, whatever the backend and sharding.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from gradkv import _core


@dataclass(frozen=True)
class Initializer:
    """What `Store.init` takes with a shape. Bad values are refused at construction."""

    def __post_init__(self) -> None:
        _core.check_initializer(self)


@dataclass(frozen=True)
class Constant(Initializer):
    """The same value everywhere."""

    _initializer = "Constant"
    value: float = 0.0


@dataclass(frozen=True)
class Uniform(Initializer):
    """Between -scale and scale."""

    _initializer = "Uniform"
    scale: float = 0.07
    _: KW_ONLY
    seed: int = 0


@dataclass(frozen=True)
class Normal(Initializer):
    """Gaussian, with the standard deviation `std`."""

    _initializer = "Normal"
    std: float = 0.01
    _: KW_ONLY
    mean: float = 0.0
    seed: int = 0
