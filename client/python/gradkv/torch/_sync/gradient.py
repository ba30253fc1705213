"""`.grad` after `backward`: a tensor in front of the average that the owners hold.

Its value is clamp(scale * average, low, high) + own. What loops do in every step only changes those
terms, which the update applies, or follows from the norms that `backward` has shared. `own` is what
later passes have added on this rank. Anything else fetches it, and then it is an ordinary tensor.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from itertools import repeat
from operator import eq
from typing import Any

import torch
from torch import Tensor

from gradkv._errors import Error
from gradkv.torch import _lazy
from gradkv.torch._params import layout
from gradkv.torch._params.masks import exist, mask, pick, put, take, where
from gradkv.torch._sync.averages import ZEROS, Averages

UNEDITED = (1.0, -math.inf, math.inf)  # Scale, low and high.
ZEROED = (1.0, 0.0, 0.0)


class Gradient(_lazy.Lazy):
    _home: Averages
    _place: tuple[int, str, layout.Order, weakref.ref[Tensor]]
    _terms = UNEDITED
    _own: Tensor | None = None

    def _open(self) -> Tensor:
        if self._dense is None:
            if self._place[0] in self._home.in_flight:
                if self._home.store._elastic:
                    raise Error(
                        "unimplemented",
                        "under min_workers a hook cannot read the .grad of another parameter, "
                        "which has left already. Read it after backward().",
                    )
                self._home.wait()  # A hook looks. As under DDP, what it writes is lost.
                return self._fetch()
            self._dense, self._own = self._settle_on(self._fetch()), None
        if (parameter := self._place[3]()) is not None and parameter.grad is self:
            with contextlib.suppress(RuntimeError):  # Module.to converts the parameter first.
                parameter.grad = self._dense
        return self._dense

    def _fetch(self) -> Tensor:
        (index, key, order, _), (scale, low, high) = self._place, self._terms
        copy = self._home.copies.pop(index, None)
        dense = _lazy.blank(self, torch.float32) if copy is None else copy.float()
        if low == high:
            dense.fill_(low)
        else:
            if copy is None:
                _lazy.read(self._home.store, key, "average", order, dense)
            if scale != 1:
                dense.mul_(scale)
            if self._is_clamped():
                dense.clamp_(low, high)
        if self.dtype != torch.float32:
            dense = _lazy.blank(self).copy_(dense)
        return dense if self._own is None else dense.add_(self._own)

    def _is_clamped(self) -> bool:
        return self._terms[1:] != UNEDITED[1:]

    def _is_measured(self) -> bool:
        """Whether its average's norms are known, and nothing has been added to it."""
        return self._own is None and self._place[0] not in self._home.in_flight

    def _largest(self) -> float | None:
        """The infinity norm of scale * average, if it is measured."""
        if not self._is_measured():
            return None
        if self._terms == ZEROED:
            return 0.0
        largest: float = self._home.norms.item(self._place[0], 2)
        return abs(self._terms[0]) * largest

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        on_dense = super().__torch_dispatch__
        name, kwargs = func.overloadpacket.__name__.removeprefix("_foreach_"), kwargs or {}
        known = name in _ON_SHARDS and args and kwargs.keys() <= {"dtype"}
        if not (known and (act := _ON_SHARDS[name](*args[1:], **kwargs))):
            return on_dense(func, types, args, kwargs)

        tensors = args[0] if isinstance(args[0], list) else args[:1]
        results = [act(t) if isinstance(t, cls) and t._dense is None else None for t in tensors]
        if "norm" in name:
            dtype = next((a for a in [*args, *kwargs.values()] if isinstance(a, torch.dtype)), None)
            _take_norms(results, [(dtype or each.dtype, each.device) for each in tensors])
        rest = pick(tensors, ~exist(results))
        if not isinstance(args[0], list):
            return on_dense(func, types, args, kwargs) if rest else results[0]
        if rest and (others := on_dense(func, types, (rest, *args[1:]), kwargs)):
            put(results, where(~exist(results)), others)
        return results if func._schema.returns else None


def _take_norms(results: list[Any], forms: list[tuple[torch.dtype, torch.device]]) -> None:
    """Replaces each of `_norm`'s results by a tensor. A few launches serve many."""
    kinds = [each and (*each[:2], *form) for each, form in zip(results, forms, strict=True)]
    for kind in set(filter(None, kinds)):
        home, which, dtype, device = kind
        alike = where(mask(map(eq, kinds, repeat(kind))))
        *_, slots, scales = map(list, zip(*take(results, alike), strict=True))
        put(results, alike, home.scaled_norms(slots, scales, which).to(device, dtype).unbind())


# Each of these takes an operator's other arguments. If the shards can serve those, it returns what
# to do with one gradient, which in its turn returns None if that has to be fetched.
_Action = Callable[[Gradient], object]


def _number(value: object) -> float | None:
    if type(value) is Tensor and value.dim() == 0:
        value = value.item()
    return float(value) if isinstance(value, int | float) else None


def _norm(order: float = 2, dim: Any = None, *more: Any, dtype: Any = None) -> _Action | None:
    def act(gradient: Gradient) -> tuple[Averages, int, int, float] | None:
        zeroed = gradient._terms == ZEROED
        if not gradient._is_measured() or (gradient._is_clamped() and not zeroed):
            return None
        slot = ZEROS if zeroed else gradient._place[0]
        return gradient._home, (1, 2, math.inf).index(order), slot, abs(gradient._terms[0])

    whole = not any(more) and (dim is None or isinstance(dim, torch.dtype))  # As for _foreach_norm.
    return act if whole and order in (1, 2, math.inf) else None


def _multiply(value: object) -> _Action | None:
    def act(gradient: Gradient) -> Tensor | None:
        (scale, low, high), clamped = gradient._terms, gradient._is_clamped()
        if not gradient._is_measured() or (clamped and not 0 < factor < math.inf):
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
        (scale, *bounds), largest = gradient._terms, gradient._largest()
        if largest is None or not math.isfinite(largest):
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
        if (largest := gradient._largest()) is None or multiply(gradient) is None:
            return None
        if not largest <= torch.finfo(gradient.dtype).max:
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
