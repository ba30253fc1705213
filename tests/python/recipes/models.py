"""Recipes about the model: its parameters, its buffers, and edits to them."""

import copy
import functools
import mmap
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from recipes.book import Same, recipe, refused
from recipes.parts import (
    ON_SHARDS,
    WIDE,
    WIDTH,
    backward,
    device_type,
    gentle_sgd,
    step_with_max_grad_norm,
    steps,
    wide_layer,
    wide_net,
)
from support.torch_training import Centered, Heads, adamw, bits, loss_of, net, normalized_net
from support.torch_workers import rank

UNUSED = {"find_unused_parameters": True}
CLOSE = Same("close to DDP", rtol=2**-7, atol=2**-7)  # The last place of a bfloat16.


@recipe("Autocast", Same(atol=1e-3))  # A weight's last place may tip a rounding to bfloat16.
def autocast(way):
    job = way.start(net())
    for _ in range(3):
        job.optimizer.zero_grad()
        with torch.autocast(device_type(), torch.bfloat16):
            loss = loss_of(job.forward)
        loss.backward()
        job.optimizer.step()


@recipe("16-bit parameters, `master_weights=`", CLOSE, cases=["bfloat16", "float16"], state=False)
def sixteen_bits(way, case):
    dtype = getattr(torch, case)
    job = way.start(net().to(dtype))
    for _ in range(3):
        job.optimizer.zero_grad()
        loss_of(lambda x: job.forward(x.to(dtype))).backward()
        job.optimizer.step()


@recipe("16-bit parameters, `master_weights=`", CLOSE, state=False)
def master_weights(way):
    """Each update is under half of a weight's last place, so only a master copy lets it move."""
    model = nn.Linear(6, 3, bias=False, dtype=torch.bfloat16)
    nn.init.constant_(model.weight, 1.5)
    adam = functools.partial(torch.optim.Adam, lr=0.0035)
    job = way.start(model, adam, master_weights=True)
    master = model.weight.detach().float()
    by_hand = adam([master])
    for _ in range(16):
        model.zero_grad()
        job.forward(torch.rand(5, 6).bfloat16()).mean().backward()
        if way.is_ddp:
            master.grad = model.weight.grad.float()
            by_hand.step()
            model.weight.detach().copy_(master)
        else:
            job.optimizer.step()
    assert model.weight.max() < 1.46


@recipe("Tied weights")
def tied_weights(way):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    steps(way.start(model), 3)


@recipe("Parameters that overlap in memory", cases=["overlap", "listed twice"])
def aliased_parameters(way, case):
    model = net()
    if case == "overlap":
        model[2].bias = nn.Parameter(model[0].bias.data[2:5])
    # On a GPU the foreach kernels would race with each other.
    rule = functools.partial(
        torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.05, foreach=False
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*duplicate parameters")
        steps(way.start(model, lambda p: rule(p + p[:1] * (case != "overlap"))), 3)


@recipe("float64 and complex parameters", cases=["float64", "complex64", "complex128"], eager=True)
def wide_dtypes(way, case):
    model = net()
    model.gain = nn.Parameter(torch.randn(3, 2, dtype=getattr(torch, case)).t())
    model.register_forward_hook(lambda m, _, out: (out * m.gain.sum(0)).abs().float())
    job = way.start(model, adamw)
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        job.optimizer.step()


@recipe("What DDP is told to ignore", workers=2)
def each_rank_has_its_own_expert(way):
    model = Centered()
    ignored = ["net.3.weight", "net.3.bias", "center"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    job = way.start(model, adamw)
    steps(job, 2)
    job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict()))
    steps(job, 2)


def train_heads(way, job, limit=None):
    for head in [rank(), 0, 1 + rank() % 2, 0]:  # Nobody uses the last head.
        job.optimizer.zero_grad()
        loss_of(functools.partial(job.forward, head=head)).backward()
        if limit:
            step_with_max_grad_norm(way, job, limit)
        else:
            job.optimizer.step()


@recipe("Unused parameters", cases=["plain", "max_grad_norm"], **ON_SHARDS)
def unused_parameters(way, case):
    limit = 0.5 if case == "max_grad_norm" else None
    train_heads(way, way.start(Heads(), adamw, ddp=UNUSED, max_grad_norm=limit), limit)


@recipe("Unused parameters", cases=["zeroed", "kept"], eager=True)
def unused_parameters_keep_their_gradients(way, case):
    job = way.start(Heads(), ddp=UNUSED)
    for head in [rank(), 0, 1 + rank() % 2, 0]:
        if case == "zeroed":
            job.optimizer.zero_grad(set_to_none=False)
        loss_of(functools.partial(job.forward, head=head)).backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 0.5)
        job.optimizer.step()


@recipe("Unused parameters", **WIDE)
def wide_unused_parameters(way):
    model = Heads()
    model.trunk = nn.Linear(6, WIDTH)
    model.heads = nn.ModuleList(
        nn.Sequential(wide_layer() if head < 2 else nn.Identity(), nn.Linear(WIDTH, 3))
        for head in range(4)
    )
    train_heads(way, way.start(model, gentle_sgd, ddp=UNUSED))


@recipe("Frozen parameters")
def frozen_parameters(way):
    model = net()
    model[0].requires_grad_(False)
    model.table = nn.Parameter(torch.randn(10, dtype=torch.float64), requires_grad=False)
    model.counts = nn.Parameter(torch.randint(9, [3]), requires_grad=False)
    steps(way.start(model, adamw), 3)


@recipe("Frozen parameters")
def unfrozen_and_frozen_again(way):
    """DDP averages only what was trainable when it was made, so under it all is at first."""
    model = net()
    model[0].requires_grad_(way.is_ddp)
    job = way.start(model, adamw, ddp=UNUSED)
    for trainable in [False, True, True, False, True]:
        model[0].requires_grad_(trainable)
        job.step()


@recipe("BatchNorm, other buffers", cases=["broadcast", "each rank's own"])
def buffers(way, case):
    steps(way.start(Centered(), broadcast_buffers=case == "broadcast"), 4)


@recipe("BatchNorm, other buffers")
def one_rank_evaluates_alone(way):
    job = way.start(Centered())
    for _ in range(3):
        job.step()
        if rank() == 0:
            way.note(job.model.eval()(torch.ones(2, 6)).detach())
            job.model.train()


@recipe("BatchNorm, other buffers", workers=2)
def a_buffer_changes_before_the_step(way):
    job = way.start(Centered())
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        job.model.center.data.add_(torch.randn(6))
        job.optimizer.step()


@recipe("A forward pass on one rank", process_group=True)
def rank_0_samples_in_training_mode(way):
    job = way.start(normalized_net())
    for _ in range(2):
        job.step()
        if rank() == 0:
            job.model(torch.randn(2, 6))
        dist.barrier()
    job.step()


class Ramp(nn.Module):
    """Keeps a table that it makes longer when a batch needs that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ramp", None, persistent=False)

    def forward(self, x):
        if self.ramp is None or len(self.ramp) < len(x):
            self.ramp = torch.arange(len(x))[:, None] / 10
        return x + self.ramp[: len(x)]


@recipe("Buffers that change shape")
def a_cache_grows_differently_on_each_rank(way):
    job = way.start(nn.Sequential(Ramp(), net()))
    for step in range(3):
        job.step((2 + step * rank(), 6))


@recipe("`SyncBatchNorm` without a process group", refused("init_process_group"))
def sync_batch_norm(way):
    way.start(nn.SyncBatchNorm.convert_sync_batchnorm(normalized_net()))


class Checkpointed(nn.Sequential):
    """Each layer after the first is a segment."""

    def __init__(self, layers, reentrant):
        super().__init__(*layers)
        self.reentrant = reentrant

    def forward(self, x):
        first, *others = self
        x = first(x)
        for layer in others:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@recipe("Activation checkpointing", cases=["plain", "reentrant"])
def checkpointing(way, case):
    steps(way.start(Checkpointed(net(), case == "reentrant")), 3)


@recipe("Activation checkpointing", **WIDE, **ON_SHARDS)
def wide_reentrant_segments_share_a_weight(way):
    """Its gradient is accumulated twice in one pass."""
    first, shared, other, last = wide_net()
    model = Checkpointed([first, shared, other, shared, last], reentrant=True)
    steps(way.start(model, gentle_sgd, ddp={"static_graph": True}), 3)


@recipe("`channels_last`, other strides", cases=["at first", "later", "on rank 0"], eager=True)
def channels_last(way, case):
    """DDP wants one layout from the start and on all ranks, and the layout changes no value."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, (1, 2)))
    if case == "at first" or (case == "on rank 0" and rank() == 0 and not way.is_ddp):
        model.to(memory_format=torch.channels_last)
    job = way.start(model)
    for step in range(4):
        if case == "later" and step == 2 and not way.is_ddp:
            model.to(memory_format=torch.channels_last)
        job.step((2, 3, 5, 5))
    if rank() == 0 and not way.is_ddp:
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(()))
        self.weight = nn.Parameter(torch.randn(3, 6).t())
        self.bias = nn.Parameter(torch.randn(6)[::2])

    def forward(self, x):
        return (x @ self.weight).tanh() * self.scale + self.bias


@recipe("`channels_last`, other strides")
def scalar_transposed_and_strided_parameters(way):
    steps(way.start(Odd()), 3)


@recipe("Weights from `from_pretrained`", cases=["aligned", "misaligned"])
def mapped_from_a_file(way, case):
    """Transformers leaves them in a private mapping of the file, wherever its header ends."""
    model = Centered()
    for tensor in model.state_dict(keep_vars=True).values():
        offset = int(case == "misaligned")
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(offset) + bits([tensor])[0])
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        tensor.data = torch.frombuffer(memory, dtype=tensor.dtype, offset=offset).view(tensor.shape)
    steps(way.start(model), 2)


@recipe("`torch.compile`", cases=["before wrapping", "after wrapping"], workers=2)
def compiled(way, case):
    compile_ = functools.partial(torch.compile, backend="aot_eager")
    if case == "before wrapping":
        job = way.start(compile_(normalized_net()))
    else:
        job = way.start(normalized_net())
        job.forward = compile_(job.forward)
    steps(job, 3)


@recipe("`torch.compile`", workers=2)
def a_whole_step_compiled(way):
    job = way.start(net())

    @torch.compile(backend="eager")
    def step(inputs):
        job.optimizer.zero_grad()
        job.forward(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
        job.optimizer.step()

    for _ in range(3):
        step(torch.randn(5, 6))


@recipe(
    "Weights edited alike on every rank",
    cases=["clamp_", "data", "new memory", "load_state_dict", "before step", "swap on rank 0"],
)
def edited_weights(way, case):
    job = way.start(net())
    weight = job.model[0].weight
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        if case == "before step":
            weight.data.mul_(0.5)
        job.optimizer.step()
        saved = copy.deepcopy(job.model.state_dict())
        halved = {name: value / 2 for name, value in saved.items()}
        if case == "clamp_":
            weight.detach().clamp_(-0.1, 0.1)
        elif case == "data":
            weight.data.mul_(0.5)
        elif case == "new memory":
            weight.data = weight.data * 0.5
        elif case == "load_state_dict":
            job.model.load_state_dict(halved)
        elif case == "swap on rank 0" and rank() == 0:
            job.model.load_state_dict(halved)
            job.model.load_state_dict(saved)


@recipe("Weights edited alike on every rank", **WIDE)
def wide_weights_edited_after_their_gradients_have_left(way):
    job = way.start(wide_net(), gentle_sgd)
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        for parameter in job.model.parameters():
            parameter.data.mul_(0.9)
        job.optimizer.step()


@recipe("Weights edited on one rank", refused("sync_weights()"))
def edited_on_one_rank(way):
    job = way.start(net())
    job.step()
    if rank() == 1:
        nn.init.zeros_(job.model[2].bias)
    job.step()


@recipe("`sync_weights()`")
def loaded_on_rank_0(way):
    job = way.start(Centered())
    for _ in range(2):
        job.step()
        if rank() == 0:
            job.model.load_state_dict(Centered().state_dict())
        if way.is_ddp:
            for tensor in job.model.state_dict().values():
                dist.broadcast(tensor, 0)
        else:
            job.optimizer.sync_weights()
    job.step()


@recipe("Converting the model after wrapping", refused("before wrapping"))
def converted_after_wrapping(way):
    job = way.start(net())
    job.step()
    job.model.bfloat16().zero_grad()
    loss_of(lambda x: job.forward(x.bfloat16())).backward()
    job.optimizer.step()


@recipe("`load_state_dict(assign=True)`", refused("without assign=True"))
def assigned_after_wrapping(way):
    job = way.start(net())
    job.step()
    job.model.load_state_dict(copy.deepcopy(job.model.state_dict()), assign=True)
    job.step()


@recipe("`nn.Embedding(max_norm=)`", refused("renorm_"))
def max_norm(way):
    way.start(nn.Embedding(4, 2, max_norm=1))


SPARSE_OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.5),
    "SGD with momentum": functools.partial(torch.optim.SGD, lr=0.5, momentum=0.9),
    "Adagrad": functools.partial(torch.optim.Adagrad, lr=0.1, eps=1e-3, lr_decay=0.1),
}


def train_rows(job):
    """Ids repeat within a rank and between ranks, and some rows are never looked up."""
    for _ in range(4):
        job.optimizer.zero_grad()
        (job.forward(torch.randint(12, (2, 4))) - 1).square().mean().backward()
        job.optimizer.step()


@recipe("`sparse=True` with SGD, Adagrad, SparseAdam", cases=SPARSE_OPTIMIZERS)
def sparse_embedding(way, case):
    model = nn.Sequential(nn.Embedding(16, 6, padding_idx=0, sparse=True), net())
    train_rows(way.start(model, SPARSE_OPTIMIZERS[case]))


@recipe("`sparse=True` with SGD, Adagrad, SparseAdam")
def sparse_embedding_bag(way):
    train_rows(way.start(nn.EmbeddingBag(16, 3, sparse=True), SPARSE_OPTIMIZERS["Adagrad"]))


@recipe("`sparse=True` with SGD, Adagrad, SparseAdam")
def sparse_adam(way):
    make_optimizer = functools.partial(torch.optim.SparseAdam, lr=0.05, eps=1e-3)
    train_rows(way.start(nn.Embedding(16, 3, sparse=True), make_optimizer))


@recipe(
    "`sparse=True` with RMSprop, Adam, AdamW",
    refused("sparse=False", "gradkv.torch.Embedding"),
    cases=["RMSprop", "Adam", "AdamW"],
)
def sparse_embedding_is_refused(way, case):
    train_rows(way.start(nn.Embedding(16, 3, sparse=True), getattr(torch.optim, case)))
