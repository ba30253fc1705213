"""optimizer.store.save and load resume a run, or name the fix and change nothing."""

import contextlib
import copy
import errno
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._pytree import tree_map_only

import gradkv
from gradkv.torch import Embedding
from gradkv.torch._checkpoint import parts, record
from gradkv.torch._embedding.table import Table
from support.servers import Server
from support.torch_training import (
    adamw,
    assert_close,
    bits,
    loss_of,
    net,
    normalized_net,
    refused,
    sgd,
    wrap,
)
from support.torch_workers import on_workers, rank, run_on_workers, world_size

VERSION_1 = Path(__file__).with_name("data") / "torch-v1"
BACKENDS = ("local", "distributed", "device")


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield [first.address, second.address]


def create(backend, servers=None, **options):
    if backend == "distributed":
        options["servers"] = servers
    if backend == "device":
        options["devices"] = [f"emu:{rank()}"]
    return gradkv.create(backend, timeout=60, **options)


class Mixed(nn.Module):
    """Has each kind of tensor that a checkpoint treats in its own way."""

    def __init__(self, table=Embedding):
        super().__init__()
        self.table = table(9, 4)
        self.first = nn.Linear(4, 4)
        self.late = nn.Linear(4, 4).requires_grad_(False)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unlisted = nn.Linear(4, 2).requires_grad_(False)
        self.seldom = nn.Parameter(torch.randn(2))
        self.register_buffer("mask", torch.rand(4) < 0.7)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("nothing", torch.zeros(0))

    def forward(self, ids, step):
        self.count += 1
        hidden = self.late(self.first(self.table(ids)).tanh()) + self.mask + self.count / 10
        return self.unlisted(self.frozen(hidden)) + (self.seldom if step % 3 == 0 else 0)

    def groups(self):
        rest = [*self.late.parameters(), *self.frozen.parameters(), self.seldom]
        return [{"params": [self.table.weight, *self.first.parameters()]}, {"params": rest}]


def train(model, optimizer, steps, share=slice(None)):
    """Every share looks up every row, so a lazy update is torch.optim's."""
    for step in steps:
        if step == 1:
            model.late.requires_grad_(True)
        targets = torch.randn(6, 9, 2, generator=torch.Generator().manual_seed(step))[share]
        optimizer.zero_grad()
        outputs = model(torch.arange(9).expand(len(targets), 9), step)
        (outputs - targets).square().mean().backward()
        optimizer.step()
        optimizer.param_groups[1]["lr"] *= 0.8
        with torch.no_grad():
            model.first.weight.clamp_(-0.3, 0.3)


def my_share():
    return slice(rank(), None, world_size())


def snapshot(model, *optimizers):
    return copy.deepcopy([model.state_dict(), *(each.state_dict() for each in optimizers)])


def assert_same(actual, expected):
    def exactly(tree):
        return tree_map_only(torch.Tensor, lambda leaf: bits([leaf]), tree)

    assert exactly(actual) == exactly(expected)


def start(seed, store, make_optimizer=adamw, table=Embedding, **options):
    torch.manual_seed(seed)
    model = Mixed(table)
    return model, wrap(model, make_optimizer(model.groups()), store, **options)


@on_workers(3)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["default", "clipped", "averaged"])
def test_a_resumed_run_has_the_unbroken_ones_bits(backend, mode, servers, tmp_path):
    options = {
        "default": {},
        "clipped": {"max_grad_norm": 0.1, "make_optimizer": sgd},
        "averaged": {"average_grads": True, "table": nn.Embedding},
    }[mode]
    with create(backend, servers) as store:
        model, optimizer = start(0, store, **options)
        train(model, optimizer, range(6), my_share())
        unbroken = snapshot(model, optimizer)

    with create(backend, servers) as store:
        model, optimizer = start(0, store, **options)
        store.save(tmp_path / "start")
        train(model, optimizer, range(3), my_share())
        store.save(tmp_path / "middle", {"step": 3})
        middle = snapshot(model, optimizer)
        train(model, optimizer, range(3, 6), my_share())
        assert_same(snapshot(model, optimizer), unbroken)

        assert store.load(tmp_path / "start") is None  # Back to before "late" had a key.
        model.late.requires_grad_(False)
        train(model, optimizer, range(6), my_share())
        assert_same(snapshot(model, optimizer), unbroken)

    with create(backend, servers) as store:
        model, optimizer = start(1 + rank(), store, **options)
        assert store.load(tmp_path / "middle") == {"step": 3}
        assert_same(snapshot(model, optimizer), middle)
        assert not model.late.weight.requires_grad
        model.late.requires_grad_(True)
        train(model, optimizer, range(3, 6), my_share())
        assert_same(snapshot(model, optimizer), unbroken)


def leg(number, backend, servers, folder, **options):
    with create(backend, servers) as store:
        model, optimizer = start(number, store, **options)
        first = copy.deepcopy(model.state_dict())
        if number:
            with mock.patch.object(Table, "read", side_effect=AssertionError):
                store.load(folder)
            model.late.requires_grad_(True)
        train(model, optimizer, range(2 * number, 2 * number + 2), my_share())
        with mock.patch.object(Table, "read", side_effect=AssertionError):
            store.save(folder)
        return first, snapshot(model, optimizer)


def rmsprop(groups):
    return torch.optim.RMSprop(groups, momentum=0.5, centered=True, eps=1e-2)


def adagrad(groups):
    return torch.optim.Adagrad(groups, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.2)


def amsgrad(groups):
    return torch.optim.Adam(groups, lr=0.02, eps=1e-3, amsgrad=True)


@pytest.mark.parametrize(
    ("make_optimizer", "averages"), [(rmsprop, False), (adagrad, False), (amsgrad, True)]
)
def test_any_backend_and_world_size_carry_on_as_torch_optim(
    make_optimizer, averages, servers, tmp_path
):
    options = {"servers": servers, "folder": tmp_path, "make_optimizer": make_optimizer}
    if averages:
        options |= {"average_grads": True, "table": nn.Embedding}
    route = [("local", 2), ("device", 3), ("distributed", 1), ("device", 2), ("distributed", 3)]
    results = [
        run_on_workers(workers, leg, options | {"number": number, "backend": backend})[0]
        for number, (backend, workers) in enumerate(route)
    ]
    model = Mixed(nn.Embedding)
    model.load_state_dict(results[0][0])
    optimizer = make_optimizer(model.groups())
    train(model, optimizer, range(2 * len(route)))
    weights, state = results[-1][1]
    assert_close(weights, model.state_dict())
    assert_close(state["state"], optimizer.state_dict()["state"])
    assert state["param_groups"] == optimizer.state_dict()["param_groups"]
    assert len(list((tmp_path / "parts").iterdir())) == 1, "older parts are left"


def test_a_version_1_checkpoint_loads(kv):
    """It is of two workers on `device`, after train(range(3)) with seed 0. Never remake it."""
    model, optimizer = start(1, kv)
    assert kv.load(VERSION_1 / "checkpoint") == {"step": 3}
    model.late.requires_grad_(True)
    train(model, optimizer, range(3, 6))

    expected = Mixed(nn.Embedding)
    expected.load_state_dict(load_file(VERSION_1 / "first-weights.safetensors"))
    reference = adamw(expected.groups())
    train(expected, reference, range(6))
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


def steps(model, optimizer, numbers, shape=(5, 6), dtype=torch.float32):
    for number in numbers:
        torch.manual_seed(10 * number + rank())
        optimizer.zero_grad()
        loss_of(lambda x: model(x.to(dtype)), shape).backward()
        optimizer.step()


@on_workers(2)
@pytest.mark.parametrize("backend", BACKENDS)
def test_master_weights_and_memory_formats_survive(backend, servers, tmp_path):
    def run(store, numbers, layout=torch.channels_last):
        model = nn.Conv2d(3, 2, 3).to(torch.bfloat16, memory_format=layout)
        optimizer = wrap(model, adamw(model.parameters()), store, master_weights=True)
        if numbers[0]:
            store.load(tmp_path)
        for number in numbers:
            steps(model, optimizer, [number], (2, 3, 4, 4), torch.bfloat16)
            if number == 1:
                store.save(tmp_path)
        return snapshot(model, optimizer)

    with create(backend, servers) as first, create(backend, servers) as second:
        assert_same(run(first, range(4)), run(second, range(2, 4)))
    with create(backend, servers) as store, refused("failed_precondition", "memory format"):
        run(store, range(2, 4), torch.contiguous_format)  # The key has the same shape.


@on_workers(2)
@pytest.mark.parametrize("compression", [None, "bf16"])
def test_a_save_between_backward_and_step_changes_nothing(compression, servers, tmp_path):
    def run(saves):
        torch.manual_seed(0)
        model = net()
        with create("distributed", servers, compression=compression) as store:
            optimizer = wrap(model, store=store)
            for number in range(4):
                torch.manual_seed(10 * number + rank())
                optimizer.zero_grad()
                loss_of(model[0] if rank() else model).backward()
                if saves:
                    store.save(tmp_path)
                optimizer.step()
            return snapshot(model, optimizer)

    assert_same(run(saves=True), run(saves=False))


@on_workers(2)
def test_a_state_dict_that_rank_0_has_just_loaded_is_saved(tmp_path):
    model, optimizer = start(0, "local")
    train(model, optimizer, range(3), my_share())
    expected = optimizer.state_dict()
    model, optimizer = start(0, "local")
    if rank() == 0:
        optimizer.load_state_dict(expected)
    optimizer.store.save(tmp_path)
    model, optimizer = start(0, "local")
    optimizer.store.load(tmp_path)
    assert_same(optimizer.state_dict(), expected)


@on_workers(2)
def test_optimizers_and_the_users_keys_share_one_checkpoint(tmp_path):
    def build(store):
        model = normalized_net()
        closed = wrap(model, store=store)
        closed.close()
        head, rest = model[3].parameters(), model[:3].parameters()
        return model, wrap(model, sgd(head), store), wrap(model, adamw(rest), store)

    def run(model, first, second):
        for number in range(2):
            second.zero_grad()
            steps(model, first, [number])
            second.step()
        return snapshot(model, first, second)

    with create("local") as store:
        job = build(store)
        store.init("mine", torch.arange(3))
        run(*job)
        store.save(tmp_path, [1, "a"])
        expected = run(*job)
    assert json.loads((tmp_path / "manifest.json").read_text())["metadata"] == '[1, "a"]'
    with create("local") as store:
        job = build(store)
        assert store.load(tmp_path) == [1, "a"]
        assert store.pull("mine").tolist() == [0, 1, 2]
        assert_same(run(*job), expected)


@on_workers(2)
def test_a_table_with_its_own_store_goes_with_its_optimizer(servers, tmp_path):
    @contextlib.contextmanager
    def job(seed):
        with create("distributed", servers) as own, create("local") as store:
            yield start(seed, store, table=lambda *shape: Embedding(*shape, store=own))

    with job(0) as (model, optimizer):
        train(model, optimizer, range(1), my_share())
        optimizer.store.save(tmp_path)
        for call in (model.table.store.save, model.table.store.load):
            with refused("failed_precondition", "on that optimizer.store"):
                call(tmp_path)
        train(model, optimizer, range(1, 3), my_share())
        expected = snapshot(model, optimizer)
    with job(1) as (model, optimizer):
        optimizer.store.load(tmp_path)
        train(model, optimizer, range(1, 3), my_share())
        assert_same(snapshot(model, optimizer), expected)


def test_a_table_that_no_optimizer_trains_is_an_ordinary_key(tmp_path):
    saved, loaded = (Embedding(5, 2, store="local") for _ in range(2))
    saved.store.save(tmp_path)
    loaded.store.load(tmp_path)
    assert_same(loaded.state_dict(), saved.state_dict())


@on_workers(1)
def test_async_mode_resumes(servers, tmp_path):
    def run(store, numbers):
        model = normalized_net()
        optimizer = wrap(model, adamw(model.parameters()), store)
        if numbers[0]:
            store.load(tmp_path)
        for number in numbers:
            steps(model, optimizer, [number])
            if number == 1:
                store.save(tmp_path)
        return snapshot(model)

    first, second = (create("distributed", servers, mode="async") for _ in range(2))
    with first, second:
        assert_same(run(first, range(4)), run(second, range(2, 4)))


def flip_a_byte(folder, pattern):
    (file,) = folder.glob(pattern)
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@on_workers(2)
def test_a_damaged_checkpoint_changes_nothing(tmp_path):
    with create("device") as store:
        model, optimizer = start(0, store)
        train(model, optimizer, range(2), my_share())
        store.save(tmp_path / "good")
        train(model, optimizer, range(2, 3), my_share())
        before = snapshot(model, optimizer)
        with refused("not_found", "nowhere"):
            store.load(tmp_path / "nowhere")
        for number, damage in enumerate(
            [
                lambda copy: flip_a_byte(copy, "tensors-*/momentum.safetensors"),
                lambda copy: flip_a_byte(copy, "parts/*-model/*/value.safetensors"),
                lambda copy: flip_a_byte(copy, "parts/*-tables1/*/squares.safetensors"),
                lambda copy: shutil.rmtree(copy / "parts"),
            ]
        ):
            if rank() == 0:
                damage(shutil.copytree(tmp_path / "good", tmp_path / str(number)))
            with refused("data_loss", None):
                store.load(tmp_path / str(number))
            assert_same(snapshot(model, optimizer), before)


@on_workers(2)
def test_a_failed_save_leaves_the_old_checkpoint_whole(tmp_path):
    with create("device") as store:
        model, optimizer = start(0, store)
        store.save(tmp_path)
        files, before = sorted(tmp_path.rglob("*")), snapshot(model, optimizer)
        train(model, optimizer, range(2), my_share())
        full = gradkv.Error("resource_exhausted", "No space left on device")
        disk = mock.patch.object(gradkv._core.LockedFolder, "sync", side_effect=full)
        with disk, refused("resource_exhausted", "No space"):
            store.save(tmp_path)
        if rank() == 0:
            assert sorted(tmp_path.rglob("*")) == files
        with refused("invalid_argument", "Not a directory"):
            store.save(tmp_path / "manifest.json")
        store.load(tmp_path)
        assert_same(snapshot(model, optimizer), before)


@contextlib.contextmanager
def once_before(name, act, of=parts):
    """Does that just before the first call of a function of `parts`."""
    real, acts = getattr(of, name), [act]

    def hooked(*arguments):
        if acts:
            acts.pop()()
        return real(*arguments)

    with mock.patch.object(of, name, hooked):
        yield
    assert not acts


def test_a_signal_handler_cannot_save_half_of_a_load(tmp_path):
    model, optimizer = start(0, "local")
    train(model, optimizer, range(2))
    optimizer.store.save(tmp_path)
    expected = snapshot(model, optimizer)
    model, optimizer = start(1, "local")

    def handler(*_):
        with refused("failed_precondition", "under way"):
            optimizer.store.save(tmp_path)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with once_before("read_tensor", lambda: signal.raise_signal(signal.SIGUSR1)):
            optimizer.store.load(tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same(snapshot(model, optimizer), expected)


def test_another_thread_cannot_step_in_a_save(tmp_path):
    model, optimizer = start(0, "local")
    train(model, optimizer, range(2))
    expected = snapshot(model, optimizer)

    def step():
        with ThreadPoolExecutor() as pool, refused("failed_precondition", "under way"):
            pool.submit(optimizer.step).result()

    with once_before("finish", step, parts.NewParts):
        optimizer.store.save(tmp_path)
    optimizer.store.load(tmp_path)
    assert_same(snapshot(model, optimizer), expected)


def test_a_checkpoint_that_is_replaced_in_a_load_is_not_called_damaged(tmp_path):
    writer, reader = (start(seed, "local")[1] for seed in range(2))
    writer.store.save(tmp_path, 1)
    replace = once_before("lone_store", lambda: writer.store.save(tmp_path, 2))
    with replace, refused("failed_precondition", "Load it again"):
        reader.store.load(tmp_path)
    assert reader.store.load(tmp_path) == 2


def test_parts_of_killed_and_refused_saves_do_not_pile_up(tmp_path):
    _, optimizer = start(0, "local")
    optimizer.store.save(tmp_path)
    before = sorted(tmp_path.glob("parts/*"))
    shutil.copytree(before[0], parts.path(tmp_path, "0" * 16, parts.MODEL))
    seen = []
    with once_before("finish", lambda: seen.extend(tmp_path.glob("parts/*-model")), parts.NewParts):
        optimizer.store.save(tmp_path)
    assert seen == before

    (foreign := tmp_path / "foreign").mkdir()
    (foreign / "manifest.json").write_text("{}")
    with refused("already_exists", "manifest.json"):
        optimizer.store.save(foreign)
    assert not list(foreign.glob("parts/*"))


def test_a_file_system_that_cannot_sync_a_folder_takes_a_save(tmp_path):
    _, optimizer = start(0, "local")
    with mock.patch("os.fsync", side_effect=OSError(errno.EINVAL, "Invalid argument")):
        optimizer.store.save(tmp_path, 1)
    assert optimizer.store.load(tmp_path) == 1


@on_workers(2)
def test_an_expanded_buffer_loads(tmp_path):
    model = net()
    row = torch.arange(3)
    model.register_buffer("positions", row.expand(2, 3))
    optimizer = wrap(model)
    optimizer.store.save(tmp_path)
    row.zero_()
    optimizer.store.load(tmp_path)
    assert model.positions.tolist() == [[0, 1, 2]] * 2


def other_groups(model):
    return adamw([{"params": model[0].parameters()}, {"params": model[2].parameters()}])


MISFITS = {
    "AdamW in the checkpoint, and SGD here": lambda: wrap(net()),
    r"float32\[8, 6\] in the checkpoint, and bfloat16": lambda: wrap_adamw(net().bfloat16()),
    r'"1.weight": absent in the checkpoint': lambda: wrap_adamw(normalized_net()),
    "number of groups: 1 in": lambda: wrap(model := net(), other_groups(model)),
    '"2.bias" in group 0': lambda: wrap(model := net(), adamw(model[0].parameters())),
    "master_weights": lambda: wrap_adamw(net(), master_weights=True),
}


def wrap_adamw(model, **options):
    return wrap(model, adamw(model.parameters()), **options)


@on_workers(2)
def test_a_checkpoint_of_another_job_is_refused(tmp_path):
    optimizer = wrap_adamw(net())
    optimizer.store.save(tmp_path)
    for difference, build in MISFITS.items():
        optimizer = build()
        before = snapshot(optimizer._replica.model, optimizer)
        with refused("failed_precondition", difference):
            optimizer.store.load(tmp_path)
        assert_same(snapshot(optimizer._replica.model, optimizer), before)

    with create("local") as store:
        with refused("failed_precondition", "[Ww]rap"):
            store.load(tmp_path)
        store.save(tmp_path / "plain")
        optimizer = wrap_adamw(net(), store=store)  # So the load has made no key.
        with refused("failed_precondition", "before wrapping"):
            store.load(tmp_path / "plain")
        with mock.patch.dict(record.HEADER, version=2):
            store.save(tmp_path / "newer")
        with refused("failed_precondition", "version 2 .* version 1"):
            store.load(tmp_path / "newer")


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return 1


class WithOwnStateDict(torch.optim.NAdam):
    def state_dict(self):
        return super().state_dict() | {"more": 1}


@on_workers(2)
def test_what_no_checkpoint_can_hold_is_refused(tmp_path):
    def assert_refused(store, code, fix):
        for call in (store.save, store.load):
            with refused(code, fix):
                call(tmp_path)

    for optimizer in (
        wrap(model := net(), WithOwnStateDict(model.parameters())),
        wrap(WithExtraState(2, 2)),
    ):
        assert_refused(optimizer.store, "unimplemented", r"state_dict\(\)")

    model = net()
    optimizer = wrap(model)
    store = optimizer.store
    with optimizer.join():
        assert_refused(store, "failed_precondition", "outside that block")
    with mock.patch.object(store, "_training_step", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            steps(model, optimizer, [0])
        assert_refused(store, "failed_precondition", "was interrupted")
    steps(model, optimizer, [0])
    second = wrap(net(), store=store)
    if rank() == 1:
        second.close()
    assert_refused(store, "failed_precondition", r"close\(\) on every rank")
    for each in (optimizer, second):
        each.close()
    assert_refused(store, "failed_precondition", "before closing")
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_for_every_part_and_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    _, optimizer = start(0, "local")
    optimizer.store.save("~/run", 7)
    assert optimizer.store.load("~/run") == optimizer.store.load(tmp_path / "home/run") == 7
    for call in (optimizer.store.save, optimizer.store.load):
        with refused("invalid_argument", "URL"):
            call("s3://bucket/run")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    optimizer.store.save("./~/run", 8)
    assert (optimizer.store.load("./~/run"), optimizer.store.load("~/run")) == (8, 7)
