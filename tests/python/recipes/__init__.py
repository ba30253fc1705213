"""Training scripts that run unchanged under DistributedDataParallel and under gradkv."""

from recipes import assigned, checkpoints, gradients, jobs, models, optimizers  # noqa: F401 (They register.)
from recipes.book import RECIPES

__all__ = ["RECIPES"]
