"""Hugging Face's Accelerator, with gradkv in place of DistributedDataParallel."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _frameworks

__all__ = ["Accelerator"]


class _Idle(Joinable):
    """Accelerate sets its loaders' `even_batches` only around a Join, which needs a member."""

    join_process_group = None

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return self._device


class Accelerator(accelerate.Accelerator):
    """`prepare` leaves a model unwrapped, and has `store` run its optimizers."""

    def __init__(self, *args: Any, store: str | Store = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._use(store)

    def _use(self, store: str | Store) -> None:
        kind = self.distributed_type.value
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise Error(
                "invalid_argument",
                f"gradkv takes the place of DistributedDataParallel, and Accelerate is set up for "
                f"{kind}. Remove that from its configuration.",
            )
        if self.ddp_handler and self.ddp_handler.comm_hook.value != "no":
            raise Error(
                "invalid_argument",
                "gradkv runs no communication hook. Remove it, and for 16 bits on the wire pass "
                'store=gradkv.create("distributed", compression="bf16").',
            )
        self._gradkv_store = store
        self._gradkv_prepared = _frameworks.Prepared()
        self._gradkv_is_preparing = False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._gradkv_is_preparing = True  # An optimizer may train models that come after it.
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._gradkv_is_preparing = False
        self._distribute([prepared] if len(args) == 1 else prepared)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        model = super().prepare_model(model, device_placement, evaluation_mode=True)  # So no DDP.
        self._distribute([] if evaluation_mode else [model])
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        optimizer = super().prepare_optimizer(optimizer, device_placement)
        self._distribute([optimizer])
        return optimizer

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return _frameworks.no_sync(model)

    @contextmanager
    def join_uneven_inputs(
        self, joinables: list[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        is_even = self.even_batches if even_batches is None else even_batches
        with (
            super().join_uneven_inputs([_Idle(self.device)], even_batches)
            if self.multi_device
            else nullcontext(),
            _frameworks.join([] if is_even else joinables, self._optimizers_by_inner()),
        ):
            yield

    def _optimizers_by_inner(self) -> dict[Optimizer, Any]:
        return {each.optimizer: each for each in self._gradkv_prepared.of(AcceleratedOptimizer)}

    def _distribute(self, new: Iterable[Any]) -> None:
        new = [each for each in new if isinstance(each, nn.Module | AcceleratedOptimizer)]
        if self._gradkv_is_preparing or not new:
            return
        self._gradkv_prepared.add(new)
        models, outer = self._gradkv_prepared.of(nn.Module), self._optimizers_by_inner()
        buffers = self.ddp_handler.broadcast_buffers if self.ddp_handler else True
        for inner in _frameworks.distribute(
            models, outer, self._gradkv_store, broadcast_buffers=buffers
        ):
            # With a GradScaler it has kept the `step` that the optimizer had until now.
            AcceleratedOptimizer.__init__(outer[inner], inner, False, outer[inner].scaler)
