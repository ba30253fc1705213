"""The models whose training steps are timed. Each returns its loss on this rank's one batch."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

DENSE_BATCH = 8
TOKENS = 32
HEAD = 64


def make(name, sizes):
    """The model and its batch. Its `blocks` are the units that FSDP2 may shard."""
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(dist.get_rank())
    if name == "dense":
        width = math.isqrt(sizes[0])
        return Dense(len(sizes), width), torch.randn(2, DENSE_BATCH, width, generator=data)
    width = sizes[2] // HEAD * HEAD
    words, context = (max(TOKENS, size // width) for size in sizes[:2])
    return Gpt2(words, context, width), torch.randint(words, (2, TOKENS), generator=data)


class Dense(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def forward(self, batch):
        return functional.mse_loss(self.blocks(batch[0]), batch[1])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attend(x).view(1, len(x), 3, -1, HEAD).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(mixed[0].transpose(0, 1).flatten(1))
        return x + self.feed(x)


class Gpt2(nn.Module):
    def __init__(self, words, context, width):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(words, width))
        self.places = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(12)))
        self.norm = nn.LayerNorm(width)

    def forward(self, batch):
        x = self.blocks(functional.embedding(batch[0], self.words) + self.places[:TOKENS])
        return functional.cross_entropy(functional.linear(self.norm(x), self.words), batch[1])
