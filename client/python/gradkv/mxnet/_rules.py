"""From MXNet's optimizers to the store's rules that have the same formulas."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np

from gradkv._optimizers import Optimizer
from gradkv._store import Key


@dataclass(frozen=True)
class _Rule(Optimizer):
    lr: float
    weight_decay: float
    rescale_grad: float
    clip_gradient: float | None
    master_weights: bool


@dataclass(frozen=True)
class _SGD(_Rule):
    _rule = "mxnet.SGD"
    momentum: float
    nesterov: bool
    decay_late: bool


@dataclass(frozen=True)
class _RMSProp(_Rule):
    _rule = "mxnet.RMSProp"
    gamma1: float
    gamma2: float
    eps: float
    centered: bool
    clip_weights: float | None


@dataclass(frozen=True)
class _Adam(_Rule):
    _rule = "mxnet.Adam"
    betas: tuple[float, float]
    eps: float
    correct_bias: bool


@dataclass(frozen=True)
class _AdaGrad(_Rule):
    _rule = "mxnet.AdaGrad"
    eps: float


_SGD_LIKE = (mx.optimizer.SGD, mx.optimizer.NAG)
_WITH_RULES = (*_SGD_LIKE, mx.optimizer.RMSProp, mx.optimizer.Adam, mx.optimizer.AdaGrad)


def has_rule(optimizer: Any, dtype: Any) -> bool:
    """A subclass has none, as it may update in its own way."""
    return type(optimizer) in _WITH_RULES and dtype in (np.float32, np.float16)


def _limit(value: float | None) -> float | None:
    """To MXNet, 0 and negative numbers also mean no clipping."""
    return None if value is None or value <= 0 else value


@dataclass(frozen=True)
class Translation:
    """One optimizer on one key.

    The optimizer keeps the step counts, as its scheduler and MXNet's state files need. Only in
    async mode, where a key takes every worker's pushes as steps, does Adam use the store's.
    """

    optimizer: Any
    key: Key
    dtype: Any
    stype: str
    store_counts: bool

    @property
    def has_master(self) -> bool:
        return bool(self.optimizer.multi_precision and self.dtype == np.float16)

    @property
    def steps(self) -> int:
        counts = self.optimizer._all_index_update_counts[0]
        return int(counts.get(self.key, self.optimizer.begin_num_update))

    @property
    def is_lazy(self) -> bool:
        """Whether a row_sparse gradient leaves the other rows alone."""
        o = self.optimizer
        if isinstance(o, _SGD_LIKE) and self.has_master:
            return False  # MXNet has no sparse kernel for that.
        plain_nag = isinstance(o, mx.optimizer.NAG) and o.momentum == 0
        return bool(getattr(o, "lazy_update", plain_nag or isinstance(o, mx.optimizer.AdaGrad)))

    def arrays(self) -> list[str]:
        """The store's names for the arrays of MXNet's state, in its order."""
        o = self.optimizer
        master = ["master"] if self.has_master else []
        if isinstance(o, _SGD_LIKE):
            return (["momentum"] if o.momentum else []) + master
        if isinstance(o, mx.optimizer.Adam):
            return [*master, "momentum", "squares"]
        centered = isinstance(o, mx.optimizer.RMSProp) and o.centered
        return [*master, "squares", "extra", "momentum"] if centered else [*master, "squares"]

    def count_step(self) -> Optimizer:
        """Counts a step of the key, and returns its rule."""
        o = self.optimizer
        o._set_current_context(0)
        o._update_count(self.key)
        lr = o._get_lr(self.key)
        if isinstance(o, mx.optimizer.Adam) and not self.store_counts:
            lr *= math.sqrt(1 - o.beta2**self.steps) / (1 - o.beta1**self.steps)
        return self.rule(lr, o._get_wd(self.key))

    def rule(self, lr: float = 0, weight_decay: float = 0) -> Optimizer:
        o = self.optimizer
        common = (lr, weight_decay, o.rescale_grad, _limit(o.clip_gradient), self.has_master)
        if isinstance(o, _SGD_LIKE):
            nag = isinstance(o, mx.optimizer.NAG)
            in_place = self.stype == "default" or self.has_master
            return _SGD(*common, o.momentum, nesterov=nag, decay_late=nag and in_place)
        if isinstance(o, mx.optimizer.RMSProp):
            clip_weights = _limit(o.clip_weights)
            return _RMSProp(*common, o.gamma1, o.gamma2, o.epsilon, o.centered, clip_weights)
        if isinstance(o, mx.optimizer.Adam):
            return _Adam(*common, (o.beta1, o.beta2), o.epsilon, self.store_counts)
        return _AdaGrad(*common, o.float_stable_eps)
