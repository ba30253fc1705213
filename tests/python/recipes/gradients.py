"""Recipes about what happens to gradients between `backward` and `step`."""

import contextlib

import torch
from torch import nn
from torch_support import Centered, adamw, loss_of, net, rank

from recipes.book import SAME, Same, recipe, refused
from recipes.parts import WIDE, backward, gentle_sgd, step_with_max_grad_norm, steps, wide_net

NEEDS_THE_AVERAGE = {"default": refused("max_grad_norm=", "average_grads=True"), "averaged": SAME}
LIMIT = 0.5  # Below the norm of every first step here.


def accumulate(job, no_sync, rounds=3):
    for _ in range(rounds):
        job.optimizer.zero_grad()
        for _ in range(2):
            with job.no_sync() if no_sync else contextlib.nullcontext():
                backward(job)
        backward(job)
        job.optimizer.step()


@recipe("Accumulation, `no_sync()`", cases=["plain", "no_sync"])
def accumulation_with_buffers(way, case):
    accumulate(way.start(Centered()), case == "no_sync")


@recipe("Accumulation, `no_sync()`", cases=["plain", "no_sync"], **WIDE)
def wide_accumulation(way, case):
    job = way.start(wide_net(), gentle_sgd)
    job.step()  # So that a guess at the number of passes would be wrong, twice.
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


@recipe("Any way of zeroing `.grad`", cases=["kept", "model", "foreach", "data", "new", "never"])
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


@recipe("Any way of zeroing `.grad`", cases=["dropped", "zeroed"], **WIDE)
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


@recipe(
    "Zeroing `.grad` if it is not finite",
    default=refused("share the decision", "average_grads=True"),
    cases=["dropped", "zeroed"],
    workers=2,
)
def rank_1_has_a_nan(way, case):
    job = way.start(net())
    for step in range(3):
        job.optimizer.zero_grad()
        factor = float("nan") if (step, rank()) == (1, 1) else 1
        (factor * loss_of(job.forward)).backward()
        if not all(parameter.grad.isfinite().all() for parameter in job.model.parameters()):
            job.optimizer.zero_grad(set_to_none=case == "dropped")
        job.optimizer.step()


def clip(way, job, count=3):
    for _ in range(count):
        job.optimizer.zero_grad()
        backward(job)
        way.note(nn.utils.clip_grad_norm_(job.model.parameters(), LIMIT).item())
        job.optimizer.step()


@recipe("`clip_grad_norm_`, other edits of `.grad`", **NEEDS_THE_AVERAGE)
def clip_grad_norm(way):
    clip(way, way.start(net(), adamw))


@recipe("`clip_grad_norm_`, other edits of `.grad`", **NEEDS_THE_AVERAGE, **WIDE)
def wide_clip_grad_norm(way):
    clip(way, way.start(wide_net(), gentle_sgd))


@recipe(
    "`clip_grad_norm_`, other edits of `.grad`",
    **NEEDS_THE_AVERAGE,
    cases=["clip_grad_value_", "data", "replaced", "closure"],
)
def edit_gradients(way, case):
    job = way.start(net())

    def compute():
        job.optimizer.zero_grad()
        with job.no_sync():
            backward(job)
        backward(job)
        weight = job.model[0].weight
        if case == "data":
            weight.grad.data.mul_(10).tanh_()
        elif case == "replaced":
            weight.grad = (10 * weight.grad).tanh()
        else:
            nn.utils.clip_grad_value_(job.model.parameters(), 0.05)

    for _ in range(3):
        job.optimizer.step(compute if case == "closure" else compute())


@recipe("Reading the average from `.grad`", default=None)
def read_gradients(way):
    job = way.start(net())
    for _ in range(2):
        job.optimizer.zero_grad()
        for context in (job.no_sync, contextlib.nullcontext, contextlib.nullcontext):
            with context():
                backward(job)
            way.note([parameter.grad.clone() for parameter in job.model.parameters()])
        job.optimizer.step()
        way.note([parameter.grad.clone() for parameter in job.model.parameters()])


@recipe("`max_grad_norm=`")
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


@recipe("`GradScaler`", **NEEDS_THE_AVERAGE, cases=["plain", "clipped", "max_grad_norm"])
def rank_0_overflows(way, case):
    job = way.start(net(), max_grad_norm=LIMIT if case == "max_grad_norm" else None)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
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


@recipe("Editing `.grad` in a post-accumulate hook", **NEEDS_THE_AVERAGE, **WIDE)
def wide_hook_edits_through_data(way):
    def halve(parameter):
        parameter.grad.data.mul_(0.5)

    job = way.start(wide_net(), gentle_sgd)
    job.model[2][0].weight.register_post_accumulate_grad_hook(halve)
    steps(job, 2)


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
