"""A host's workers have one copy of the weights, and each sees it as its own."""

import gc
import io
import mmap
import os
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradkv
from support.torch_training import bits, refused, wrap
from support.torch_workers import on_workers, rank, world_size

SIZE = 1 << 16


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:" in line
    raise AssertionError("the tensor is in no mapping")


def private_bytes(tensor):
    """As the kernel counts them, in the mapping that has the tensor."""
    inside = False
    for words in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            start, end = (int(edge, 16) for edge in words[0].split("-"))
            inside = start <= tensor.data_ptr() < end
        elif inside and words[0] == "Anonymous:":
            return int(words[1]) << 10
    raise AssertionError("the tensor is in no mapping")


def trained(*values, store="local"):
    copies = (value if isinstance(value, nn.Parameter) else value.clone() for value in values)
    model = nn.ParameterList(copies if values else [torch.zeros(SIZE)])
    return model, wrap(model, torch.optim.SGD(model.parameters(), lr=1), store)


def step(model, optimizer, slope=1):
    """Takes 1.5 times `slope` from every weight."""
    optimizer.zero_grad()
    sum(slope * (rank() + 1) * weight.sum() for weight in model).backward()
    optimizer.step()


@on_workers(2)
def test_weights_of_any_dtype_and_layout_move():
    model, optimizer = trained(
        torch.zeros(SIZE),
        torch.zeros(SIZE, dtype=torch.bfloat16),
        torch.zeros(16, 16, 16, 16).to(memory_format=torch.channels_last),
    )
    for _ in range(2):
        step(model, optimizer)
        assert all(is_shared(weight) for weight in model)
    assert [weight.unique().item() for weight in model] == [-3] * 3
    assert model[2].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("holder", ["view", "numpy", "share_memory_"])
@on_workers(2)
def test_a_weight_whose_memory_others_see_stays_where_it_is(holder):
    array = np.zeros(SIZE, np.float32)
    weight = nn.Parameter(torch.from_numpy(array) if holder == "numpy" else torch.zeros(SIZE))
    if holder == "share_memory_":
        weight.share_memory_()
    view = weight.detach()[:1] if holder == "view" else None
    address = weight.data_ptr()
    step(*trained(weight))
    assert weight.data_ptr() == address
    assert weight.unique().item() == -1.5
    assert view is None or view.item() == -1.5


@pytest.mark.parametrize(
    ("access", "offset", "moves"),
    [(mmap.ACCESS_COPY, 0, True), (mmap.ACCESS_COPY, 1, True), (mmap.ACCESS_WRITE, 0, False)],
)
@on_workers(2)
def test_a_weight_in_a_file_moves_unless_the_file_sees_its_changes(access, offset, moves):
    with tempfile.TemporaryFile() as file:
        file.truncate(4 * SIZE + offset)
        mapping = mmap.mmap(file.fileno(), 0, access=access)
    weight = nn.Parameter(torch.frombuffer(mapping, dtype=torch.float32, offset=offset))
    step(*trained(weight))
    assert is_shared(weight) == moves
    assert weight.unique().item() == -1.5


@on_workers(2)
def test_a_weight_that_has_moved_out_still_trains():
    model, optimizer = trained()
    step(model, optimizer)
    model[0].data = model[0].data * 2
    step(model, optimizer)
    assert not is_shared(model[0])
    assert model[0].unique().item() == -4.5


@on_workers(2, 3)
def test_the_workers_hold_one_copy_of_everything_between_them():
    model = nn.ParameterList([torch.zeros(16 * SIZE), torch.zeros(4 * SIZE)])
    optimizer = wrap(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        step(model, optimizer)
    (ledger,) = optimizer.store.memory()
    assert ledger["peak"] == pytest.approx(16 * 20 * SIZE / world_size(), rel=0.01)
    assert private_bytes(model[0]) == 0


def read_into(weight):
    with Path("/dev/zero").open("rb", 0) as zeros:
        zeros.readinto(weight.detach().numpy()[:1])


EDITS = {
    ".data": lambda weight: weight.data[SIZE // 3].add_(1),
    "numpy": lambda weight: weight.detach().numpy()[-1:].fill(7),
    "a system call": read_into,
}


@pytest.mark.parametrize("moved", ["in", "out", "to another optimizer"])
@pytest.mark.parametrize("edit", EDITS)
@on_workers(2)
def test_one_ranks_edit_stays_its_own_and_the_step_finds_it(edit, moved):
    model, optimizer = trained()
    if moved == "out":
        model[0].data = model[0].data.clone()
    elif moved != "in":
        wrap(model).close()
    step(model, optimizer)
    if rank() == 1:
        EDITS[edit](model[0])
    optimizer.store.barrier()
    assert len(model[0].unique()) == 1 + rank()
    with refused("failed_precondition", '"0" differs between ranks 0 and 1'):
        step(model, optimizer)
    optimizer.sync_weights()
    step(model, optimizer)
    assert model[0].unique().item() == -3


@on_workers(2)
def test_an_edit_on_every_rank_counts_and_its_pages_are_shared_again():
    model, optimizer = trained(torch.zeros(SIZE), torch.zeros(3))
    expected = torch.zeros(SIZE)
    for number in range(40):
        for weight in (model[0].data, expected) if number < 4 else ():
            weight[number * 9000 : SIZE - 5].mul_(2)
        step(model, optimizer)
        assert torch.equal(model[0], expected.sub_(1.5))
    assert private_bytes(model[0]) == 0


@on_workers(2)
def test_an_edit_outlasts_steps_that_leave_its_weight_alone():
    model, optimizer = trained(torch.zeros(3), torch.zeros(3))
    model[0].data.fill_(5)
    for _ in range(3):
        step(model[1:], optimizer)
    step(model, optimizer)
    assert [weight.unique().item() for weight in model] == [3.5, -6]


@pytest.mark.parametrize("ranks", [(0, 1), (1,)])
@on_workers(2)
def test_memory_that_a_weight_has_left_keeps_its_values(ranks):
    model, optimizer = trained()
    step(model, optimizer)
    old = model[0].data
    if rank() in ranks:
        model[0].data = old.clone()
    for _ in range(2):
        step(model, optimizer)
    assert old.unique().item() == (-1.5 if rank() in ranks else -4.5)
    model[0].data = old.fill_(1)
    step(model, optimizer)
    assert model[0].unique().item() == -0.5


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@on_workers(2)
def test_each_forked_child_keeps_the_weights_of_its_moment():
    model, optimizer = trained()
    wait, go = os.pipe()
    children = []
    for steps in (1, 2):
        step(model, optimizer)
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(int(set(model[0].detach().numpy().tolist()) != {-1.5 * steps}))
        children.append(child)
    for _ in range(4):
        step(model, optimizer)
    assert (model[0].unique().item(), private_bytes(model[0])) == (-9, 0)
    optimizer.store.close()
    del model, optimizer
    gc.collect()
    os.write(go, b"go")
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]


class AllReduceInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        torch.distributed.all_reduce(torch.zeros(1))
        return gradient


@on_workers(2)
def test_the_wait_for_a_slow_rank_ends_if_that_rank_waits_for_this_one():
    store = gradkv.create("local", timeout=4)
    model, optimizer = trained(torch.zeros(3), torch.zeros(80 * SIZE), store=store)
    loss = AllReduceInBackward.apply(model[0].sum())
    (loss + model[1].sum() if rank() == 0 else loss).backward()
    optimizer.step()
    assert [weight.unique().item() for weight in model] == [-1, -0.5]


@on_workers(2)
def test_few_gradients_wait_for_a_slow_rank():
    model, optimizer = trained(*[torch.zeros(16 * SIZE)] * 24)  # 4 MiB each.
    made, most = [], []

    def count(gradient):
        made.append(weakref.ref(gradient.untyped_storage()))
        most.append(sum(each() is not None for each in made))

    for weight in model:
        weight.register_hook(count)
    loss = sum((weight * (rank() + 1)).sum() for weight in model)
    time.sleep(0.3 * rank())
    loss.backward()
    assert 1 <= max(most) <= 8
    assert not any(each() is not None for each in made)
    optimizer.step()
    assert {weight.unique().item() for weight in model} == {-1.5}


@on_workers(2)
def test_weights_outlive_the_store_and_are_saved_alone():
    model, optimizer = trained(torch.zeros(SIZE), torch.zeros(3))
    step(model, optimizer)
    before = bits([*model, model[0].grad])
    optimizer.store.close()
    del optimizer
    gc.collect()
    assert bits([*model, model[0].grad]) == before
    file = io.BytesIO()
    torch.save(model[1], file)
    assert file.tell() < 4096
