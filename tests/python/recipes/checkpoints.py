"""Recipes that save and load the optimizer's state."""

import collections
import copy
import io

import torch
from torch.optim import lr_scheduler

from recipes.book import Leg, recipe, refused
from recipes.parts import RULES, WIDE, gentle_sgd, nadam, steps, wide_net
from support.torch_training import Heads, adamw, loss_of, net, normalized_net
from support.torch_workers import rank

THERE_AND_BACK = (Leg(always_ddp=True), Leg(), Leg(always_ddp=True))
RESIZED = (Leg(workers=2), Leg(workers=3), Leg(workers=1))


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume(way, model, make_optimizer, **options):
    """A job that starts from the last leg's checkpoint, loaded on every rank."""
    job = way.start(model, make_optimizer, **options)
    if way.checkpoint:
        saved = through_a_file(way.checkpoint[0])
        model.load_state_dict(saved["model"])
        job.optimizer.load_state_dict(saved["optimizer"])
    return job


@recipe("`state_dict()` on rank 0 alone", cases=["AdamW", "Adagrad"])
def rank_0_saves_while_the_others_go_on(way, case):
    job = way.start(net(), RULES[case])
    for _ in range(3):
        if rank() == 0:
            way.note(through_a_file(job.optimizer.state_dict())["state"])
        job.step()


@recipe("`state_dict()` on rank 0 alone", **WIDE)
def rank_0_saves_while_wide_gradients_travel(way):
    job = way.start(wide_net(), gentle_sgd)
    steps(job, 2)
    job.optimizer.zero_grad()
    loss_of(job.forward).backward()
    if rank() == 0:
        way.note(job.optimizer.state_dict()["state"])
    job.optimizer.step()


@recipe("`state_dict()` on rank 0 alone")
def rank_0_reads_state(way):
    job = way.start(net(), adamw)
    steps(job, 2)
    if rank() == 0:
        way.note(dict(job.optimizer.state[job.model[0].weight]))
    job.step()


LIVE = "Reading and editing `optimizer.state`"


@recipe(LIVE, cases=["SGD", "AdamW", "Adagrad"])
def a_state_dict_is_live_until_a_load(way, case):
    job = way.start(net(), RULES[case])
    job.step()
    kept, snapshot = job.optimizer.state_dict(), copy.deepcopy(job.optimizer.state_dict())
    views = [each.view(-1) for each in kept["state"][0].values()]
    steps(job, 2)
    way.note([through_a_file(kept)["state"], snapshot["state"], views])
    job.optimizer.load_state_dict(snapshot)
    steps(job, 2)
    way.note([kept["state"], views])


def in_place(state, parameter):
    state[parameter]["exp_avg"].zero_()
    state[parameter]["exp_avg_sq"] *= 0.5


def swap(state, parameter):
    mine = state[parameter]
    mine["exp_avg_sq"], mine["max_exp_avg_sq"] = mine["max_exp_avg_sq"].mul_(2), mine["exp_avg_sq"]


STATE_EDITS = {
    "in place": in_place,
    "rows": lambda state, p: state[p]["exp_avg"].data[:1].fill_(1),
    "numpy": lambda state, p: state[p]["exp_avg"].numpy().fill(0.1),
    "replaced": lambda state, p: state[p].update(exp_avg=torch.ones_like(p)),
    "swapped": swap,
    "step": lambda state, p: state[p]["step"].zero_(),
    "new step": lambda state, p: state[p].update(step=torch.tensor(7.0)),
    "deleted": lambda state, p: state.pop(p),
    "cleared": lambda state, p: state.clear(),
    "the script's own": lambda state, p: state[p].update(seen=torch.ones(2)),
}


@recipe(LIVE, cases=STATE_EDITS)
def state_is_edited(way, case):
    job = way.start(net(), RULES["Adam"])
    for _ in range(2):
        steps(job, 2)
        STATE_EDITS[case](job.optimizer.state, job.model[0].weight)
    job.step()


@recipe(LIVE, cases=["in place", "deleted"], workers=2)
def rank_1_alone_edits_state(way, case):
    """Under DDP every rank must."""
    job = way.start(net(), adamw)
    steps(job, 2)
    if rank() == 1 or way.is_ddp:
        STATE_EDITS[case](job.optimizer.state, job.model[0].weight)
    steps(job, 2)


@recipe(LIVE)
def state_is_replaced_and_the_optimizer_copied(way):
    job = way.start(net(), adamw)
    steps(job, 2)
    way.note(copy.deepcopy(job.optimizer).state_dict()["state"])
    job.optimizer.state = collections.defaultdict(dict)
    steps(job, 2)


@recipe("`load_state_dict()` on all ranks or on rank 0", cases=["all ranks", "rank 0"])
def state_is_rolled_back(way, case):
    """Under DDP every rank must load."""
    job = way.start(net(), adamw)
    job.step()
    saved = copy.deepcopy(job.optimizer.state_dict())
    steps(job, 2)
    if case == "all ranks" or rank() == 0 or way.is_ddp:
        job.optimizer.load_state_dict(saved)
    steps(job, 2)


@recipe(
    "`load_state_dict()` on all ranks or on rank 0",
    cases=["after wrapping", "before wrapping"],
    legs=(Leg(), Leg()),
)
def rank_0_alone_resumes(way, case):
    """The checkpoint has another learning rate than a new optimizer, so groups must travel too."""
    loads = way.checkpoint and (rank() == 0 or way.is_ddp)

    def make_optimizer(parameters):
        optimizer = adamw(parameters)
        if loads and case == "before wrapping":
            optimizer.load_state_dict(way.checkpoint[0]["optimizer"])
        return optimizer

    model = net()
    if loads:
        model.load_state_dict(way.checkpoint[0]["model"])
    job = way.start(model, make_optimizer)
    if loads and case == "after wrapping":
        job.optimizer.load_state_dict(way.checkpoint[0]["optimizer"])
    steps(job, 2)
    job.optimizer.param_groups[0]["lr"] /= 2


@recipe("Different states loaded on different ranks", refused("the same state"))
def ranks_load_different_states(way):
    job = way.start(net(), adamw)
    job.step()
    saved = job.optimizer.state_dict()
    saved["state"][0]["exp_avg"] += 1 + rank()
    job.optimizer.load_state_dict(saved)
    job.step()


@recipe("Moving from DDP and back", cases=RULES, legs=THERE_AND_BACK)
def there_and_back(way, case):
    steps(resume(way, normalized_net(), RULES[case]), 2)


@recipe("Moving from DDP and back", legs=THERE_AND_BACK)
def there_and_back_without_a_rule(way):
    steps(resume(way, net(), nadam), 2)


@recipe("Moving from DDP and back", legs=THERE_AND_BACK)
def there_and_back_with_uneven_step_counts(way):
    """Some parameters have no state yet, and the groups have a scheduler's keys."""
    job = resume(way, Heads(), adamw, ddp={"find_unused_parameters": True})
    scheduler = lr_scheduler.ExponentialLR(job.optimizer, 0.8)
    for head in [0, 2, 1] if way.checkpoint else [0, 0, 1]:
        job.optimizer.zero_grad()
        loss_of(lambda x, head=head: job.forward(x, head)).backward()
        job.optimizer.step()
        scheduler.step()


@recipe("Resuming with another world size", cases=["AdamW", "SGD"], legs=RESIZED, workers=2)
def resized(way, case):
    """The middle weight is large enough to be cut among its owners."""
    model = torch.nn.Sequential(
        torch.nn.Linear(6, 150), torch.nn.Linear(150, 150), torch.nn.Tanh(), torch.nn.Linear(150, 3)
    )
    steps(resume(way, model, lambda p: RULES[case](p, lr=0.002)), 2)
