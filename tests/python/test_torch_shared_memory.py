"""Under `local`, weights move to where their owners use them in place."""

import gc
import io
import mmap
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradkv
from support.torch_training import bits, wrap
from support.torch_workers import on_workers, rank

SIZE = 1 << 16


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:" in line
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


@on_workers(2)
def test_what_does_not_fit_under_the_limit_stays_outside():
    store = gradkv.create("local", memory_limit=7 * SIZE)
    model, optimizer = trained(store=store)
    step(model, optimizer)
    assert not is_shared(model[0])
    assert model[0].unique().item() == -1.5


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
