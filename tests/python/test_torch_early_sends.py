"""Gradients leave during `backward`, and those that change afterwards are sent again."""

import contextlib
import copy
import random
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    assert_close,
    assert_ranks_agree,
    bits,
    on_workers,
    rank,
    refused,
    sgd,
    world_size,
    wrap,
)

import gradkv
from gradkv.torch import _replica

BUCKET = 1 << 10  # In float32 values.
small_buckets = mock.patch.object(_replica, "BUCKET_BYTES", 4 * BUCKET)


class Chain(nn.ParameterList):
    """`backward` reaches its vectors from the last to the first."""

    def __init__(self, lengths=(BUCKET,) * 3):
        super().__init__(torch.rand(length) for length in lengths)

    def loss(self, scale, skip=()):
        loss = 0
        for number, vector in enumerate(self):
            if number not in skip:
                loss = loss + scale * (number + 1) * vector.square().sum() / 100
        return loss


class Pair:
    """Does everything both under gradkv and by an all-reduce, and lists gradkv's rounds."""

    @small_buckets
    def __init__(self, backend="device", model=None, **options):
        devices = [f"emu:{rank()}"] if backend == "device" else None
        store = gradkv.create(backend, devices=devices, timeout=30)
        self.model = model or Chain()
        self.optimizer = wrap(self.model, store=store, **options)
        self._expected = copy.deepcopy(self.model)
        self._reference = sgd(self._expected.parameters())
        self._rounds = rounds = []
        training_step, pushpull = store._training_step, store.pushpull
        slots = self.optimizer._replica.roster.slots

        def indices(keys):
            by_key = {slot.key: slot.index for slot in slots}
            return [by_key[key.removesuffix("/gradient")] for key in keys]

        def record_step(keys, gradients, weights, stage="whole", **options):
            rounds.append((stage, indices(keys)))
            return training_step(keys, gradients, weights, stage, **options)

        def record_sum(keys, *arguments, **options):
            if isinstance(keys, list):  # The vote is one key.
                rounds.append(("sum", indices(keys)))
            return pushpull(keys, *arguments, **options)

        store._training_step, store.pushpull = record_step, record_sum

    def both(self, action):
        """Returns the rounds that it started."""
        self._rounds.clear()
        action(self._expected)
        action(self.model)
        return list(self._rounds)

    def backward(self, skip=()):
        return self.both(lambda model: model.loss(rank() + 1, skip).backward())

    def step(self):
        for vector in self._expected:
            users = torch.tensor(int(vector.grad is not None))
            dist.all_reduce(users)
            if users:
                vector.grad = torch.zeros_like(vector) if vector.grad is None else vector.grad
                dist.all_reduce(vector.grad.div_(world_size()))
        if self.optimizer.max_grad_norm:
            nn.utils.clip_grad_norm_(self._expected.parameters(), self.optimizer.max_grad_norm)
        self._reference.step()
        self._rounds.clear()
        self.optimizer.step()
        rounds = list(self._rounds)
        assert_close(list(self.model), list(self._expected))
        assert_ranks_agree(self.model)
        self.both(nn.Module.zero_grad)
        return rounds


EARLY = [("reduce", [2]), ("reduce", [1])]
APPLIED = [("apply_held", [1, 2]), ("whole", [0])]


@on_workers(2)
def test_all_but_the_last_bucket_leave_during_backward():
    pair = Pair()
    for _ in range(2):
        assert pair.backward() == EARLY
        assert pair.step() == APPLIED


@on_workers(2)
def test_small_gradients_share_a_bucket():
    pair = Pair(model=Chain([BUCKET // 2] * 5))
    assert pair.backward() == [("reduce", [4, 3]), ("reduce", [2, 1])]
    assert pair.step() == [("apply_held", [1, 2, 3, 4]), ("whole", [0])]


@on_workers(2)
def test_in_shared_memory_a_step_is_one_fused_round():
    pair = Pair("local")
    assert pair.backward() == []
    assert pair.step() == [("whole", [0, 1, 2])]


@on_workers(2)
def test_accumulation_learns_which_pass_is_the_last():
    pair = Pair()
    assert (pair.backward(), pair.backward()) == (EARLY, [])
    assert pair.step() == [("whole", [0, 1, 2])]
    assert (pair.backward(), pair.backward()) == ([], EARLY)
    assert pair.step() == APPLIED
    assert pair.backward() == []
    assert pair.step() == [("whole", [0, 1, 2])]


@on_workers(2)
def test_no_sync_sends_nothing():
    pair = Pair()
    with pair.optimizer.no_sync():
        assert pair.backward() == []
    assert pair.backward() == EARLY
    assert pair.step() == APPLIED


def replace_by_zeros(vector):
    vector.grad = torch.zeros_like(vector)


CHANGES = {
    "dropped": lambda vector: setattr(vector, "grad", None),
    "zeroed": lambda vector: vector.grad.zero_(),
    "zeroed through .data": lambda vector: vector.grad.data.zero_(),
    "zeroed through a view": lambda vector: vector.grad.data.view(2, -1).zero_(),
    "replaced by zeros": replace_by_zeros,
    "accumulated": lambda vector: vector.sum().backward(),
}


@pytest.mark.parametrize("change", CHANGES)
@on_workers(2)
def test_a_gradient_that_changes_is_sent_again_by_all(change):
    pair = Pair()
    assert pair.backward() == EARLY
    if rank() == 1 or change != "accumulated":
        pair.both(lambda model: CHANGES[change](model[2]))
    assert pair.step() == [("apply_held", [1]), ("whole", [0] if change == "dropped" else [0, 2])]


@pytest.mark.parametrize("change", sorted(CHANGES.keys() - {"accumulated"}))
@on_workers(2)
def test_a_gradient_that_one_rank_throws_away_is_refused(change):
    pair = Pair()
    pair.backward()
    if rank() == 1:
        CHANGES[change](pair.model[2])
    with refused("failed_precondition", "others kept theirs.*share the decision"):
        pair.optimizer.step()
    pair.both(nn.Module.zero_grad)
    pair.backward()
    pair.step()


@on_workers(2)
def test_throwing_away_all_gradients_is_refused_though_the_others_are_for_other_parameters():
    pair = Pair()
    pair.backward(skip=[0, 1] if rank() == 0 else [2])
    if rank() == 1:
        pair.optimizer.zero_grad()
    with refused("failed_precondition", "others kept theirs"):
        pair.optimizer.step()


@on_workers(2)
def test_zero_grad_frees_the_gradients_that_have_arrived():
    pair = Pair()
    assert pair.backward() == EARLY
    gradients = [weakref.ref(vector.grad) for vector in pair.model]
    deadline = time.monotonic() + 20
    while any(gradient() is not None for gradient in gradients):
        assert time.monotonic() < deadline
        pair.optimizer.zero_grad()
        time.sleep(0.001)
    pair.both(nn.Module.zero_grad)
    pair.backward()
    pair.step()


@on_workers(2)
def test_a_rank_that_has_not_sent_catches_up():
    pair = Pair()
    with pair.optimizer.no_sync() if rank() == 1 else contextlib.nullcontext():
        pair.backward(skip=[2] * rank())
    assert pair.step() == [("reduce", [1, 2])] * rank() + APPLIED


@on_workers(2)
def test_a_refused_step_leaves_the_sends_for_the_next():
    pair = Pair()
    pair.backward()
    with (
        mock.patch.dict(pair.optimizer.param_groups[0], lr=0.1 + rank()),
        refused("failed_precondition", "different hyperparameters"),
    ):
        pair.optimizer.step()
    assert pair.step() == APPLIED


@on_workers(2)
def test_a_load_and_a_new_group_may_come_while_gradients_travel():
    pair = Pair()
    if rank() == 0:
        pair.backward()
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    with small_buckets:
        pair.optimizer.add_param_group({"params": []})
    pair.step()
    assert pair.backward() == EARLY
    assert pair.step() == APPLIED


@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(2)
def test_clipping_reduces_a_stale_gradient_again(backend):
    pair = Pair(backend, max_grad_norm=1.0)
    early = pair.backward()
    assert early == ([*EARLY, ("reduce", [0])] if backend == "device" else [])
    if rank() == 0:
        pair.both(lambda model: model[1].sum().backward())
    assert pair.step() == [("reduce", [1] if early else [0, 1, 2]), ("apply_held", [0, 1, 2])]


@on_workers(2)
def test_a_nan_norm_is_refused_by_all_and_changes_nothing():
    pair = Pair(max_grad_norm=1.0)
    pair.model.loss(float("nan") if rank() == 1 else 1).backward()
    before = bits(pair.model)
    with refused("failed_precondition", r"NaN.*zero_grad\(\)"):
        pair.optimizer.step()
    assert bits(pair.model) == before
    assert not pair.optimizer.state
    pair.optimizer.zero_grad()
    pair.backward()
    pair.step()


@pytest.mark.parametrize("max_grad_norm", [None, 0.1])
@on_workers(3)
def test_whatever_each_rank_does_between_steps(max_grad_norm):
    pair = Pair(model=Chain([BUCKET // 2, BUCKET, 2] * 2), max_grad_norm=max_grad_norm)
    chance, shared = random.Random(rank()), random.Random(7)
    stages = set()
    for _ in range(16):
        for _ in range(chance.choice([0, 1, 1, 1, 2])):
            with pair.optimizer.no_sync() if chance.random() < 0.2 else contextlib.nullcontext():
                pair.backward(skip=chance.sample(range(6), chance.randrange(4)))
        change, number = shared.choice(list(CHANGES.values())), shared.randrange(6)
        if pair.model[number].grad is not None:
            pair.both(lambda model, change=change, number=number: change(model[number]))
        stages |= {stage for stage, _ in pair.step()}
    assert stages >= {"reduce", "apply_held"}


@on_workers(2)
def test_averaging_sends_during_backward_and_repeats_what_a_checkpoint_adds_to():
    def twice(model):
        def segment(x):
            return x * model[2].mean()

        x = torch.tensor(rank() + 1.0, requires_grad=True) + model[0].mean()
        for _ in range(2):
            x = checkpoint(segment, x, use_reentrant=True)
        (BUCKET * x).backward()

    pair = Pair(average_grads=True)
    assert pair.backward() == [("sum", [2]), ("sum", [1]), ("sum", [0])]
    assert pair.step() == [("apply_agreed", [0, 1, 2])]
    assert pair.both(twice) == [("sum", [2]), ("sum", [0]), ("sum", [2])]
    assert pair.step() == [("apply_agreed", [0, 2])]
