"""A worker that is lost at each collective call of a step, against a replay in one process.

Every kind of gradient must have the contributors that the survivor logs for its backward pass.
"""

import contextlib
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradkv
import gradkv.torch
from support.processes import HANG_TIMEOUT_S
from support.servers import addresses

STEPS, PASSES, LOST_IN = 4, 2, 1


class Net(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.table, self.ones_table = embedding(12, 4), embedding(12, 4)
        self.sparse = nn.Embedding(12, 4, sparse=True)
        self.twice = nn.Linear(4, 4)
        self.thawed = nn.Linear(4, 4).requires_grad_(False)
        self.wide = nn.Linear(4, 1, dtype=torch.float64)
        self.second = nn.Linear(4, 4)
        self.large = nn.Parameter(torch.zeros(1 << 18))  # It fills the bucket of `twice`.

    def forward(self, step, number, rank):
        seed = torch.Generator().manual_seed(100 * step + 10 * number + rank)
        ids = torch.randint(12, (6,), generator=seed)
        self.thawed.requires_grad_(step >= LOST_IN)
        x = self.table(ids) + self.sparse(ids)
        if rank == 1 and number == 0:
            x = x + self.ones_table(ids)
        for _ in range(2):  # Its gradient grows after its bucket has left.
            x = checkpoint(self.twice, x, use_reentrant=True).tanh() + self.large[:4]
        return (self.wide(self.second(self.thawed(x)).double())[:, 0] - ids % 3).square().mean()

    def optimizers(self):
        first = [p for n, p in self.named_parameters() if not n.startswith(("second", "table"))]
        groups = first, self.second.parameters(), self.table.parameters()
        return [torch.optim.SGD(each, 0.05) for each in groups]


class Lost(BaseException):
    pass


def lose_at(store, call):
    calls, gather = itertools.count(), store._all_gather

    def counted(*arguments):
        if next(calls) == call:
            store._abandon()
            raise Lost
        return gather(*arguments)

    store._all_gather = counted


def work(rank, options, weights, call, syncs):
    with gradkv.create("distributed", rank=rank, **options) as store:
        model, log = Net(gradkv.torch.Embedding), []
        model.load_state_dict(weights)
        optimizers = [
            gradkv.torch.DistributedOptimizer(o, model, store) for o in model.optimizers()
        ]
        try:
            for step in range(STEPS):
                if rank == 1 and step == LOST_IN:
                    lose_at(store, call)
                for number in range(PASSES):
                    with contextlib.nullcontext() if syncs else optimizers[0].no_sync():
                        model(step, number, rank).backward()
                    log += [optimizers[0].contributors] * syncs
                for optimizer in optimizers:
                    optimizer.step()
                log += [optimizers[0].contributors] * (0 if syncs else PASSES)
                model.zero_grad(set_to_none=step != 2)
        except Lost:
            return None
        return log, model.state_dict()


def replay(weights, log):
    model, log = Net(nn.Embedding), iter(log)
    model.load_state_dict(weights)
    optimizers = model.optimizers()
    for step in range(STEPS):
        for number, ranks in zip(range(PASSES), log, strict=False):
            for rank in ranks:
                (model(step, number, rank) / len(ranks)).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("syncs", "counts"), [(True, {0, 1, 2, 3}), (False, {0, 2, 4})])
def test_all_gradients_of_a_pass_have_its_contributors(start_server, syncs, counts):
    options = {"servers": addresses([start_server(), start_server()]), "name": "store"}
    options |= {"world_size": 2, "min_workers": 1, "timeout": HANG_TIMEOUT_S}
    torch.manual_seed(0)
    weights, counted = Net(nn.Embedding).state_dict(), set()
    for call in range(100):
        options["job"] = uuid.uuid4().hex
        with ThreadPoolExecutor(2) as pool:
            runs = [pool.submit(work, rank, options, weights, call, syncs) for rank in range(2)]
        (log, final), _ = (each.result() for each in runs)
        torch.testing.assert_close(final, replay(weights, log), msg=lambda m, at=call: f"{at}: {m}")
        counted.add(log.count([0, 1]) - LOST_IN * PASSES)
        if len(counted) == len(counts):
            break
    assert counted == counts


def test_a_scaler_that_is_not_shared_is_refused_before_anyone_joins(start_server):
    options = {"servers": addresses([start_server()]), "job": uuid.uuid4().hex, "name": "store"}

    def step(rank):
        with gradkv.create("distributed", rank=rank, world_size=2, min_workers=1, **options) as kv:
            model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
            inner = torch.optim.SGD(model.parameters())
            outer = gradkv.torch.DistributedOptimizer(inner, model, kv)
            scaler.scale(model(torch.ones(1))).backward()
            with pytest.raises(gradkv.Error, match=r"share_with_joiners\(scaler\)"):
                scaler.step([inner, outer][rank])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(step, range(2)))
