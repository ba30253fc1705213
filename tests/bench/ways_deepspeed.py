"""A training step under DeepSpeed's ZeRO-2, in processes of its own."""

import os

import deepspeed
import ways_torch
from ways_training import MAX_NORM, Training


def join(rank, workers, folder):
    barrier = ways_torch.join(rank, workers, folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers))
    deepspeed.init_distributed("gloo")
    return barrier


class Zero2(Training):
    def __init__(self, task, optimizer, bucket_values, **options):
        super().__init__(task)
        buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], bucket_values)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": MAX_NORM,
            "zero_optimization": {"stage": 2, **buckets, **options},
        }
        self._engine, *_ = deepspeed.initialize(
            model=self.model, optimizer=self.make_optimizer(optimizer), config=config
        )

    def backward(self):
        self._engine.backward(self._engine(self.batch))

    def update(self):
        self._engine.step()

    def close(self):
        self._engine.destroy()
