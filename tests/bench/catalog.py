"""The works that are timed, the ways of doing each, and the settings that are tried."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import runtimes

from support import shapes

RULES = ("RMSprop", "SGD", "AdamW")


@dataclass(frozen=True)
class Entry:
    """A way, as the driver knows it."""

    name: str
    title: str
    role: str  # "gradkv", "peer", "floor", or "part" for what does only some of the work.
    maker: str  # The module and function that build it in a worker.
    copies: tuple  # Of the model that it needs at most: so many, and so many for each state.
    knobs: dict = field(default_factory=dict)  # Ways share a knob's trial, but for `optimizer`.
    start: Callable = runtimes.start_torch
    start_knob: str = ""  # The knob that `start` takes. The maker takes the others.
    own_processes: bool = False
    first_rule_only: bool = False
    beside: str = ""  # The way before it, whose group it must share.


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    sizes: list
    entries: list  # The first is gradkv's, which is in every group.
    rules: tuple = RULES
    workers: int = 2
    steps: int = 1  # In a turn, whose time is their median.
    batched: int = 1  # The steps that a way times as one.
    turns: int = 0  # Of every way. By default a slow one sits rounds out.
    model: str = ""  # Whose training step it is.
    tried_on: str = ""  # A cheaper work, whose settings this one takes.
    note: str = ""


OPTIMIZER = {"optimizer": ["fused", "for-loop", "foreach"]}
GLOO = {"exchange": ["flat, whole", "flat, 25 MiB", "flat, 4 MiB", "DDP"]}
MPI = {"piece": ["4 MiB", "1 MiB", "256 KiB", "whole"], "single_copy": ["cma", "none"]}
IN_MPI = {"start": runtimes.start_mpi, "start_knob": "single_copy"}

GRADKV = Entry("gradkv", "gradkv, the store's memory", "gradkv", "ways_gradkv.shared", (3, 1))
TORCH = Entry("gloo", "gloo + torch.optim", "peer", "ways_torch.gloo", (6, 2), GLOO | OPTIMIZER)
ON_ONE_HOST = [
    GRADKV,
    Entry(
        "bare", "bare loop", "floor", "ways_floor.BareLoop", (3, 1), {"prefetch": [512, 0, 2048]}
    ),
    TORCH,
    Entry("ordinary", "gradkv, ordinary tensors", "gradkv", "ways_gradkv.ordinary", (7, 1)),
    Entry("optimizer", "gradkv, DistributedOptimizer", "gradkv", "ways_gradkv.Optimizer", (5, 1)),
    Entry(
        "mpi",
        "Open MPI + torch.optim",
        "peer",
        "ways_mpi.with_optimizer",
        (6, 2),
        MPI | OPTIMIZER,
        **IN_MPI,
    ),
    Entry(
        "mpi-alone",
        "Open MPI, no update",
        "part",
        "ways_mpi.Alone",
        (3, 0),
        MPI,
        first_rule_only=True,
        **IN_MPI,
    ),
    Entry(
        "zero",
        "gloo + ZeroRedundancyOptimizer",
        "peer",
        "ways_torch.zero",
        (7, 1),
        GLOO | OPTIMIZER | {"parameters_as_bucket_view": [True, False]},
    ),
    Entry(
        "mxnet-local",
        "MXNet local",
        "peer",
        "ways_mxnet.Store",
        (8, 1),
        {"engine": ["threads in an operator", "operators side by side", "naive"]},
        start=runtimes.start_mxnet_local,
        start_knob="engine",
        own_processes=True,
    ),
    Entry(
        "mxnet-dist",
        "MXNet dist_sync",
        "peer",
        "ways_mxnet.Store",
        (10, 1),
        {"servers": [2, 1]},
        start=runtimes.start_mxnet_dist,
        start_knob="servers",
        own_processes=True,
    ),
]
OVER_TCP = [
    Entry(
        "distributed",
        "gradkv, one server",
        "gradkv",
        "ways_gradkv.Served",
        (8, 1),
        first_rule_only=True,
    ),
    Entry(
        "tcp",
        "plain TCP, no update",
        "floor",
        "ways_floor.Tcp",
        (6, 0),
        {"overlapped": [True, False]},
        first_rule_only=True,
        beside="distributed",
    ),
]
DDP_KNOBS = {
    "gradient_as_bucket_view": [True, False],
    "bucket_cap_mb": [25, 1, 128],
    "set_to_none": [True, False],
}
FSDP2_KNOBS = {"reshard_after_forward": [False, True], "units": ["blocks", "model"]}
DEEPSPEED_KNOBS = {
    "bucket_values": [5_000_000, 50_000_000],
    "reduce_scatter": [True, False],
    "contiguous_gradients": [True, False],
}
FUSED = {"optimizer": ["fused", "for-loop"]}
TRAINING = [
    Entry("gradkv", "gradkv", "gradkv", "ways_training.Gradkv", (3, 1)),
    Entry("alone", "forward and backward alone", "floor", "ways_training.Alone", (5, 0)),
    Entry("gloo", "DDP", "peer", "ways_training.Ddp", (6, 2), DDP_KNOBS | FUSED),
    Entry(
        "zero",
        "DDP + ZeroRedundancyOptimizer",
        "peer",
        "ways_training.Zero",
        (6, 1),
        DDP_KNOBS | FUSED,
    ),
    Entry("fsdp2", "FSDP2", "peer", "ways_training.Fsdp2", (6, 1), FSDP2_KNOBS | FUSED),
    Entry(
        "deepspeed",
        "DeepSpeed ZeRO-2",
        "peer",
        "ways_deepspeed.Zero2",
        (7, 1),
        DEEPSPEED_KNOBS | FUSED,
        start=runtimes.start_deepspeed,
    ),
]
HAND_OVER = Entry("hand-over", "autograd's hand-over alone", "floor", "ways_torch.HandOver", (4, 0))
TABLES = [
    Entry("gradkv", "gradkv.torch.Embedding", "gradkv", "ways_embedding.Gradkv", (1, 1)),
    Entry("gloo", "DDP, nn.Embedding(sparse=True)", "peer", "ways_embedding.ddp", (2, 2)),
    Entry("tenth", "gradkv, a tenth of the rows", "part", "ways_embedding.tenth", (0.1, 0.1)),
]


ON_ONE_KEY = [e for e in ON_ONE_HOST if e.name not in ("optimizer", "mpi-alone")]
DENSE = Work(
    "step",
    "A training step of six Linear(2048, 2048), batch 8",
    [2048 * 2048] * 6,
    TRAINING,
    ("AdamW",),
    turns=15,
    model="dense",
)
GPT2 = replace(
    DENSE,
    name="gpt2-step",
    title="A training step of GPT-2, 32 tokens",
    sizes=shapes.gpt2_sizes(),
    turns=7,
    model="gpt2",
)


def on_four(work, *ways):
    """For its memory: four workers on two cores say little about time."""
    entries = [entry for entry in work.entries if entry.name in ways]
    name, title = f"{work.name}-4", f"{work.title}, four workers"
    return replace(
        work, name=name, title=title, entries=entries, workers=4, turns=2, tried_on=work.name
    )


WORKS = [
    DENSE,
    GPT2,
    on_four(DENSE, "gradkv", "gloo", "zero", "fsdp2", "deepspeed"),
    on_four(GPT2, "gradkv", "fsdp2"),
    Work("resnet50", "ResNet-50", shapes.resnet50_sizes(), ON_ONE_HOST + OVER_TCP),
    Work("gpt2", "GPT-2", shapes.gpt2_sizes(), ON_ONE_HOST, tried_on="resnet50"),
    Work(
        "tiny",
        "2,000 tiny keys",
        [64] * 2000,
        [*ON_ONE_HOST, HAND_OVER],
        ("SGD", "RMSprop"),
        steps=3,
    ),
    Work("huge", "One 1 GiB key", [2**28], ON_ONE_KEY, ("SGD",), tried_on="resnet50"),
    Work(
        "embedding",
        "A table of 5,000,000 rows of 64, 8,192 looked up by each worker",
        [5_000_000 * shapes.TABLE_WIDTH],
        TABLES,
        ("Adagrad",),
        batched=shapes.TABLE_STEPS,
        note="ZeroRedundancyOptimizer and Open MPI's all-reduce take only dense gradients. "
        "MXNet's row_sparse keys are not measured.",
    ),
    Work(
        "crowded",
        "ResNet-50, four workers on two cores",
        shapes.resnet50_sizes(),
        [GRADKV, TORCH],
        ("RMSprop",),
        workers=4,
        tried_on="resnet50",
    ),
]


def scaled(work, scale):
    return replace(work, sizes=[max(64, int(size * scale)) for size in work.sizes])


def states(rule):
    return 2 if rule == "AdamW" else 1


def choices(entry, knob, rule):
    """torch has no fused RMSprop."""
    return [each for each in entry.knobs[knob] if (each, rule) != ("fused", "RMSprop")]
