"""Gradients leave during `backward`, in one order on every rank, whatever each rank's pass does."""

import _thread
import contextlib
import copy
import functools
import gc
import itertools
import operator
import random
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradkv
from gradkv.torch._sync import buckets, reducer
from support.torch_training import assert_close, assert_ranks_agree, bits, refused, sgd, wrap
from support.torch_workers import on_workers, rank, world_size

BUCKET = 1 << 10  # In float32 values.
small_buckets = mock.patch.dict(reducer.BUCKET_BYTES, local=4 * BUCKET, device=4 * BUCKET)


class Chain(nn.ParameterList):
    """`backward` reaches its vectors from the last to the first."""

    def __init__(self, lengths=(BUCKET,) * 3):
        super().__init__(torch.rand(length) for length in lengths)

    def loss(self, scale, skip=(), order=None):
        terms = (n for n in order or range(len(self)) if n not in skip)
        return sum(scale * (n + 1) * self[n].square().sum() / 100 for n in terms)


class Pair:
    """Does everything both under gradkv and by an all-reduce, and lists gradkv's reduces."""

    def __init__(self, backend="device", model=None, **options):
        devices = [f"emu:{rank()}"] if backend == "device" else None
        self.store = store = gradkv.create(backend, devices=devices, timeout=30)
        self.model = model or Chain()
        self.optimizer = wrap(self.model, store=store, **options)
        self.expected = copy.deepcopy(self.model)
        self._reference = sgd(self.expected.parameters())
        self.rounds = rounds = []
        reduce = store._reduce

        def record(keys, *arguments):
            when = "early" if torch._C._current_autograd_node() is not None else "end"
            rounds.append((when, [int(key.rpartition("/")[2]) for key in keys]))
            return reduce(keys, *arguments)

        store._reduce = record

    def both(self, action):
        action(self.expected)
        action(self.model)

    @small_buckets
    def run(self, loss, sync=True):
        """A backward pass. Returns the rounds that it started."""
        self.rounds.clear()
        with contextlib.nullcontext() if sync else self.optimizer.no_sync():
            self.both(lambda model: loss(model).backward())
        for vector in self.expected.parameters(recurse=False) if sync else ():
            dist.all_reduce(users := torch.tensor(int(vector.grad is not None)))
            if users:
                vector.grad = torch.zeros_like(vector) if vector.grad is None else vector.grad
                dist.all_reduce(vector.grad.div_(world_size()))
        return list(self.rounds)

    def backward(self, sync=True, **options):
        return self.run(lambda model: model.loss(rank() + 1, **options), sync)

    def step(self):
        if self.optimizer.max_grad_norm:
            nn.utils.clip_grad_norm_(self.expected.parameters(), self.optimizer.max_grad_norm)
        self._reference.step()
        self.optimizer.step()
        assert_close(list(self.model), list(self.expected))
        assert_ranks_agree(self.model)
        self.both(nn.Module.zero_grad)


def early(*members):
    return [("early", each) for each in members]


@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(2)
def test_each_bucket_leaves_when_it_is_full_and_small_gradients_share_one(backend):
    pair = Pair(backend, Chain([BUCKET // 2] * 5))
    assert pair.backward(sync=False) == []
    for _ in range(2):
        assert pair.backward() == early([4, 3], [2, 1], [0])
    pair.step()


@on_workers(2)
def test_ranks_keep_one_order_and_learn_it_from_rank_0():
    pair, order = Pair(), [[1, 2, 0], [0, 2, 1]][rank()]
    assert [members for _, members in pair.backward(order=order)] == [[2], [1], [0]]
    pair.step()
    assert [members for _, members in pair.backward(order=order)] == [[0], [2], [1]]
    pair.step()


@on_workers(2)
def test_a_gradient_that_will_not_come_holds_up_no_bucket():
    pair = Pair()
    assert pair.backward(skip=[2] * rank()) == early([2], [1], [0])
    pair.step()


@on_workers(2)
def test_a_gradient_that_grows_after_it_has_left_goes_again():
    def twice(model):
        x = torch.tensor(rank() + 1.0, requires_grad=True) + model[0].mean() + model[1].mean()
        for _ in range(2):
            x = checkpoint(lambda x: x * model[2].mean(), x, use_reentrant=True)
        return BUCKET * x

    pair = Pair()
    assert pair.run(twice) == [*early([2], [1], [0]), ("end", [2])]
    pair.step()


class CallsInBackward(torch.autograd.Function):
    """Its backward makes a collective call of its own, as SyncBatchNorm's does."""

    @staticmethod
    def forward(ctx, x, note):
        ctx.note = note
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.note()
        return gradient, None


@on_workers(2)
def test_buckets_and_sync_batch_norms_collectives_have_one_order_on_all_ranks():
    model = Chain([BUCKET // 2] * 4)
    model.norm = nn.SyncBatchNorm(1, affine=False)
    pair = Pair(model=model)

    def collective():
        dist.barrier()
        pair.rounds.append(("collective", []))

    def loss(model):
        first = CallsInBackward.apply(
            model.loss(1, skip=[2, 3]), collective if model is pair.model else int
        )
        return first + model.loss(1, skip=[0, 1, 2] if rank() else [0, 1])

    for _ in range(2):
        assert pair.run(loss) == [("early", [3, 2]), ("collective", []), ("early", [1, 0])]
        pair.step()


class Stream:
    """Its work is done only once another stream waits for it."""

    device_index = 0

    def __init__(self):
        self.queued = []

    def wait_stream(self, other):
        while other.queued:
            other.queued.pop()()


@on_workers(2)
def test_a_bucket_waits_for_every_stream_that_made_one_of_its_gradients():
    main, side = Stream(), Stream()
    current = [main]
    model = Chain([BUCKET // 2] * 2)

    def on_the_side(parameter):
        side.queued.append(functools.partial(parameter.grad.copy_, parameter.grad.clone()))
        parameter.grad.fill_(9)
        current[0] = side

    model[1].register_post_accumulate_grad_hook(on_the_side)
    model[0].register_post_accumulate_grad_hook(lambda _: current.__setitem__(0, main))
    with (
        mock.patch.object(buckets, "_stream_getter", return_value=lambda: current[0]),
        mock.patch.object(torch._C, "_accelerator_getStream", side_effect=lambda _: current[0]),
    ):
        pair = Pair(model=model)
        assert pair.backward() == early([1, 0])
    pair.step()


@on_workers(2)
def test_a_deadlock_is_reported_after_passes_on_autograds_own_thread():
    """With CUDA tensors hooks run on a thread that Python did not start, and that never ends."""
    pair, done, idle = Pair(), threading.Event(), threading.Lock()
    with idle:  # Between passes that thread runs no Python.
        calls = map(operator.methodcaller("__call__"), [pair.backward, done.set, idle.acquire])
        _thread.start_new_thread(list, (calls,))
        assert done.wait(30)
        with refused("aborted", "deadlock"):
            pair.backward() if rank() else pair.store.barrier()


@on_workers(2)
def test_no_gradient_of_a_rank_outlives_its_pass():
    pair, memory = Pair(), []
    for vector in pair.model:
        vector.register_hook(
            lambda gradient: memory.append(weakref.ref(gradient.untyped_storage()))
        )
    pair.backward()
    assert [reference() for reference in memory] == [None] * 3


def fail(pair, at):
    """A pass that runs out of memory after the buckets above `at` have left."""

    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    hook = pair.model[at].register_hook(run_out_of_memory)
    with small_buckets, pytest.raises(torch.OutOfMemoryError):
        pair.model.loss(7).backward()
    hook.remove()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(2)
def test_a_pass_that_failed_on_every_rank_may_be_repeated(backend, set_to_none):
    pair = Pair(backend)
    fail(pair, at=1)
    pair.optimizer.zero_grad(set_to_none)
    pair.backward()
    pair.step()


@on_workers(2)
def test_a_pass_that_one_rank_repeats_alone_is_refused_by_all():
    pair = Pair("local")
    if rank() == 1:
        fail(pair, at=1)
        pair.optimizer.zero_grad()
    with refused("failed_precondition", r"rank 1 threw away.*zero_grad\(\) and repeat"):
        pair.backward()
    pair.both(nn.Module.zero_grad)
    pair.backward()
    pair.step()


@on_workers(2)
def test_a_rank_that_cannot_send_fails_the_pass_on_all_and_the_next_works():
    pair = Pair()
    calls, reduce = itertools.count(), pair.store._reduce

    def short_of_memory(*arguments):
        if rank() == 1 and next(calls) == 1:
            raise gradkv.Error("resource_exhausted", "no room")
        return reduce(*arguments)

    pair.store._reduce = short_of_memory
    with refused(*[("aborted", "rank 1 refused"), ("resource_exhausted", "no room")][rank()]):
        pair.backward()
    assert [vector.grad for vector in pair.model] == [None] * 3
    pair.both(nn.Module.zero_grad)
    pair.backward()
    pair.step()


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


CHANGES = [
    lambda vector: setattr(vector, "grad", None),
    lambda vector: setattr(vector, "grad", vector.grad.sin()),
    lambda vector: vector.grad.zero_(),
    lambda vector: vector.grad.mul_(-0.5),
    lambda vector: vector.grad.clamp_(-0.02, 0.02),
    lambda vector: vector.grad.div_(1 + vector.grad.norm()),
    lambda vector: vector.grad.data[:1].add_(1),
    lambda vector: rank() == 1 and vector.grad.sum(),
]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}, {"average_grads": True}], ids=str)
@pytest.mark.parametrize("backend", ["local", "device"])
@on_workers(3)
def test_whatever_the_ranks_do_between_steps(backend, options):
    pair = Pair(backend, Chain([BUCKET // 2, BUCKET, 2] * 2), **options)
    chance, shared = random.Random(rank()), random.Random(7)
    for _ in range(12):
        for _ in range(shared.choice([1, 1, 2, 3])):
            for sync in [False] * chance.choice([0, 0, 1, 2]) + [True]:
                skip, order = (
                    chance.sample(range(6), chance.randrange(6)),
                    chance.sample(range(6), 6),
                )
                pair.backward(sync, skip=skip, order=order)
            for change, number in [(shared.choice(CHANGES), shared.randrange(6)) for _ in range(4)]:
                if pair.model[number].grad is not None:
                    change(pair.model[number])
                    change(pair.expected[number])
        pair.step()


@on_workers(2)
def test_ranks_send_alike_though_only_one_has_freed_a_larger_model():
    dropped = nn.Linear(500, 500)
    wrap(dropped, store=gradkv.create("device", devices=[f"emu:{rank()}"]))
    if rank() == 0:
        del dropped
        gc.collect()
    pair = Pair("device")
    fail(pair, at=1)
    pair.optimizer.zero_grad()
    pair.backward()
    pair.step()
