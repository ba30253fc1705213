"""Recipes about the optimizer: its kind, its groups, its schedule, and having two."""

import warnings
from collections import defaultdict

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from recipes.book import Same, recipe, refused
from recipes.parts import (
    ON_SHARDS,
    RULES,
    WIDE,
    backward,
    gentle_sgd,
    nadam,
    same_on_every_rank,
    step_with_max_grad_norm,
    steps,
    wide_net,
)
from support.torch_training import Centered, Heads, adamw, loss_of, net, sgd
from support.torch_workers import rank, world_size


@recipe("SGD, RMSprop, Adam, AdamW, Adagrad", cases=RULES, **ON_SHARDS)
def rule(way, case):
    steps(way.start(net(), RULES[case]), 4)


class SoftSGD(torch.optim.SGD):
    """Reads and edits .grad, so it must be given the average as an ordinary tensor."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(20).tanh_()
        return super().step(closure)


@recipe("Other optimizers, and subclasses", log_lines=1)
def no_rule(way):
    job = way.start(net(), lambda p: SoftSGD(p, lr=0.02, momentum=0.5))
    scheduler = lr_scheduler.StepLR(job.optimizer, 2)
    for _ in range(4):
        job.step()
        scheduler.step()


@recipe("Other optimizers, and subclasses", cases=["assigned", "replicated"])
def no_rule_with_max_grad_norm(way, case):
    job = way.start(net(), nadam, max_grad_norm=0.5, shard_optimizer=case == "assigned")
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        step_with_max_grad_norm(way, job, 0.5)


@recipe("Other optimizers, and subclasses", Same(rtol=1e-3, atol=1e-4), log_lines=1, state=False)
def lbfgs(way):
    """Its decisions go by the loss, which must therefore be the same on every rank."""
    job = way.start(net(), lambda p: torch.optim.LBFGS(p, 0.5, 4, line_search_fn="strong_wolfe"))
    batches = same_on_every_rank(world_size(), 5, 6)

    def closure():
        job.optimizer.zero_grad()
        job.forward(batches[rank()]).square().mean().backward()
        return job.model(batches).detach().square().mean()

    way.note([job.optimizer.step(closure) for _ in range(2)])


class Averaging(torch.optim.SGD):
    """Puts a running mean of the weights in the model for evaluation."""

    share = 0.3

    def step(self, closure=None, *, weight=1):
        super().step(closure)
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("mean", p.detach().clone()).lerp_(p.data, weight * self.share)

    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p]["mean"])


@recipe("The wrapped optimizer's methods and attributes", log_lines=1)
def methods_show_through(way):
    job = way.start(net(), lambda p: Averaging(p, lr=0.1))
    job.optimizer.share *= 2
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        job.optimizer.step(weight=0.5)
    assert not hasattr(job.optimizer, "train")
    job.optimizer.eval()


@recipe("The wrapped optimizer's methods and attributes", **ON_SHARDS)
def the_script_goes_on_with_the_wrapped_optimizer(way):
    job = way.start(net(), lambda p: adamw(p[:2]))
    job.model[2].requires_grad_(way.is_ddp)
    job.inner.add_param_group({"params": job.model[2].requires_grad_().parameters()})
    scheduler = lr_scheduler.StepLR(job.inner, 1, 0.5)
    for _ in range(3):
        job.inner.zero_grad()
        backward(job)
        job.inner.step()
        scheduler.step()


@recipe("A plain optimizer on the same model", cases=["takes over", "beside it", "fused"])
def plain_optimizer(way, case):
    job = way.start(net(), adamw if case == "takes over" else lambda p: adamw(p[:2]))
    steps(job, 2)
    theirs = job.model if case == "takes over" else job.model[2]
    plain = torch.optim.Adam(theirs.parameters(), 0.02, eps=1e-3, fused=case == "fused")
    for _ in range(3):
        job.model.zero_grad()
        backward(job)
        nn.utils.clip_grad_norm_(job.model.parameters(), 0.5)
        plain.step()
        if case != "takes over":
            job.optimizer.step()


@recipe("Schedulers")
def a_rate_ends_just_below_zero(way):
    job = way.start(net(), adamw)
    scheduler = lr_scheduler.LinearLR(job.optimizer, 0.1, end_factor=0, total_iters=10)
    for _ in range(12):
        job.step()
        scheduler.step()
    job.optimizer.param_groups[0]["lr"] = -1e-21
    job.step()


@recipe("Schedulers")
def the_kind_of_decay_changes(way):
    job = way.start(net(), lambda p: torch.optim.Adam(p, 0.02, eps=1e-3, weight_decay=0.3))
    for decoupled in [False, True, True, False]:
        job.optimizer.param_groups[0]["decoupled_weight_decay"] = decoupled
        job.step()


@recipe("Schedulers", cases=["optimizer", "inner"])
def one_cycle_changes_lr_and_betas(way, case):
    job = way.start(net(), adamw)
    scheduler = lr_scheduler.OneCycleLR(getattr(job, case), 0.1, total_steps=7)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        for step in range(6):
            job.step()
            scheduler.step()
            if step == 2:  # It replaces the groups, and the schedule must go on.
                job.optimizer.load_state_dict(job.optimizer.state_dict())


@recipe("Schedulers")
def lr_is_a_tensor_changed_in_place(way):
    job = way.start(net(), lambda p: torch.optim.SGD(p, lr=torch.tensor(0.2)))
    for _ in range(3):
        job.step()
        job.optimizer.param_groups[0]["lr"].mul_(0.5)


@recipe("Schedulers")
def momentum_starts_and_pauses(way):
    job = way.start(net())
    for momentum in [0, 0.9, 0.9, 0, 0.5]:
        job.optimizer.param_groups[0].update(momentum=momentum, dampening=0.4)
        job.step()


@recipe("A schedule that differs between ranks", refused("the same metric"))
def plateau_on_a_local_loss(way):
    job = way.start(net())
    scheduler = lr_scheduler.ReduceLROnPlateau(job.optimizer, patience=0)
    for step in range(3):
        job.step()
        scheduler.step(1 if rank() == 1 else 1 / (1 + step))


@recipe("Parameter groups, `add_param_group`")
def groups_keep_their_own_options(way):
    def make_optimizer(p):
        groups = [
            {"params": p[:1], "lr": 0.3},
            {"params": []},
            {"params": p[1:3], "momentum": 0, "weight_decay": 0.1},
            {"params": p[3:], "maximize": True},
        ]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9, nesterov=True)

    steps(way.start(net(), make_optimizer), 4)


@recipe("Parameter groups, `add_param_group`", cases=["AdamW", "Adagrad"])
def a_later_group_has_its_own_step_count(way, case):
    job = way.start(net(), lambda p: RULES[case](p[:2]))
    steps(job, 3)
    job.optimizer.add_param_group({"params": job.model[2].parameters(), "lr": 0.05})
    steps(job, 3)


@recipe("Closures")
def closure_runs_once_with_gradients_on(way):
    job = way.start(net())
    losses = []

    def closure():
        job.optimizer.zero_grad()
        losses.append(loss_of(job.forward))
        losses[-1].backward()
        return losses[-1]

    for step in range(3):
        with torch.no_grad():
            assert job.optimizer.step(closure) is losses[step]
    way.note([loss.item() for loss in losses])


@recipe("Closures")
def closure_without_backward(way):
    job = way.start(net(), adamw)
    job.optimizer.step(lambda: None)
    job.step()
    job.optimizer.step(job.optimizer.zero_grad)
    job.step()


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        assert loss.requires_grad
        super().step()
        return loss


class LooksAhead(torch.optim.SGD):
    """Takes its gradient at other weights, as SAM does."""

    calls_first = False

    def step(self, closure=None):
        if closure:
            if self.calls_first:
                closure()
            self.param_groups[0]["params"][0].data.add_(0.1)
            closure()
        super().step()


def step_with_closure(job):
    def closure():
        job.optimizer.zero_grad()
        loss = loss_of(job.forward)
        loss.backward()
        return loss

    job.optimizer.step(closure)


@recipe("Closures", workers=2, log_lines=1)
def an_optimizer_with_no_rule_gets_the_closure(way):
    job = way.start(net(), lambda p: NeedsClosure(p, lr=0.1))
    for _ in range(2):
        step_with_closure(job)


@recipe("Passes at other weights, as in SAM", cases=["once", "twice"], log_lines=1)
def closure_at_other_weights(way, case):
    job = way.start(net(), lambda p: LooksAhead(p, lr=0.1))
    job.optimizer.calls_first = case == "twice"
    for _ in range(2):
        step_with_closure(job)


@recipe("Passes at other weights, as in SAM")
def two_passes_by_hand(way):
    job = way.start(net())
    parameters = list(job.model.parameters())
    for _ in range(3):
        job.optimizer.zero_grad()
        backward(job)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        shifts = [0.1 * parameter.grad / norm for parameter in parameters]
        torch._foreach_add_([parameter.detach() for parameter in parameters], shifts)
        job.optimizer.zero_grad()
        backward(job)
        torch._foreach_sub_([parameter.detach() for parameter in parameters], shifts)
        job.optimizer.step()


def train_gan(generator, critic):
    def update(job, loss):
        job.model.zero_grad()  # What this leaves in the other's .grad is thrown away later.
        loss.backward()
        job.optimizer.step()

    for _ in range(2):
        fake = generator.forward(torch.randn(5, 6))
        scores = critic.forward(torch.cat([torch.randn(5, 6), fake.detach()]))
        update(critic, scores[5:].mean() - scores[:5].mean())
        update(generator, -critic.forward(fake).mean())


@recipe("Two optimizers, as in a GAN", cases=["two stores", "one store"])
def gan(way, case):
    generator = way.start(nn.Linear(6, 6), adamw)
    shared = case == "one store" and not way.is_ddp
    critic = way.start(net(), sgd, store=generator.optimizer.store if shared else None)
    train_gan(generator, critic)


@recipe("Two optimizers, as in a GAN", **WIDE)
def wide_gan(way):
    train_gan(way.start(nn.Linear(6, 6)), way.start(wide_net(), gentle_sgd))


@recipe("Two optimizers, as in a GAN")
def critic_is_frozen_for_the_generators_pass(way):
    generator, critic = way.start(nn.Linear(6, 6), adamw), way.start(net())
    for _ in range(3):
        critic.step()
        critic.model.requires_grad_(False)
        generator.optimizer.zero_grad()
        loss_of(lambda x: critic.model(generator.forward(x))).backward()
        generator.optimizer.step()
        critic.model.requires_grad_(True)


@recipe("Two optimizers, as in a GAN")
def one_model_with_sparse_adam_and_adamw(way):
    model = nn.Sequential(nn.Embedding(16, 6, sparse=True), net())
    dense = way.start(model, lambda p: adamw(p[1:]))
    sparse = way.add_optimizer(dense, torch.optim.SparseAdam([model[0].weight], 0.05, eps=1e-3))
    for _ in range(3):
        model.zero_grad()
        dense.forward(torch.randint(12, [5])).square().mean().backward()
        sparse.optimizer.step()
        dense.optimizer.step()


@recipe("Two optimizers, as in a GAN", workers=2)
def two_optimizers_step_one_layer(way):
    first = way.start(net(), adamw)
    second = way.add_optimizer(first, sgd(first.model[0].parameters()))
    for _ in range(3):
        first.model.zero_grad()
        backward(first)
        first.optimizer.step()
        second.optimizer.step()


@recipe("Two optimizers, as in a GAN", workers=2)
def ranks_reach_different_optimizers_of_one_model(way):
    model = Heads()
    model.trunk.requires_grad_(False)
    first = way.start(model, lambda p: adamw(p[2:4]), ddp={"find_unused_parameters": True})
    second = way.add_optimizer(first, sgd(model.heads[1].parameters()))
    for step in range(3):
        model.zero_grad()
        loss_of(lambda x, step=step: first.forward(x, (step * rank()) % 2)).backward()
        first.optimizer.step()
        second.optimizer.step()


@recipe("Two optimizers, as in a GAN")
def a_new_optimizer_replaces_the_old(way):
    job = way.start(Centered())
    steps(job, 2)
    model = job.model
    way.drop(job)
    del job
    steps(way.start(model, adamw), 2)


@recipe("Reading and editing `optimizer.state`", cases=["__setstate__", "data"])
def state_replaced(way, case):
    job = way.start(net(), adamw)
    steps(job, 2)
    if case == "data":
        moment = job.optimizer.state[job.model[0].weight]["exp_avg"]
        before, moment.data = moment.data, torch.zeros_like(moment)
        moment.add_(before, alpha=0.5)
    else:
        job.optimizer.__setstate__({"state": defaultdict(dict)})
    steps(job, 2)


@recipe("Other optimizers, and subclasses")
def a_global_hook_runs_once_a_step(way):
    job, calls = way.start(net(), nadam), []
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        steps(job, 2)
    way.note(len(calls))


@recipe("An optimizer over master copies", cases=["clip_grad_norm_", "max_grad_norm="], state=False)
def master_copies(way, case):
    model = net()
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    masters = [nn.Parameter(each.detach().clone()) for each in model.parameters()]
    job = way.start(model, lambda _: adamw(masters))
    for _ in range(3):
        model.zero_grad()
        backward(job)
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.clone()
        if job.is_ddp or case == "clip_grad_norm_":
            nn.utils.clip_grad_norm_(masters, 0.1)
        else:
            job.optimizer.max_grad_norm = 0.1
        job.optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(list(model.parameters()), masters)
