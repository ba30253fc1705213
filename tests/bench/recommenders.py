"""Training steps on tables, with uniform ids and with a long tail. Run it under torchrun.

one      a large table, plain and pooled, beside DDP with sparse gradients
many     26 pooled tables beside TorchRec's shardings, under row-wise Adagrad
servers  the same on a server: a lookup for each, one for all, and with prefetch
memory   a large table under row-wise Adagrad
"""

import contextlib
import itertools
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from turns import held_bytes, in_turns, parser_for, report, run_part

import gradkv
import gradkv.torch
from gradkv.torch import DistributedOptimizer, RowWiseAdagrad
from support.servers import Server

ROWS, WIDTH, LR = 5_000_000, 64, 0.1
TABLES, TABLE_ROWS, BAGS, BAG = 26, 200_000, 2048, 4
STEPS = 5  # In a turn, since gradkv's may end before its rows are updated.
ONES = gradkv.Constant(1)


def batches(kind, rows, shape):
    """In the long tail an id's frequency is inverse to its number."""
    random = np.random.default_rng(dist.get_rank())
    draws = random.random((8 * STEPS, *shape))
    ids = draws * rows if kind == "uniform" else rows**draws - 1
    return itertools.cycle(torch.from_numpy(ids.astype(np.int64)))


def turn(forward, optimizer, ids, finish=lambda: None):
    def steps():
        for batch in itertools.islice(ids, STEPS):
            optimizer.zero_grad()
            forward(batch).square().sum().backward()
            optimizer.step()
        finish()

    return steps


def settle(*tables):
    """Waits for their updates."""
    return lambda: gradkv.torch.lookup(*[(each, torch.zeros(1, 1, dtype=int)) for each in tables])


def times(ways, options):
    return {
        name: [round(q / STEPS, 1) for q in ms]
        for name, ms in in_turns(ways, options.turns).items()
    }


def one(options):
    torch.sparse.check_sparse_tensor_invariants.disable()
    for name, shape in [("Embedding", (8192,)), ("EmbeddingBag", (4096, 20))]:
        ours = getattr(gradkv.torch, name)(ROWS, WIDTH, initializer=ONES)
        optimizer = DistributedOptimizer(torch.optim.Adagrad(ours.parameters(), LR, eps=1e-3), ours)
        theirs = getattr(nn, name).from_pretrained(
            torch.ones(ROWS, WIDTH), freeze=False, sparse=True
        )
        ddp = (
            DistributedDataParallel(theirs, init_sync=False),
            torch.optim.Adagrad(theirs.parameters(), LR, eps=1e-3),
        )
        for kind in ("uniform", "long tail"):
            ways = {
                "gradkv": turn(ours, optimizer, batches(kind, ROWS, shape), settle(ours)),
                "DDP": turn(*ddp, batches(kind, ROWS, shape)),
            }
            report(table=name, ids=kind, ms=times(ways, options))
        with torch.no_grad():
            some = torch.cat([torch.arange(4096), torch.arange(0, ROWS, 61)])[:, None]
            torch.testing.assert_close(ours(some), theirs(some), rtol=1e-4, atol=1e-4)
        optimizer.store.close()
        del ours, optimizer, theirs, ddp, ways


def many_tables(store):
    bags = [
        gradkv.torch.EmbeddingBag(TABLE_ROWS, WIDTH, mode="sum", initializer=ONES)
        for _ in range(TABLES)
    ]
    model = nn.ModuleList(bags)
    optimizer = DistributedOptimizer(RowWiseAdagrad(model.parameters(), LR, eps=1e-3), model, store)
    return (
        bags,
        optimizer,
        lambda ids: torch.cat(gradkv.torch.lookup(*zip(bags, ids, strict=True)), 1),
    )


def torchrec_way(sharding):
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, planner

    names = [f"table{number}" for number in range(TABLES)]
    start = {"weight_init_min": 1.0, "weight_init_max": 1.0}
    configs = [
        torchrec.EmbeddingBagConfig(TABLE_ROWS, WIDTH, n, feature_names=[n], **start) for n in names
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": LR, "eps": 1e-3}
    )
    constraints = dict.fromkeys(
        names, planner.ParameterConstraints([sharding], ["fused"], min_partition=WIDTH // 2)
    )
    topology = planner.Topology(dist.get_world_size(), "cpu")
    plan = planner.EmbeddingShardingPlanner(
        topology, BAGS, constraints=constraints
    ).collective_plan(bags)
    model = DistributedModelParallel(bags, device=torch.device("cpu"), plan=plan)
    lengths = torch.full([TABLES * BAGS], BAG, dtype=torch.int32)

    def forward(ids, in_order=False):
        pooled = model(torchrec.KeyedJaggedTensor(names, ids.flatten(), lengths=lengths))
        return torch.cat([pooled[name] for name in names], 1) if in_order else pooled.values()

    return forward, model.fused_optimizer


def many(options):
    bags, optimizer, forward = many_tables("local")
    peers = {sharding: torchrec_way(sharding) for sharding in ("table_wise", "column_wise")}
    for kind in ("uniform", "long tail"):
        ids = [batches(kind, TABLE_ROWS, (TABLES, BAGS, BAG)) for _ in range(3)]
        ways = {"gradkv": turn(forward, optimizer, ids.pop(), settle(*bags))}
        ways |= {name: turn(*peer, ids.pop()) for name, peer in peers.items()}
        report(ids=kind, ms=times(ways, options))
    with torch.no_grad():
        batch = next(batches("long tail", TABLE_ROWS, (TABLES, BAGS, BAG)))
        torch.testing.assert_close(
            forward(batch), peers["table_wise"][0](batch, in_order=True), rtol=1e-3, atol=1e-3
        )


def with_gpu_time(forward, ms):
    """A pause stands for the layers on a GPU, which leave the CPU free."""

    def paused(batch):
        pooled = forward(batch)
        time.sleep(ms / 1000)
        return pooled

    return paused


def servers(options):
    with contextlib.ExitStack() as stack:
        address = [stack.enter_context(Server()).address if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(address)
        store = stack.enter_context(gradkv.create("distributed", servers=address))
        bags, optimizer, together = many_tables(store)
        ids = batches("uniform", TABLE_ROWS, (TABLES, options.bags, 1))
        pairs = itertools.pairwise(batches("uniform", TABLE_ROWS, (TABLES, options.bags, 1)))

        def apart(batch):
            return torch.cat([bag(each) for bag, each in zip(bags, batch, strict=True)], 1)

        def ahead(pair):
            pooled = together(pair[0])
            for bag, each in zip(bags, pair[1], strict=True):
                bag.prefetch(each)
            return pooled

        ways = {"apart": (apart, ids), "together": (together, ids), "prefetched": (ahead, pairs)}
        for gpu_ms in (0, 50):
            turns = {
                name: turn(with_gpu_time(forward, gpu_ms), optimizer, source, settle(*bags))
                for name, (forward, source) in ways.items()
            }
            report(gpu_ms=gpu_ms, ms=times(turns, options))
        store.barrier()


def memory(_):
    def trained(rows):
        table = gradkv.torch.EmbeddingBag(rows, WIDTH)
        optimizer = DistributedOptimizer(RowWiseAdagrad(table.parameters()), table)
        turn(table, optimizer, batches("uniform", rows, (4096, 2)), settle(table))()
        return optimizer

    trained(1000)  # PyTorch loads much at the first step.
    before, optimizer = held_bytes(), trained(ROWS)
    report(times_the_table=(held_bytes() - before) / (ROWS * WIDTH * 4))
    optimizer.store.close()


def main():
    parts = {part.__name__: part for part in (one, many, servers, memory)}
    parser = parser_for(__doc__, parts, turns=7)
    parser.add_argument("--bags", type=int, default=256, help="in a batch on servers")
    run_part(parts, parser.parse_args())


if __name__ == "__main__":
    main()
