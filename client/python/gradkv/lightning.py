"""Lightning's DDP strategy, with gradkv in place of DistributedDataParallel.

Importing this registers the name "gradkv", for Trainer and for Fabric.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning import fabric, pytorch
from torch import nn
from torch.optim import Optimizer

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch import _frameworks

__all__ = ["GradKVStrategy"]

_OPTIONS = (
    "broadcast_buffers",
    "average_grads",
    "master_weights",
    "overlap_forward",
    "state_dtype",
    "shard_optimizer",
)
_LAUNCH = {"accelerator", "parallel_devices", "cluster_environment", "checkpoint_io"}
_LAUNCH |= {"precision_plugin", "process_group_backend", "timeout", "start_method"}


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """DDPStrategy would keep any other argument for a wrapper that is never made."""
    if unknown := sorted(kwargs.keys() - _LAUNCH - set(_OPTIONS)):
        raise Error(
            "invalid_argument",
            f"gradkv's strategy has no {', '.join(unknown)}. Drop DistributedDataParallel's "
            f"arguments. Its own are store, {', '.join(_OPTIONS)}.",
        )
    return {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}


class GradKVStrategy(pytorch.strategies.DDPStrategy):
    """For Trainer or Fabric. It has DistributedOptimizer's options, and DDPStrategy's to launch."""

    def __init__(self, store: str | Store = "auto", **kwargs: Any) -> None:
        self._options = _take_options(kwargs) | {"store": store}
        self._launch = kwargs
        super().__init__(**kwargs)

    def __getattr__(self, name: str) -> Any:
        """Fabric needs another base class, and shows itself by asking for `_precision`."""
        if name != "_precision":
            return object.__getattribute__(self, name)
        arguments = self._options | self._launch
        arguments["precision"] = arguments.pop("precision_plugin", None)
        self.__class__ = _ForFabric
        self.__dict__ = _ForFabric(**arguments).__dict__
        return self._precision

    def configure_ddp(self) -> None:
        _frameworks.resume(self.model)

    def setup_optimizers(self, trainer: pytorch.Trainer) -> None:
        super().setup_optimizers(trainer)
        _frameworks.distribute([self.model], self.optimizers, **self._options)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return _frameworks.no_sync(self.model)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """The base class would also move all of the state to this worker's device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """The state stays in the store, where the base class would fetch it to move it."""
        if self.model is not None:
            _frameworks.suspend(self.model)
        optimizers = self.optimizers
        self.optimizers: list[Optimizer] = []
        try:
            super().teardown()
        finally:
            self.optimizers = optimizers


class _BackwardSyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return _frameworks.no_sync(module) if enabled else nullcontext()


class _ForFabric(fabric.strategies.DDPStrategy):
    def __init__(self, store: str | Store = "auto", precision: Any = None, **kwargs: Any) -> None:
        self._options = _take_options(kwargs) | {"store": store}
        self._modules = _frameworks.Prepared()
        super().__init__(precision=precision, **kwargs)
        self._backward_sync_control = _BackwardSyncControl()  # Fabric has no public way to set it.

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> Any:
        self._modules.add([module])
        self._distribute(optimizers)
        return module, optimizers, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._distribute([optimizer])
        return optimizer

    def _distribute(self, optimizers: list[Optimizer]) -> None:
        _frameworks.distribute(self._modules.of(nn.Module), optimizers, **self._options)


fabric.strategies.DDPStrategy.register(GradKVStrategy)  # Or Fabric would not get as far as asking.
pytorch.strategies.StrategyRegistry.register("gradkv", GradKVStrategy, override=True)
fabric.strategies.STRATEGY_REGISTRY.register("gradkv", _ForFabric, override=True)
