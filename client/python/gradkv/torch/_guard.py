"""Turns edits of `.grad` into errors.

Under DistributedDataParallel `.grad` holds the average once `backward` returns. Here it stays one
worker's own, so clipping it would give other weights and no sign of it.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from gradkv._errors import Error
from gradkv.torch import _calls
from gradkv.torch._read_only import ReadOnly

_WHY = "with several workers .grad is this rank's own gradient, not the average"
_FIX = (
    "To clip the average, give DistributedOptimizer max_grad_norm=. To have it in .grad, as under "
    "DistributedDataParallel, give it average_grads=True."
)


class GradientView(ReadOnly):
    """Memory of a gradient, in whole or in part."""

    _whole: weakref.ref[Tensor] | None = None

    def _permit(self, call: str) -> None:
        # Zero is its own average, but which part gets zeroed may depend on the values.
        whole = self._whole_gradient()
        if call not in _calls.ZEROING or whole is None:
            raise _refusal(call)
        whole.__class__ = ZeroedGradient

    def _protect(self, alias: Tensor) -> None:
        alias.__class__ = GradientView
        if alias.numel() == self.numel() and (whole := self._whole_gradient()) is not None:
            vars(alias)["_whole"] = weakref.ref(whole)

    def _whole_gradient(self) -> Tensor | None:
        if type(self) is not GradientView:
            return self
        if self._whole is None:
            return None
        whole = self._whole()
        return self if whole is None else whole  # The alias may have outlived it.


class Gradient(GradientView):
    """A `.grad` that `backward` has made."""


class ZeroedGradient(GradientView):
    """One that has been zeroed since. The tracker reads that from the class."""


def _refusal(call: str) -> Error:
    if call == "_amp_foreach_non_finite_check_and_unscale_":
        finding = f"GradScaler would have ranks disagree on which steps to skip: {_WHY}"
    elif call == "__dlpack__":
        finding = f"DLPack would let .grad be edited, so export a clone: {_WHY}"
    else:
        finding = f"{call} would edit .grad, as clip_grad_norm_ and clip_grad_value_ do, but {_WHY}"
    return Error("unimplemented", f"{finding}. {_FIX}")


def check_gradient(name: str, gradient: Tensor) -> None:
    """Refuses a gradient that `backward` did not make, unless it is all zeros."""
    if not isinstance(gradient, GradientView) and not is_zero(gradient):
        raise Error("unimplemented", f'.grad of "{name}" was replaced, but {_WHY}. {_FIX}')


def is_zero(gradient: Tensor) -> bool:
    return not (gradient._values() if gradient.layout == torch.sparse_coo else gradient).any()


def release(parameter: Tensor) -> None:
    if isinstance(parameter.grad, GradientView):
        parameter.grad.__class__ = Tensor  # type: ignore[assignment]
