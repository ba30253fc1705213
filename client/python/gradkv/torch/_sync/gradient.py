"""`.grad` after `backward`: a tensor in front of the average that the owners hold.

Its value is clamp(scale * average, low, high) + own. What loops do in every step only changes those
terms, which the update applies, or follows from the norms that `backward` has shared. `own` is what
later passes have added on this rank. Anything else fetches it, and then it is an ordinary tensor.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkv._store import Handle, Store
from gradkv.torch import _lazy
from gradkv.torch._params import layout

UNEDITED = (1.0, -math.inf, math.inf)  # Scale, low and high.
ZEROED = (1.0, 0.0, 0.0)


class Averages:
    """What the owners hold for one optimizer's slots."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.norms = np.zeros((0, 3))  # By slot: the sums of magnitudes and squares, and the most.
        self.in_flight: set[int] = set()  # The slots that the round under way has sent.
        self._handles: list[Handle] = []

    def start(self, keys: list[str], gradients: Any, outs: Any, carries: list[float]) -> None:
        self._handles.append(self.store._reduce(keys, gradients, outs, carries))
        while self._handles and self._handles[0].done():  # That frees its gradients.
            self._handles.pop(0)

    def wait(self) -> None:
        while self._handles:
            self._handles.pop(0).wait()


class Gradient(_lazy.Lazy):
    _home: Averages
    _place: tuple[int, str, layout.Order, weakref.ref[Tensor]]
    _terms = UNEDITED
    _own: Tensor | None = None

    def _open(self) -> Tensor:
        if self._dense is None:
            if self._is_in_flight():  # A hook looks. As under DDP, what it writes is lost.
                self._home.wait()
                return self._fetch()
            self._dense, self._own = self._fetch(), None
        if (parameter := self._place[3]()) is not None and parameter.grad is self:
            with contextlib.suppress(RuntimeError):  # Module.to converts the parameter first.
                parameter.grad = self._dense
        return self._dense

    def _fetch(self) -> Tensor:
        (_, key, order, _), (scale, low, high) = self._place, self._terms
        dense = _lazy.blank(self, torch.float32)
        if low == high:
            dense.fill_(low)
        else:
            _lazy.read(self._home.store, key, "average", order, dense)
            if scale != 1:
                dense.mul_(scale)
            if self._is_clamped():
                dense.clamp_(low, high)
        if self.dtype != torch.float32:
            dense = _lazy.blank(self).copy_(dense)
        return dense if self._own is None else dense.add_(self._own)

    def _is_in_flight(self) -> bool:
        return self._place[0] in self._home.in_flight

    def _is_clamped(self) -> bool:
        return self._terms[1:] != UNEDITED[1:]

    def _norms(self) -> list[float] | None:
        """The 1-norm, 2-norm and infinity norm of scale * average, if that is all of it."""
        if self._own is not None or self._is_in_flight():
            return None
        magnitudes, squares, largest = self._home.norms[self._place[0]].tolist()
        norms = (magnitudes, math.sqrt(squares), math.nan if math.isnan(squares) else largest)
        return [0 if self._terms == ZEROED else abs(self._terms[0]) * norm for norm in norms]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        on_dense = super().__torch_dispatch__
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        prepare = _ON_SHARDS.get(name.removeprefix("_foreach_"))
        if not (
            prepare
            and args
            and kwargs.keys() <= {"dtype"}
            and (act := prepare(*args[1:], **kwargs))
        ):
            return on_dense(func, types, args, kwargs)

        is_list = isinstance(args[0], list)
        tensors = args[0] if is_list else args[:1]
        results = [act(t) if isinstance(t, cls) and t._dense is None else None for t in tensors]
        rest = [tensor for tensor, result in zip(tensors, results, strict=True) if result is None]
        if not is_list:
            return on_dense(func, types, args, kwargs) if rest else results[0]
        others = iter((rest and on_dense(func, types, (rest, *args[1:]), kwargs)) or ())
        if func._schema.returns:
            return [next(others) if result is None else result for result in results]
        return None


# Each of these takes an operator's other arguments. If the shards can serve those, it returns what
# to do with one gradient, which in its turn returns None if that has to be fetched.
_Action = Callable[[Gradient], Tensor | None]


def _number(value: object) -> float | None:
    if type(value) is Tensor and value.dim() == 0:
        value = value.item()
    return float(value) if isinstance(value, int | float) else None


def _norm(order: float = 2, dim: Any = None, *more: Any, dtype: Any = None) -> _Action | None:
    def act(gradient: Gradient) -> Tensor | None:
        norms = gradient._norms()
        if not norms or (gradient._is_clamped() and gradient._terms != ZEROED):
            return None
        value = torch.tensor(
            norms[(1, 2, math.inf).index(order)], dtype=torch.float64, device="cpu"
        )
        return value.to(dtype or gradient.dtype).to(gradient.device, non_blocking=True)

    if isinstance(dim, torch.dtype):  # _foreach_norm has it there.
        dim, dtype = None, dim
    return act if order in (1, 2, math.inf) and dim is None and not any(more) else None


def _multiply(value: object) -> _Action | None:
    def act(gradient: Gradient) -> Tensor | None:
        (scale, low, high), clamped = gradient._terms, gradient._is_clamped()
        if not gradient._norms() or (clamped and not 0 < factor < math.inf):
            return None
        if gradient._terms != ZEROED:
            stretch = factor if clamped else 1
            gradient._terms = (scale * factor, low * stretch, high * stretch)
        return gradient

    factor: Any = _number(value)
    return None if factor is None else act


def _divide(value: object) -> _Action | None:
    divisor = _number(value)
    return _multiply(1 / divisor) if divisor else None


def _clamp(least: object = None, most: object = None) -> _Action | None:
    def act(gradient: Gradient) -> Tensor | None:
        (scale, *bounds), norms = gradient._terms, gradient._norms()
        if not (norms and math.isfinite(largest := norms[2])):
            return None
        least, most = (min(max(bound, low), high) for bound in bounds)
        least = least if least >= -largest else -math.inf  # A bound that is not reached is none.
        gradient._terms = (scale, least, most if most <= largest else math.inf)
        return gradient

    low: Any = -math.inf if least is None else _number(least)
    high: Any = math.inf if most is None else _number(most)
    return act if None not in (low, high) and low <= high else None


def _zero() -> _Action:
    def act(gradient: Gradient) -> Tensor:
        gradient._terms, gradient._own = ZEROED, None
        return gradient

    return act


def _unscale(found: Tensor, inverse: Tensor) -> _Action | None:
    def act(gradient: Gradient) -> Tensor | None:
        if not (norms := gradient._norms()) or multiply(gradient) is None:
            return None
        if not norms[2] <= torch.finfo(gradient.dtype).max:
            found.fill_(1)
        return gradient

    multiply: Any = _multiply(inverse.item())
    return act


def _accumulate(addend: object, *alpha: float) -> _Action | None:
    """Autograd's addition. `addend` may be another parameter's gradient too, so it is copied."""

    def act(gradient: Gradient) -> Tensor | None:
        if type(addend) is not Tensor or addend.is_sparse or addend.shape != gradient.shape:
            return None
        own = gradient._own
        gradient._own = _lazy.blank(gradient).copy_(addend) if own is None else own.add_(addend)
        return gradient

    return act if not alpha and torch._C._current_autograd_node() is not None else None


_ON_SHARDS: dict[str, Callable[..., _Action | None]] = {
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "mul_": _multiply,
    "div_": _divide,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda most: _clamp(None, most),
    "zero_": _zero,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "add_": _accumulate,
}
