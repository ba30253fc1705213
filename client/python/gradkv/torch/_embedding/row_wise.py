"""Adagrad with one number of state for each row."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import gradkv


class RowWiseAdagrad(torch.optim.Optimizer):
    """As `torch.optim.Adagrad`, but a row adds up the mean of its squared gradients.

    Its arguments, state and results are those of TorchRec's. Under `DistributedOptimizer` the store
    runs it for tables. Any other parameter's rows are its first dimension.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        options: dict[str, Any] = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "eps": eps,
        }
        options |= {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        gradkv.AdaGrad(**options)  # It checks them.
        super().__init__(params, options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for parameter in [each for each in group["params"] if each.grad is not None]:
                self._update(parameter, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        gradient = parameter.grad.to_dense() * (-1 if group["maximize"] else 1)
        gradient.add_(parameter, alpha=group["weight_decay"])
        rows = gradient.reshape(len(gradient) if gradient.dim() else 1, -1)
        if not (state := self.state[parameter]):
            start = self.defaults["initial_accumulator_value"]
            state.update(step=torch.tensor(0.0), sum=rows.new_full((len(rows), 1), start))
        rate = group["lr"] / (1 + state["step"].item() * group["lr_decay"])
        state["step"] += 1
        state["sum"] += rows.square().mean(1, keepdim=True)
        parameter.sub_(
            (rows / (state["sum"].sqrt() + group["eps"])).view(parameter.shape), alpha=rate
        )
