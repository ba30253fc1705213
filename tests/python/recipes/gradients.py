"""Recipes about what happens to gradients between `backward` and `step`."""

import contextlib
import copy
import math
import pickle
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from recipes.book import Same, recipe, refused
from recipes.parts import (
    ON_SHARDS,
    WIDE,
    backward,
    device_type,
    gentle_sgd,
    step_with_max_grad_norm,
    steps,
    wide_net,
)
from support.torch_training import Centered, adamw, loss_of, net
from support.torch_workers import rank

LIMIT = 0.5  # Below the norm of every first step here.


def accumulate(job, no_sync, rounds=3):
    for _ in range(rounds):
        job.optimizer.zero_grad()
        for _ in range(2):
            with job.no_sync() if no_sync else contextlib.nullcontext():
                backward(job)
        backward(job)
        job.optimizer.step()


@recipe("Accumulation, `no_sync()`", cases=["plain", "no_sync"], **ON_SHARDS)
def accumulation_with_buffers(way, case):
    accumulate(way.start(Centered()), case == "no_sync")


@recipe("Accumulation, `no_sync()`", cases=["plain", "no_sync"], **WIDE, **ON_SHARDS)
def wide_accumulation(way, case):
    job = way.start(wide_net(), gentle_sgd)
    job.step()
    accumulate(job, case == "no_sync", rounds=2)
    job.step()


@recipe("Accumulation, `no_sync()`")
def ranks_accumulate_different_numbers_of_batches(way):
    job = way.start(Centered())
    for _ in range(3):
        job.optimizer.zero_grad()
        with job.no_sync():
            for _ in range(rank()):
                backward(job)
        backward(job)
        job.optimizer.step()


@recipe("Accumulation, `no_sync()`", **ON_SHARDS, cases=["scaled", "clipped"])
def an_edit_between_passes_is_kept(way, case):
    job = way.start(net())
    for _ in range(2):
        job.optimizer.zero_grad()
        for _ in range(3):
            backward(job)
            if case == "clipped":
                nn.utils.clip_grad_norm_(job.model.parameters(), LIMIT)
            else:
                job.model[0].weight.grad /= -3
        job.optimizer.step()


@recipe("Accumulation, `no_sync()`", cases=["plain", "loss inside", "checkpointed"], **ON_SHARDS)
def only_backward_is_under_no_sync(way, case):
    """DDP looks at the context in the forward pass, so it averages."""
    model = net()
    if case == "checkpointed":
        model.forward = partial(checkpoint, model.forward, use_reentrant=True)
    job = way.start(model)
    for _ in range(3):
        job.optimizer.zero_grad()
        output = job.forward(torch.randn(5, 6, requires_grad=True))
        loss = output.square().mean()
        with job.no_sync():
            (loss if case == "plain" else output.square().mean()).backward()
            way.note(nn.utils.clip_grad_norm_(job.model.parameters(), 0.1))
        job.optimizer.step()


@recipe("A pass on one rank alone, under `no_sync()`", cases=["plain", "checkpointed"], workers=2)
def an_older_graph_feeds_a_pass_under_no_sync(way, case):
    model, source = net(), nn.Linear(6, 6)
    if case == "checkpointed":
        model.forward = partial(checkpoint, model.forward, use_reentrant=True)
    job = way.start(model)
    for _ in range(2):
        job.optimizer.zero_grad()
        batch = source(torch.randn(5, 6))
        if rank() == 1:
            with job.no_sync():
                job.forward(batch).square().mean().backward()
        job.forward(source(torch.randn(5, 6))).square().mean().backward()
        job.optimizer.step()


@recipe("A pass on one rank alone, under `no_sync()`", workers=2)
def rank_0_looks_at_its_own_gradient(way):
    job = way.start(net())
    for _ in range(2):
        job.step()
        if rank() == 0:
            job.optimizer.zero_grad()
            with job.no_sync():
                backward(job)
            way.note(job.model[0].weight.grad)


@recipe(
    "Any way of zeroing `.grad`",
    cases=["kept", "model", "foreach", "data", "new", "never"],
    **ON_SHARDS,
)
def zeroing(way, case):
    job = way.start(net())
    for _ in range(3):
        backward(job)
        job.optimizer.step()
        if case == "kept":
            job.optimizer.zero_grad(set_to_none=False)
        elif case == "model":
            job.model.zero_grad()
        elif case == "foreach":
            torch._foreach_zero_([p.grad for p in job.model.parameters()])
        for parameter in job.model.parameters():
            if case == "data":
                parameter.grad.data.zero_()
            elif case == "new":
                parameter.grad = torch.zeros_like(parameter)


@recipe("Any way of zeroing `.grad`", cases=["dropped", "zeroed"], **WIDE, **ON_SHARDS)
def wide_gradients_are_thrown_away(way, case):
    job = way.start(wide_net(), gentle_sgd)
    steps(job, 2)
    for again in [True, False]:
        job.model.zero_grad()
        backward(job)
        job.model.zero_grad(set_to_none=case == "dropped")
        if again:
            backward(job)
        job.optimizer.step()


@recipe("Zeroing `.grad` if it is not finite", cases=["dropped", "zeroed"], workers=2)
def rank_1_has_a_nan(way, case):
    job = way.start(net())
    for step in range(3):
        job.optimizer.zero_grad()
        factor = float("nan") if (step, rank()) == (1, 1) else 1
        (factor * loss_of(job.forward)).backward()
        if not all(parameter.grad.isfinite().all() for parameter in job.model.parameters()):
            job.optimizer.zero_grad(set_to_none=case == "dropped")
        job.optimizer.step()


@recipe(
    "Throwing `.grad` away on one rank",
    refused("share the decision"),
    cases=["dropped", "zeroed"],
    eager=True,
)
def rank_1_throws_its_gradient_away(way, case):
    job = way.start(net())
    backward(job)
    if rank() == 1:
        job.optimizer.zero_grad(set_to_none=case == "dropped")
    job.optimizer.step()


CLIPS = {
    "2": lambda p: nn.utils.clip_grad_norm_(p, LIMIT),
    "1": lambda p: nn.utils.clip_grad_norm_(p, LIMIT, 1),
    "inf": lambda p: nn.utils.clip_grad_norm_(p, 0.1, math.inf, error_if_nonfinite=True),
    "one by one": lambda p: nn.utils.clip_grad_norm_(p, LIMIT, foreach=False),
    "each alone": lambda p: [nn.utils.clip_grad_norm_(each, 0.1) for each in p],
    "by hand": lambda p: [
        each.grad.data.div_(1 + each.grad.data.norm(2).item()).dim() for each in p
    ],
    "value": lambda p: nn.utils.clip_grad_value_(p, 0.05),
    "value, one by one": lambda p: nn.utils.clip_grad_value_(p, 0.05, foreach=False),
    "norm, then value": lambda p: (CLIPS["2"](p), nn.utils.clip_grad_value_(p, 0.02)),
}
CLIPPING = "`clip_grad_norm_`, `clip_grad_value_`, norms"


def clip(way, job, how):
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        way.note(how(list(job.model.parameters())))
        job.optimizer.step()


@recipe(CLIPPING, cases=CLIPS, **ON_SHARDS)
def clipping(way, case):
    clip(way, way.start(net(), adamw), CLIPS[case])


@recipe(CLIPPING, Same(rtol=1e-4), **WIDE, **ON_SHARDS)  # PyTorch sums the squares in float32.
def wide_clipping(way):
    clip(way, way.start(wide_net(), gentle_sgd), CLIPS["2"])


def assign_data(p):
    p.grad.data = p.grad.data.tanh()


def assign_rows(p):
    p.grad[0] = 0


def replace(p):
    p.grad = (10 * p.grad).tanh()


def through_numpy(p):
    np.negative(p.grad.numpy(), out=p.grad.numpy())


def keep_data_and_assign_it(p):
    before = p.grad.data
    p.grad.data = p.grad.data.sign()
    p.grad.add_(before)


def lend_to_another_tensor(p):
    for source in (p.grad, p.grad.data):
        other = torch.zeros_like(p)
        other.data = source
        p.grad.add_(other.clone())


def reshape_an_alias(p):
    turned = p.grad.data.t_()
    p.grad.detach().requires_grad_()
    p.grad.mul_(turned.shape[0])


EDITS = {
    "data kept, then assigned": keep_data_and_assign_it,
    "another's data =": lend_to_another_tensor,
    "an alias reshaped": reshape_an_alias,
    "data": lambda p: p.grad.data.mul_(10).tanh_(),
    "data =": assign_data,
    "[] =": assign_rows,
    "replaced": replace,
    "view": lambda p: p.grad.view(-1)[:3].zero_(),
    "out=": lambda p: torch.mul(p.grad, 2, out=p.grad),
    "decay": lambda p: p.grad.add_(p.detach(), alpha=0.1),
    "by a tensor": lambda p: torch._foreach_mul_([p.grad], [p.detach()]),
    "one bound": lambda p: p.grad.clamp_(min=-0.01),
    "value, then norm": lambda p: (nn.utils.clip_grad_value_(p, 0.02), CLIPS["1"](p)),
    "3-norm": lambda p: nn.utils.clip_grad_norm_(p, 0.01, 3),
    "numpy": through_numpy,
    "dlpack": lambda p: torch.from_dlpack(p.grad).mul_(2),
}


@recipe("Any other edit of `.grad`", cases=EDITS)
def edit_gradients(way, case):
    job = way.start(net())
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        EDITS[case](job.model[0].weight)
        job.optimizer.step()
        way.note(job.model[0].weight.grad)


@recipe("Any other edit of `.grad`", cases=["scaled", "clamped", "data", "replaced"], eager=True)
def rank_1_alone_edits(way, case):
    """Under DDP every rank must."""
    job = way.start(net())
    edit = {"scaled": lambda p: p.grad.mul_(3), "clamped": CLIPS["value"]} | EDITS
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        if rank() == 1 or way.is_ddp or job.optimizer.store.num_workers == 1:
            edit[case](job.model[0].weight)
        job.optimizer.step()


@recipe(
    "Different edits of `.grad` on different ranks",
    refused("alike on every rank"),
    cases=["scaled", "noise"],
    eager=True,
)
def ranks_edit_differently(way, case):
    job = way.start(net())
    backward(job)
    gradient = job.model[0].weight.grad
    gradient.mul_(2 + rank()) if case == "scaled" else gradient.add_(torch.randn_like(gradient))
    job.optimizer.step()


@recipe("Any other edit of `.grad`", eager=True)
def gradients_are_views_of_one_tensor(way):
    job = way.start(net())
    parameters = list(job.model.parameters())
    flat = torch.zeros(sum(map(torch.numel, parameters)))
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)
    for _ in range(3):
        flat.zero_()
        backward(job)
        way.note(flat.div_(1 + flat.norm()))
        job.optimizer.step()


READS = {
    "clone": torch.clone,
    "numpy": lambda g: g.cpu().numpy().copy(),
    "asarray": lambda g: np.asarray(g.cpu()).copy(),
    "tolist": lambda g: g.tolist(),
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "deepcopy": copy.deepcopy,
    "tensor": lambda g: torch.as_tensor(g, dtype=torch.float64).float(),
    "statistics": lambda g: [g.mean(), g.abs().max(), g.norm(dim=0), torch.cat([g, g]).std()],
    "repr": lambda g: repr(g).count("."),
}


@recipe("Reading `.grad`", eager=True)
def read_gradients(way):
    job = way.start(net())
    for read in READS.values():
        job.optimizer.zero_grad()
        for context in (job.no_sync, contextlib.nullcontext, contextlib.nullcontext):
            with context():
                backward(job)
            way.note(read(job.model[0].weight.grad))
        job.optimizer.step()
        way.note(read(job.model[2].weight.grad))


@recipe("Reading `.grad`", cases=["before clipping", "after clipping"], **WIDE)
def rank_0_alone_logs(way, case):
    job = way.start(wide_net(), gentle_sgd)
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        for moment in ("before clipping", "after clipping"):
            if rank() == 0 and moment == case:
                with torch.inference_mode():
                    way.note([parameter.grad.mean().item() for parameter in job.model.parameters()])
            if moment == "before clipping":
                nn.utils.clip_grad_norm_(job.model.parameters(), LIMIT)
        job.optimizer.step()


@recipe("Reading `.grad`", cases=["dropped", "accumulated"], eager=True)
def gradients_are_kept_for_later(way, case):
    job = way.start(net())
    kept = []
    for _ in range(3):
        if case == "dropped":
            job.optimizer.zero_grad()
        backward(job)
        kept += [job.model[0].weight.grad, job.model[0].bias.grad.data, job.model[2].bias.grad[:2]]
        job.optimizer.step()
    way.note(kept)


@recipe("`max_grad_norm=`", **ON_SHARDS)
def max_grad_norm(way):
    job = way.start(net(), lambda p: adamw([{"params": p[:1]}, {"params": p[1:]}]), max_grad_norm=1)
    for limit in [LIMIT, 100, 0.01, float("inf")]:
        job.optimizer.max_grad_norm = limit
        job.optimizer.zero_grad()
        backward(job)
        backward(job)
        step_with_max_grad_norm(way, job, limit)


@recipe("`max_grad_norm=`", Same(rtol=1e-4), **WIDE)  # PyTorch sums the squares in float32.
def wide_max_grad_norm(way):
    job = way.start(wide_net(), gentle_sgd, max_grad_norm=LIMIT)
    for passes in [1, 1, 2]:
        job.optimizer.zero_grad()
        for _ in range(passes):
            backward(job)
        step_with_max_grad_norm(way, job, LIMIT)


@recipe("`GradScaler`", cases=["plain", "clipped", "max_grad_norm"], **ON_SHARDS)
def rank_0_overflows(way, case):
    job = way.start(net(), max_grad_norm=LIMIT if case == "max_grad_norm" else None)
    scaler = torch.amp.GradScaler(device_type(), growth_interval=2)
    for step in range(5):
        job.optimizer.zero_grad()
        factor = float("inf") if (step, rank()) == (1, 0) else 1
        scaler.scale(factor * loss_of(job.forward)).backward()
        if case == "clipped" or (case == "max_grad_norm" and way.is_ddp):
            scaler.unscale_(job.optimizer)
            nn.utils.clip_grad_norm_(job.model.parameters(), LIMIT)
        scaler.step(job.optimizer)
        scaler.update()
        way.note(scaler.get_scale())


@recipe("Tensor hooks, gradient penalties")
def tensor_hook(way):
    job = way.start(net())
    job.model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    steps(job, 3)


@recipe("Tensor hooks, gradient penalties", **WIDE, eager=True)
def wide_post_accumulate_hook_edits(way):
    def squash(parameter):
        parameter.grad.data.mul_(100).tanh_()

    job = way.start(wide_net(), gentle_sgd)
    for parameter in job.model[2].parameters():
        parameter.register_post_accumulate_grad_hook(squash)
    steps(job, 3)


@recipe("Tensor hooks, gradient penalties")
def gradient_penalty(way):
    job = way.start(net())
    for _ in range(3):
        job.optimizer.zero_grad()
        batch = torch.randn(5, 6, requires_grad=True)
        score = job.forward(batch).mean()
        (slope,) = torch.autograd.grad(score, batch, create_graph=True)
        (score + 10 * slope.square().sum()).backward()
        job.optimizer.step()
