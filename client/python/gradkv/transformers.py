"""Hugging Face's Trainer, with gradkv in place of DistributedDataParallel."""

from typing import Any

import transformers

from gradkv._errors import Error
from gradkv._store import Store
from gradkv.accelerate import Accelerator
from gradkv.torch import _frameworks

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """For another subclass, list both: `class Mine(gradkv.transformers.Trainer, SFTTrainer)`."""

    def __init__(self, *args: Any, store: str | Store = "auto", **kwargs: Any) -> None:
        self._gradkv_store = store
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.n_gpu > 1:
            raise Error(
                "invalid_argument",
                f"Trainer would drive {self.args.n_gpu} GPUs from this process, with DataParallel. "
                "Start one worker for each GPU, as torchrun does.",
            )
        self.accelerator.__class__ = Accelerator  # Trainer has no way to name that class.
        self.accelerator._use(self._gradkv_store)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        _frameworks.resume(self.model)
        try:
            return super().train(*args, **kwargs)
        finally:
            _frameworks.suspend(self.model)
