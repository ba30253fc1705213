"""The update rules. Arguments, defaults and results are those of torch.optim."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field

from gradkv import _core


@dataclass(frozen=True)
class Optimizer:
    """What `Store.set_optimizer` takes. Bad values are refused at construction."""

    def __post_init__(self) -> None:
        _core.check_optimizer(self)


@dataclass(frozen=True)
class Sum(Optimizer):
    """No optimizer: a round replaces the value by the sum of what was pushed."""

    _rule = "Sum"


@dataclass(frozen=True, kw_only=True)
class _Update(Optimizer):
    maximize: bool = False
    rescale_grad: float = 1.0
    """Multiplies the summed gradient; 1/N turns the sum into a mean."""
    clip_gradient: float | None = None
    """Then clamps each element to [-clip_gradient, clip_gradient]."""
    master_weights: bool = False
    """Keeps an fp32 copy of a 16-bit key, so that small updates are not rounded away."""
    state_dtype: str = "fp32"
    """With "bf16" or "8bit" the state takes 2 or 1.03 bytes a number, and rounds at random."""
    foreach: bool | None = field(default=None, repr=False, compare=False)
    fused: bool | None = field(default=None, repr=False, compare=False)
    """These two choose among torch.optim's implementations. The store has only one."""


@dataclass(frozen=True)
class SGD(_Update):
    """torch.optim.SGD."""

    _rule = "SGD"
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class RMSProp(_Update):
    """torch.optim.RMSprop."""

    _rule = "RMSProp"
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False


@dataclass(frozen=True)
class Adam(_Update):
    """torch.optim.Adam."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    decoupled_weight_decay: bool = False

    @property
    def _rule(self) -> str:
        return "AdamW" if self.decoupled_weight_decay else "Adam"


@dataclass(frozen=True)
class AdamW(_Update):
    """torch.optim.AdamW."""

    _rule = "AdamW"
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False


@dataclass(frozen=True)
class AdaGrad(_Update):
    """torch.optim.Adagrad."""

    _rule = "AdaGrad"
    row_wise = False
    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class Lion(_Update):
    """Lion (Chen et al., 2023), with its authors' defaults. Its weight decay is AdamW's."""

    _rule = "Lion"
    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0


RMSprop = RMSProp
Adagrad = AdaGrad
