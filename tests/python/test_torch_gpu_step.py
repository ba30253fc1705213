"""What a step asks of the GPUs, counted on emulated ones.

While those are held they run only what a stream or the host waits for. So a poll for them hangs,
and a use of a weight that lacks its wait sees the old value.
"""

import collections
import contextlib
import copy
import ctypes
import os
import pickle
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import gradkv
from gradkv import _core
from gradkv.torch._sync import collectives, gather, reducer
from support.servers import Server
from support.torch_training import adamw, assert_close, bits, refused, wrap
from support.torch_workers import on_workers, rank, world_size

# A GPU of 16 MiB has blocks of 1 MiB, so buckets are scaled down by 32 as well.
BLOCK, BUCKET = 1 << 20, (25 << 20) // 32
WIDTH, LAYERS = 256, 12

routes = pytest.mark.parametrize("backend", ["device", "local"])
overlaps = pytest.mark.skipif(
    torch.__version__.startswith("2.8."), reason="there a call in progress holds a view of a weight"
)
Counts = collections.namedtuple("Counts", "collectives host_waits bytes_down bytes_up")


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    return nn.Sequential(*layers[:2], nn.BatchNorm1d(WIDTH), *layers[2:])


class Run:
    def __init__(self, backend, model, servers=None, **options):
        torch.compiler.reset()  # An earlier test of this worker may have compiled.
        with mock.patch.dict(os.environ, GRADKV_EMU_MEMORY="16MiB"):
            self.store = gradkv.create(
                backend, devices=[f"emu:{rank()}"], timeout=20, servers=servers
            )
            self.optimizer = wrap(model, adamw(model.parameters()), self.store, **options)
        self.model = model
        self.size = sum(parameter.numel() for parameter in model.parameters())

    def step(self, clips=False):
        self.optimizer.zero_grad()
        batch = torch.randn(4, WIDTH).to(next(self.model.parameters()).dtype)
        self.model(batch).square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        self.optimizer.step()

    def count(self, work):
        """Up to the moment when all that it has queued has run."""
        gather.release_all()
        before = _core.count_emulated()
        work()
        gather.release_all()
        return Counts(*np.subtract(_core.count_emulated(), before).tolist())


@contextlib.contextmanager
def steady(backend, model=None, **options):
    options = {"overlap_forward": True} | options
    with mock.patch.dict(reducer.BUCKET_BYTES, device=BUCKET):
        run = Run(backend, model or network(), **options)
        with run.store:
            for _ in range(3):
                run.step()
            _core.hold_emulated(True)
            try:
                yield run
            finally:
                _core.hold_emulated(False)


@contextlib.contextmanager
def reads_by_the_host(run):
    """On a real GPU each of these waits. Only CPU weights are searched for edits."""
    run.optimizer._replica.registry.plan.on_cpu[:] = False
    reads = []

    def counted(name):
        original = getattr(torch.Tensor, name)
        return lambda *arguments: reads.append(name) or original(*arguments)

    names = ("item", "cpu", "tolist", "numpy", "__bool__", "__float__")
    with mock.patch.multiple(torch.Tensor, **{name: counted(name) for name in names}):
        yield reads


@routes
@pytest.mark.parametrize("overlap", [False, True])
@on_workers(8, process_group=False)
def test_the_counts_of_a_step(backend, overlap):
    with steady(backend, overlap_forward=overlap) as run:
        buckets, model_bytes = LAYERS // 3, 4 * run.size  # Three layers fill one.
        with reads_by_the_host(run) as reads:
            plain = run.count(run.step)
            assert reads == []
            clipped = run.count(lambda: run.step(clips=True))
            assert reads == ["item"]
        run.store.barrier()  # A rank that closed would make a slower one wait, to spill.
        for counts in (plain, clipped):
            assert 2 * buckets <= counts.collectives <= 2 * buckets + 2
            assert counts.host_waits == 0
            share = model_bytes / world_size() * (backend == "local")
            assert (counts.bytes_down, counts.bytes_up) == pytest.approx((share, share), 0.02, 100)

        *host, gpu = run.store.memory()
        shards = 12 * run.size / world_size()
        assert gpu["peak"] == pytest.approx(2 * BLOCK + shards * (not host), rel=0.01)
        for usage in host:
            on_host = (4 + 12) * run.size / world_size() + 2 * BLOCK / world_size()
            assert usage["peak"] == pytest.approx(on_host, rel=0.02)


@pytest.fixture
def servers():
    with Server() as server:
        yield [server.address]


@on_workers(3, process_group=False)
def test_under_distributed_a_hosts_gpus_sum_first(servers):
    with mock.patch.dict(reducer.BUCKET_BYTES, distributed=BUCKET):
        run = Run("distributed", network(), servers)
        with run.store:
            run.step()
            everyones = collectives.gather_json(run.store, "counts", run.count(run.step))
            alive = most_gradients_alive(run)
    total = Counts(*np.sum(everyones, axis=0))
    assert total.bytes_down == 2 * 4 * run.size  # The sum and the weights.
    assert total.bytes_up == pytest.approx(4 * run.size, abs=100)
    assert alive <= 2 * (BUCKET + 4 * WIDTH * (WIDTH + 1))


def most_gradients_alive(run):
    memory, alive = [], []

    def note(gradient):
        memory.append(weakref.ref(gradient.untyped_storage()))
        alive.append(sum(each().nbytes() for each in memory if each()))

    for parameter in run.model.parameters():
        parameter.register_hook(note)
    run.step()
    return max(alive)


@pytest.mark.parametrize(("backend", "least"), [("device", 2), ("local", 1)])
@on_workers(1, 2, process_group=False)
def test_no_more_than_two_buckets_of_gradients_are_alive(backend, least):
    with steady(backend) as run:
        if world_size() >= least:
            assert most_gradients_alive(run) <= 2.4 * BUCKET
        else:  # A lone GPU that keeps the state would only trade its gradients for an average.
            assert most_gradients_alive(run) == 4 * run.size


@on_workers(1, 2, process_group=False)
def test_only_16_bits_of_a_bfloat16_model_cross_the_bus():
    with steady("local", network().bfloat16(), master_weights=True) as run:
        counts, share = run.count(run.step), 2 * run.size / world_size()
        assert (counts.bytes_down, counts.bytes_up) == pytest.approx((share, share), 0.02, 100)
        assert run.store.memory()[0]["weights"] == pytest.approx(3 * share, rel=0.02)


@on_workers(1, 2, process_group=False)
def test_a_second_pass_brings_the_offloaded_average_up_once():
    with steady("local") as run:
        backward = lambda: run.model(torch.randn(4, WIDTH)).sum().backward()  # noqa: E731
        share = 4 * run.size / world_size()
        counts = run.count(lambda: (backward(), run.optimizer.step()))
        assert (counts.bytes_down, counts.bytes_up) == pytest.approx((share, 2 * share), 0.02)


@on_workers(1, 2, process_group=False)
def test_a_weight_goes_down_again_only_if_it_was_edited():
    model = nn.Sequential(nn.Linear(WIDTH, 3000), nn.Linear(3000, 8))  # The first is three buckets.
    with steady("local", model) as run:
        run.optimizer.param_groups[0]["lr"] = 0
        plain = run.count(run.step)
        model[0].weight.data[-1, -1] = model[0].weight.data[0, 0] = 7
        expected = bits(model.parameters())
        edited = run.count(run.step)
        assert bits(model.parameters()) == expected
        assert edited.bytes_down - plain.bytes_down == model[0].weight.nbytes // world_size()
        assert run.count(run.step) == plain
        run.store.barrier()  # A rank that closed would make a slower one wait, to spill.


def peeker(parameter):
    """Reads it behind PyTorch's back."""
    address, size = parameter.data_ptr(), parameter.nbytes
    return lambda: ctypes.string_at(address, size)


@overlaps
@routes
@on_workers(2, process_group=False)
def test_the_forward_pass_waits_bucket_by_bucket(backend):
    with steady(backend) as run:
        first, last = peeker(run.model[0].weight), peeker(run.model[-1].weight)
        old_first, old_last = first(), last()
        run.step()
        run.model.zero_grad()
        run.optimizer.zero_grad()
        assert (first(), last()) == (old_first, old_last)
        run.model[0](torch.ones(WIDTH))
        assert (first() != old_first, last()) == (True, old_last)
        run.model(torch.ones(2, WIDTH))
        assert last() != old_last


@routes
@on_workers(2, process_group=False)
def test_by_default_a_read_by_address_sees_the_new_weight(backend):
    run = Run(backend, network())
    with run.store:
        for _ in range(3):
            run.step()
        peek = peeker(run.model[-1].weight)
        old = peek()
        _core.hold_emulated(True)
        try:
            run.step()
            seen = peek()
        finally:
            _core.hold_emulated(False)
        assert seen != old
        assert seen == run.model[-1].weight.detach().numpy().tobytes()


class Hiding(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def replay_a_graph(layer):
    with pytest.raises(TypeError, match="super"):  # Where the Python part of a replay ends.
        torch.cuda.CUDAGraph.replay(mock.MagicMock(**{"_retained.sync_before_fire": False}))
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return layer.weight.clone()


def unobserved(layer):
    with torch._C.DisableTorchFunction():
        return layer.weight.clone()


def as_data(layer):
    other = torch.empty(0)
    other.data = layer.weight
    return other


def through(layer, identity=None):
    identity = torch.eye(WIDTH) if identity is None else identity
    return layer(identity).t()


USES = {
    "a module": through,
    "a list": lambda layer: torch._foreach_mul([layer.weight], 1)[0],
    "a keyword": lambda layer: torch.clone(input=layer.weight),
    ".data": lambda layer: layer.weight.data,
    "state_dict": lambda layer: layer.state_dict()["weight"],
    "deepcopy": lambda layer: copy.deepcopy(layer).weight,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)).weight,
    "DLPack": lambda layer: torch.from_dlpack(layer.weight.detach()),
    "the raw store": lambda layer: torch.from_numpy(
        gradkv.create("local", rank=0, world_size=1).broadcast("w", layer.weight)
    ),
    "another subclass": lambda layer: through(layer, torch.eye(WIDTH).as_subclass(Hiding)),
    "a first compile": lambda layer: through(torch.compile(layer, backend="eager", fullgraph=True)),
    "a CUDA graph": replay_a_graph,
    "torch.tensor": lambda layer: torch.asarray(layer.weight, copy=True, requires_grad=False),
    "as_tensor": lambda layer: torch.as_tensor(layer.weight, dtype=torch.float64).float(),
    "vmap": lambda layer: torch.vmap(torch.clone)(layer.weight),
    "func.grad": lambda layer: torch.func.grad(lambda w: w.square().sum() / 2)(layer.weight),
    "as_subclass": lambda layer: layer.weight.as_subclass(torch.Tensor),
    "a new parameter": lambda layer: nn.Parameter(layer.weight),
    "one of its class": lambda layer: type(layer.weight)(layer.weight.data),
    "another's .data": as_data,
    "no __torch_function__": unobserved,
}


def with_a_bare_head():
    return network().append(nn.Linear(WIDTH, WIDTH, bias=False))


@overlaps
@pytest.mark.parametrize("use", USES)
@on_workers(2, process_group=False)
def test_any_use_after_the_step_sees_the_new_weight(use):
    with steady("device", with_a_bare_head()) as run:
        head = run.model[-1]
        peek = peeker(head.weight)
        old = peek()
        run.step()
        assert peek() == old
        used = USES[use](head)
        assert type(used) is not gather.ArrivingParameter
        seen = used.detach().clone()
        gather.release_all()
        assert peek() != old
        assert_close(seen, head.weight.detach())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Indirect(nn.Module):
    """PyTorch's own code has each parameter before any operator does."""

    def __init__(self):
        super().__init__()
        self.stacked = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 16)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = torch.vmap(lambda weight: x @ weight)(self.stacked).mean(0)
        return Scale.apply(x, self.gain) + torch.as_tensor(self.shift, dtype=torch.float64)


@routes
@on_workers(1, 2, process_group=False)
def test_gradients_and_their_norm_are_right_however_a_weight_was_used(backend):
    torch.manual_seed(0)
    model, batch = Indirect(), torch.randn(4, WIDTH)
    with steady(backend, model) as run:
        _core.hold_emulated(False)  # Reading the state is a wait of the host.
        expected = copy.deepcopy(model)
        reference = adamw(expected.parameters())
        reference.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
        run.store.barrier()
        _core.hold_emulated(True)
        for _ in range(3):
            norms = []
            for each, optimizer in [(model, run.optimizer), (expected, reference)]:
                each.zero_grad()
                each(batch).square().mean().backward()
                norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
                optimizer.step()
            assert_close(*norms)
        assert_close(list(model.parameters()), list(expected.parameters()))


@routes
@on_workers(2, process_group=False)
def test_an_update_comes_after_a_reduce_that_is_queued_on_the_other_stream(backend):
    with steady(backend) as run:
        store, weight, gradient = run.store, torch.zeros(5), torch.full([5], 1.0 + rank())
        _core.hold_emulated(False)
        store._native.init("w", weight, holds_average=True, keeps_value=False)
        store.set_optimizer(gradkv.SGD(lr=1), keys=["w"])
        _core.hold_emulated(True)
        store._reduce(["w"], [gradient], [None], [0])
        step = store._training_step(
            ["w"], None, [weight], "apply_held", wait=False, stream_ordered=True
        )
        step._order(weight)
        assert weight.tolist() == [-1.5] * 5


def compile_it(model):
    torch.compile(model[-1], backend="eager")(torch.ones(WIDTH))
    return contextlib.nullcontext()


WAYS_AROUND = {
    "a kept view": lambda model: contextlib.nullcontext(model.state_dict()),
    "compiled code": compile_it,
    "an extension": lambda _: mock.patch.object(
        _core, "tensor_libraries", return_value=[b"/opt/fused.so"]
    ),
}


@pytest.mark.parametrize("way", WAYS_AROUND)
@on_workers(2, process_group=False)
def test_the_step_waits_if_a_use_could_go_unseen(way):
    with steady("device", with_a_bare_head()) as run, WAYS_AROUND[way](run.model) as _kept:
        peek = peeker(run.model[-1].weight)
        old = peek()
        run.step()
        assert peek() != old
        assert type(run.model[-1].weight) is nn.Parameter


def test_the_libraries_that_can_unwrap_a_tensor_are_found():
    names = [os.path.basename(each) for each in _core.tensor_libraries()]
    assert b"libtorch_python.so" in names
    assert os.fsencode(os.path.basename(torch._C.__file__)) in names  # It only links to that.
    assert not any(name.startswith((b"_core", b"_multiarray", b"libc10")) for name in names)


@on_workers(2, process_group=False)
def test_a_dropped_optimizer_leaves_plain_parameters_with_their_new_values():
    with steady("device") as run:
        peek = peeker(run.model[-1].weight)
        old = peek()
        run.step()
        run.optimizer = None
        assert peek() != old
        assert {type(each) for each in run.model.parameters()} == {nn.Parameter}


@routes
@on_workers(2, process_group=False)
def test_a_gather_that_is_aborted_leaves_each_element_old_or_new(backend):
    with steady(backend) as run:
        before = nn.utils.parameters_to_vector(run.model.parameters()).detach()
        run.step()
        run.store.barrier()
        threading.Timer(0.5, _core.hold_emulated, [False]).start()
        with refused("failed_precondition", "different stages"):
            key, weight = "optimizer0/weight/0.bias", torch.zeros(WIDTH)
            run.store._training_step([key], None, [weight], ["whole", "apply_held"][rank()])
        with contextlib.suppress(gradkv.Error):
            gather.release_all()
        after = nn.utils.parameters_to_vector(run.model.parameters()).detach()
        assert (after - before).abs().max() < 0.1  # A step moves each by 0.02 or so.


@routes
@on_workers(2, process_group=False)
def test_a_failure_after_step_has_returned_is_raised_by_the_next_use_or_call(backend):
    with steady(backend) as run:
        run.step()
        run.store.barrier()
        _core.hold_emulated(False)
        if rank() == 1:
            run.store._abandon()
            return
        with refused("aborted", "rank 1"):
            run.step()
        assert {type(each) for each in run.model.parameters()} == {nn.Parameter}
