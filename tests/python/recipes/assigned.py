"""Recipes for optimizers whose parameters are assigned to one rank each."""

import torch
from torch import nn

from recipes.book import Same, recipe
from recipes.checkpoints import RESIZED, resume, through_a_file
from recipes.parts import backward, nadam, steps
from support.torch_training import Heads, adamw, loss_of, net
from support.torch_workers import rank, world_size

ROW = "Muon, Adafactor, NAdam and the like"
OPTIONS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adamax": {"eps": 1e-3},
    "ASGD": {},
    "NAdam": {"eps": 1e-3, "foreach": True},
    "RAdam": {"eps": 1e-3},
    "Rprop": {},
}


@recipe(ROW, cases=OPTIONS)
def each_class(way, case):
    job = way.start(net(), lambda p: getattr(torch.optim, case)(p, **OPTIONS[case]))
    scheduler = torch.optim.lr_scheduler.StepLR(job.inner, 2)
    for _ in range(3):
        job.step()
        scheduler.step()


# Its products are in bfloat16, so a last bit of the clipped gradient may flip one of theirs.
@recipe(ROW, Same(rtol=1e-5, atol=3e-4), eager=True)
def muon_beside_adamw_with_one_clipping(way):
    model = net()
    matrices = way.start(model, lambda p: torch.optim.Muon(p[::2], 0.01))
    rest = way.add_optimizer(matrices, adamw(list(model.parameters())[1::2]))
    for _ in range(3):
        model.zero_grad()
        backward(matrices)
        way.note(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        matrices.inner.step()
        rest.optimizer.step()


@recipe(ROW)
def assigned_beside_unused_frozen_and_float64_parameters(way):
    model = Heads()
    model.heads[2].requires_grad_(False)
    model.heads[3].double().register_forward_pre_hook(lambda _, given: given[0].double())
    job = way.start(model, nadam, ddp={"find_unused_parameters": True})
    for step in range(4):
        job.optimizer.zero_grad()
        loss_of(lambda x, step=step: job.forward(x, [0, 3, rank() % 2, 3][step])).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        job.optimizer.step()


@recipe(ROW)
def assigned_weights_in_channels_last_are_edited(way):
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    job = way.start(model, nadam)
    for _ in range(3):
        job.step((1, 2, 3, 3))
        model.weight.data.clamp_(-0.2, 0.2)


@recipe(ROW, cases=["all", "last", "kept"])
def assigned_state_is_live(way, case):
    job = way.start(net(), nadam)
    steps(job, 1)
    state = job.optimizer.state[job.model[0].weight]
    mean, count = state["exp_avg"], state["step"]
    for _ in range(2):
        if case == "kept":
            mean[0] = 0
        elif case == "all" or way.is_ddp or rank() == world_size() - 1:
            state["exp_avg"] = state["exp_avg"] * 0.5
            state["step"] += 1
        job.step()
        way.note([mean, count] if case != "last" else None)
        if rank() == 0:
            way.note(through_a_file(job.optimizer.state_dict())["state"])


@recipe(ROW, legs=RESIZED)
def assigned_state_moves_to_other_sizes(way):
    steps(resume(way, net(), nadam), 2)


class Preconditioned(torch.optim.Optimizer):
    """As many from papers: it counts steps in its groups, and its state is nested and grows."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "step": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            for p in group["params"]:
                state = self.state[p]
                state.setdefault("seen", []).append((p.grad.sum(-1), p.grad > 0))
                p.sub_(p.grad * group["lr"] / group["step"] + 0.01 * state["seen"][0][1])


@recipe("`shard_optimizer=True`")
def any_class_may_be_assigned(way):
    steps(way.start(net(), Preconditioned, shard_optimizer=True), 3)
