"""Hugging Face's Accelerator, with gradkv in place of DistributedDataParallel."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _frameworks

__all__ = ["Accelerator"]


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
        self._gradkv_prepared: list[weakref.ref[Any]] = []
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

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        raise Error(
            "unimplemented",
            "gradkv's Accelerator has no join_uneven_inputs. Keep even_batches=True, or use "
            "DistributedOptimizer and its join().",
        )

    def _distribute(self, new: Iterable[Any]) -> None:
        new = [each for each in new if isinstance(each, nn.Module | AcceleratedOptimizer)]
        if self._gradkv_is_preparing or not new:
            return
        alive = [each for reference in self._gradkv_prepared if (each := reference()) is not None]
        known = list(dict.fromkeys(alive + new))
        self._gradkv_prepared = list(map(weakref.ref, known))
        models = [each for each in known if isinstance(each, nn.Module)]
        outer = {each.optimizer: each for each in known if isinstance(each, AcceleratedOptimizer)}
        buffers = self.ddp_handler.broadcast_buffers if self.ddp_handler else True
        for inner in _frameworks.distribute(
            models, outer, self._gradkv_store, broadcast_buffers=buffers
        ):
            # With a GradScaler it has kept the `step` that the optimizer had until now.
            AcceleratedOptimizer.__init__(outer[inner], inner, False, outer[inner].scaler)
