"""gradkv.torch.Embedding, against nn.Embedding(sparse=True) under DistributedDataParallel."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradkv
from gradkv.torch import Embedding
from support.servers import Server
from support.torch_training import assert_close, assert_ranks_agree, refused, wrap
from support.torch_workers import on_workers, rank, two_hosts

ROWS, WIDTH = 2503, 7  # Large enough to be cut.
IDS = torch.tensor([[1, 2], [2, 9]])

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(scope="module")
def address():
    with Server() as server:
        yield server.address


def store_of(backend, address=None):
    options = {"device": {"devices": [f"emu:{rank()}"]}, "distributed": {"servers": address}}
    return gradkv.create(backend, timeout=30, **options.get(backend, {}))


class Net(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, ids):
        return self.head(self.table(ids) * self.table(ids.flip(0).int())).square().mean()


def batch():
    """Few ids, so that they repeat within a lookup, between lookups and between ranks."""
    return torch.randint(12, [3, 4]) * (ROWS // 11)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.1, lr_decay=0.1, eps=1e-3)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(forward, optimizer, clip=lambda: None):
    torch.manual_seed(rank())
    for step in range(4):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for _ in range(1 + step % 2):
            forward(batch()).backward()
        clip()
        optimizer.step()


def twins(padding_idx=None, **options):
    """A net under DDP, and one for gradkv with the same weights."""
    torch.manual_seed(rank())
    model = Net(Embedding(ROWS, WIDTH, padding_idx=padding_idx, **options))
    twin = Net(nn.Embedding(ROWS, WIDTH, padding_idx=padding_idx, sparse=True))
    twin.load_state_dict(model.state_dict())
    return model, DistributedDataParallel(twin)


def clip_by_hand(model, limit):
    """clip_grad_norm_ takes no sparse gradient."""
    norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
    assert norm > limit
    for parameter in model.parameters():
        parameter.grad *= limit / (norm + 1e-6)


@pytest.mark.parametrize(
    ("backend", "own"),
    [("local", False), ("device", False), ("device", True), ("distributed", False)],
)
@on_workers(3)
def test_it_trains_as_a_sparse_embedding_under_ddp(backend, own, address):
    store = store_of(backend, address)
    for rule, limit, padding_idx in [(sgd, None, None), (adagrad, None, 0), (adagrad, 0.05, None)]:
        model, ddp = twins(padding_idx, store=store if own else None)
        optimizer, expected = wrap(model, rule(model), store, max_grad_norm=limit), rule(ddp)
        train(model, optimizer)
        train(ddp, expected, lambda: limit and clip_by_hand(ddp, limit))  # noqa: B023

        assert model.table.store.type == ("local" if backend == "device" and not own else backend)
        assert_ranks_agree(model.state_dict().values())
        if rank() == 1:  # Alone.
            assert_close(model.state_dict(), ddp.module.state_dict())
            assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])
            with torch.no_grad():
                assert_close(model(IDS), ddp.module(IDS))


@on_workers(2)
def test_a_gradient_that_is_not_zeroed_stays_clipped():
    model, ddp = twins()
    for forward, optimizer in [
        (model, wrap(model, sgd(model), max_grad_norm=0.05)),
        (ddp, sgd(ddp)),
    ]:
        torch.manual_seed(rank())
        for _ in range(3):
            forward(batch()).backward()
            if forward is ddp:
                clip_by_hand(ddp, 0.05)
            optimizer.step()
    assert_close(model.state_dict(), ddp.module.state_dict())


@on_workers(3)
def test_beside_device_across_hosts_the_table_is_on_the_hosts_servers():
    model, ddp = twins()
    with two_hosts():
        optimizer = wrap(model, adagrad(model), store_of("device"))
    train(model, optimizer)
    train(ddp, adagrad(ddp))
    assert model.table.store.type == "distributed"
    assert_close(model.state_dict(), ddp.module.state_dict())


@on_workers(1, 2)
def test_a_checkpoint_of_torchs_resumes_before_or_after_wrapping():
    _, ddp = twins()
    expected = adagrad(ddp)
    train(ddp, expected)
    weights, state = copy.deepcopy((ddp.module.state_dict(), expected.state_dict()))
    train(ddp, expected)
    for before in (True, False):
        model = Net(Embedding(ROWS, WIDTH))
        if before and rank() == 0:
            model.load_state_dict(weights)
        optimizer = wrap(model, adagrad(model))
        if not before:
            model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        train(model, optimizer)
        assert_close(model.state_dict(), ddp.module.state_dict())


@pytest.mark.parametrize("backend", ["local", "device", "distributed"])
@on_workers(2)
def test_a_table_of_several_windows_is_loaded_and_read_whole(backend, address):
    table = Embedding(70_001, 61, store=store_of(backend, address), initializer=gradkv.Constant())
    whole = torch.arange(70_001 * 61.0).view(-1, 61)
    table.load_state_dict({"weight": whole + rank()})
    assert table.state_dict()["weight"].equal(whole)


@on_workers(2)
def test_the_default_rows_follow_rank_0s_seed_and_differ_between_tables():
    def two_tables(seed):
        torch.manual_seed(seed)
        model = nn.ModuleList([Embedding(ROWS, WIDTH), Embedding(ROWS, WIDTH, store="local")])
        wrap(model, sgd(model))
        return torch.stack(list(model.state_dict().values()))

    tables = two_tables(rank())
    assert tables.equal(two_tables(0))
    assert not tables.equal(two_tables(1))
    assert not tables[0].equal(tables[1])
    assert (tables.mean(), tables.std()) == pytest.approx((0, 1), abs=0.02)


@on_workers(2)
def test_a_rank_with_no_lookup_counts_as_zero_and_no_worker_holds_the_table():
    table = Embedding(10**5, 16, initializer=gradkv.Constant(1))
    optimizer = wrap(table, sgd(table))
    if rank() == 1:
        table(IDS).sum().backward()
    optimizer.step()
    assert table(torch.tensor([0, 1, 2]))[:, 0].tolist() == pytest.approx([1, 0.95, 0.9])
    assert table.store.memory()[0]["weights"] == pytest.approx(10**5 * 16 * 4 / 2, rel=0.01)


@on_workers(2)
def test_a_second_optimizer_trains_the_table_where_the_first_cannot():
    model, ddp = twins()
    with refused("unimplemented", "table.weight"):
        wrap(model, torch.optim.Adamax(model.parameters()))
    dense = wrap(model, torch.optim.Adamax(model.head.parameters()))
    ours = [dense, wrap(model, adagrad(model.table))]
    theirs = [torch.optim.Adamax(ddp.module.head.parameters()), adagrad(ddp.module.table)]
    for ids in [batch(), batch()]:
        for forward, optimizers in [(model, ours), (ddp, theirs)]:
            forward.zero_grad()
            forward(ids).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_close(model.state_dict(), ddp.module.state_dict())


@pytest.mark.parametrize("repeats", [False, True])
@on_workers(2)
def test_one_rank_throwing_away_a_tables_gradient_is_refused(repeats):
    table = Embedding(10, 3, initializer=gradkv.Constant(1))
    optimizer = wrap(table, sgd(table))
    table(IDS).sum().backward()
    if rank() == 1:
        optimizer.zero_grad()
        if repeats:
            table(IDS).sum().backward()
    with refused("failed_precondition", 'rank 1 threw away the gradient of "weight"'):
        optimizer.step()
    assert moved_rows(table) == []
    optimizer.zero_grad()
    table(IDS).sum().backward()
    optimizer.step()
    assert table(torch.tensor(1)).tolist() == pytest.approx([0.9] * 3)


@on_workers(2)
def test_all_may_throw_away_a_pass_in_which_only_one_looked_rows_up():
    model = Net(Embedding(10, WIDTH, initializer=gradkv.Constant(1)))
    optimizer = wrap(model, sgd(model))
    (model(IDS) if rank() else model.head(torch.ones(WIDTH)).sum()).backward()
    optimizer.zero_grad()
    model(torch.tensor([5])).backward()
    optimizer.step()
    assert moved_rows(model.table) == [5]


def test_a_pickle_from_the_first_release_loads_and_trains():
    table = torch.load(Path(__file__).parent / "data/embedding-v1.pt", weights_only=False)
    assert table.state_dict()["weight"].tolist() == [[1, 1], [0.5, 0.5], [1, 1]]
    optimizer = wrap(table, sgd(table))
    table(torch.tensor(2)).sum().backward()
    optimizer.step()
    assert moved_rows(table) == [1, 2]


@on_workers(2)
def test_in_async_mode_each_ranks_rows_count_once(address):
    store = gradkv.create("distributed", servers=address, mode="async", timeout=30)
    table = Embedding(10, 3, initializer=gradkv.Constant(1), padding_idx=9)
    optimizer = wrap(table, sgd(table), store)
    for _ in range(1 + 2 * rank()):
        optimizer.zero_grad()
        table(IDS).sum().backward()
        optimizer.step()
    table(IDS)  # Waits for this rank's own rows.
    store.barrier()
    assert table(torch.tensor([0, 1, 2, 9]))[:, 0].tolist() == pytest.approx([1, 0.8, 0.6, 0])


@on_workers(2)
def test_loading_a_stored_table_on_one_rank_alone_is_an_error():
    table = Embedding(10, 3, store="local")
    with refused("failed_precondition", "barrier" if rank() else "load_state_dict"):
        table.store.barrier() if rank() else table.load_state_dict(table.state_dict())


@on_workers(2)
def test_ddp_and_mismatched_stores_are_refused():
    ddp = DistributedDataParallel(Net(Embedding(ROWS, WIDTH)))
    with refused("failed_precondition", "no DistributedDataParallel"):
        ddp(IDS)

    ddp = DistributedDataParallel(Net(Embedding(ROWS, WIDTH, store="local")))
    with refused("failed_precondition", "no DistributedDataParallel"):
        train(ddp, sgd(ddp))

    alone = gradkv.create("local", rank=0, world_size=1, job=f"alone-{id(ddp)}-{rank()}")
    model = Net(Embedding(ROWS, WIDTH, store=alone))
    with refused("invalid_argument", "rank 0 of 1 in an Embedding's store"):
        wrap(model, sgd(model))


@pytest.fixture
def table(kv):
    return Embedding(10, 3, store=kv, initializer=gradkv.Constant(1))


def moved_rows(table):
    return (table.state_dict()["weight"] != 1).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    "zero",
    [
        lambda table, optimizer: optimizer.zero_grad(),
        lambda table, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda table, optimizer: table.zero_grad(),
        lambda table, optimizer: table.zero_grad(set_to_none=False),
        lambda table, optimizer: torch._foreach_zero_([table.weight.grad]),
    ],
)
def test_zero_grad_cancels_the_backward_passes_before_it(table, zero):
    optimizer = wrap(table, sgd(table))
    table(IDS).sum().backward()
    rows = table(torch.tensor(5))
    zero(table, optimizer)
    rows.sum().backward()
    optimizer.step()
    assert moved_rows(table) == [5]


def test_freezing_and_backward_passes_for_other_inputs_train_nothing(table):
    optimizer = wrap(table, sgd(table))
    scale = torch.ones((), requires_grad=True)
    (table(IDS) * scale).sum().backward(inputs=[scale])
    torch.autograd.grad((table(IDS) * scale).sum(), scale)
    rows = table(IDS)
    table.requires_grad_(False)
    rows.sum().backward()
    assert not table(IDS).requires_grad
    optimizer.step()
    assert moved_rows(table) == []

    table.requires_grad_(True)
    checkpoint(table, IDS, use_reentrant=False).sum().backward(inputs=list(table.parameters()))
    optimizer.step()
    assert moved_rows(table) == [1, 2, 9]


def test_a_frozen_table_outside_the_optimizer_gets_a_store_too():
    model = Net(Embedding(10, WIDTH, initializer=gradkv.Constant(1)).requires_grad_(False))
    wrap(model, sgd(model.head))
    assert model.table(IDS).equal(torch.ones(2, 2, WIDTH))


def test_a_compiled_model_trains(table):
    model = nn.Sequential(table, nn.Tanh())
    optimizer = wrap(model, sgd(model))
    torch.compile(model, backend="eager")(IDS).sum().backward()
    optimizer.step()
    assert moved_rows(table) == [1, 2, 9]


def test_conversions_before_the_table_is_stored_choose_its_dtype():
    table = Embedding(10, 3, device="meta", initializer=gradkv.Constant(1), padding_idx=7)
    table.to_empty(device="cpu").bfloat16()
    optimizer = wrap(table, sgd(table))
    table(IDS).sum().backward()
    table.cpu()
    optimizer.step()
    assert table(IDS).dtype == table.state_dict()["weight"].dtype == torch.bfloat16
    assert moved_rows(table) == [1, 2, 7, 9]
    assert not table(torch.tensor(7)).any()


def test_a_later_conversion_serves_lookups_but_not_training(table):
    table.half()
    with torch.inference_mode():
        assert_close(table(IDS), torch.ones(2, 2, 3, dtype=torch.half))
    with refused("failed_precondition", "dtype="):
        table(IDS)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_its_own_rows_and_can_be_trained(table, duplicate):
    unstored = Embedding(10, 3, padding_idx=-1)
    assert_close(duplicate(unstored).state_dict(), unstored.state_dict())
    assert not unstored.state_dict()["weight"][9].any()

    optimizer = wrap(table, sgd(table))
    table(torch.tensor(0)).sum().backward()
    optimizer.step()
    twin = duplicate(table)
    assert twin(torch.tensor(0)).tolist() == pytest.approx([0.9] * 3)
    optimizer = wrap(twin, sgd(twin))
    twin(torch.tensor(4)).sum().backward()
    optimizer.step()
    assert (moved_rows(table), moved_rows(twin)) == ([0], [0, 4])


def test_load_state_dict_reports_as_torchs_does(table):
    result = table.load_state_dict({"other": torch.ones(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight"], ["other"])
    with pytest.raises(RuntimeError, match=r"size mismatch for weight.*\[9, 3\]"):
        table.load_state_dict({"weight": torch.zeros(9, 3)})
    assert moved_rows(table) == []
    table.load_state_dict({"weight": torch.eye(3, 10, dtype=torch.double).T}, assign=True)
    assert table(torch.arange(10)).equal(torch.eye(10, 3))


MISSES = {
    "unwrapped SGD": lambda t: sgd(t).step(),
    "unwrapped foreach Adam": lambda t: torch.optim.Adam(t.parameters(), foreach=True).step(),
    "nn.init": lambda t: nn.init.normal_(t.weight),
    "xavier": lambda t: nn.init.xavier_uniform_(t.weight),
    ".data.normal_": lambda t: t.weight.data.normal_(),
    ".data =": lambda t: setattr(t.weight, "data", torch.ones(10, 3)),
    "new weight": lambda t: (setattr(t, "weight", nn.Parameter(torch.ones(10, 3))), t(IDS)),
    "export": lambda t: t.weight.detach().cpu().numpy(),
    "indexing": lambda t: t.weight[0],
    "L2 penalty": lambda t: t.weight.square().sum(),
    "tied head": lambda t: nn.functional.linear(torch.ones(3), t.weight),
    "scores": lambda t: torch.ones(2, 3) @ t.weight.T,
    "cdist": lambda t: torch.cdist(torch.ones(2, 3), t.weight),
    "einsum": lambda t: torch.einsum("bd,nd->bn", [torch.ones(2, 3), t.weight]),
    "broadcasting": lambda t: torch.ones(2, 1, 3) - t.weight.data.half(),
    "keyword": lambda t: torch.mv(vec=torch.ones(3), input=t.weight),
    "out=": lambda t: torch.zeros(0, 3, out=t.weight.data),
    "orthogonal": lambda t: nn.init.orthogonal_(t.weight),
    "kaiming": lambda t: nn.init.kaiming_normal_(t.weight),
    "len": lambda t: len(t.weight),
    "iteration": lambda t: list(t.weight),
    "saved copy": lambda t: saved_and_loaded(t.weight.detach().cpu()),
    "saved alone": lambda t: (saved_and_loaded(t), saved_and_loaded(dict(t.named_parameters()))),
    "finite .grad": lambda t: t.weight.grad.isfinite(),
    "autograd.grad": lambda t: torch.autograd.grad(t(IDS).sum(), t.weight),
    "3-norm": lambda t: nn.utils.clip_grad_norm_(t.parameters(), 1, 3),
    "clip_grad_value_": lambda t: nn.utils.clip_grad_value_(t.parameters(), 1),
    "shifted .grad": lambda t: t.weight.grad.data.add_(2),
    "new .grad": lambda t: (setattr(t.weight, "grad", torch.ones(0, 3)), t(IDS).sum().backward()),
}


@pytest.mark.parametrize("miss", MISSES)
def test_what_would_miss_the_table_is_refused(table, miss):
    table(IDS).sum().backward()
    with refused("failed_precondition", "placeholder|stands for"):
        MISSES[miss](table)


def test_what_needs_no_rows_works():
    model = Net(Embedding(10, WIDTH, sparse=True)).to("cpu", torch.bfloat16, non_blocking=True)
    weight = model.table.weight
    for rule in (torch.optim.Adagrad, torch.optim.AdamW, torch.optim.RMSprop):
        rule(model.parameters()).zero_grad()
    assert sum(p.numel() for p in model.parameters()) == 2 * WIDTH + 2
    assert f"size=(0, {WIDTH})" in f"{weight}"
    for like in (torch.ones(2).to(weight), torch.ones(2).type_as(weight), weight.new_ones(2)):
        assert_close(like + 1, torch.full([2], 2, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("ids", "match"),
    [
        (torch.tensor([0, 10]), "id 10 is outside"),
        (torch.tensor([-1, 3]), "id -1 is outside"),
        (torch.ones(2), "not torch.float32"),
        (torch.ones(2, dtype=torch.bool), "not torch.bool"),
        ([1], "not list"),
    ],
)
def test_bad_ids_are_refused(table, ids, match):
    with refused("invalid_argument", match):
        table(ids)
    assert table(torch.empty(0, 2, dtype=torch.uint8)).shape == (0, 2, 3)


@pytest.mark.parametrize(
    "wrong",
    [
        {"rows": 0},
        {"width": 2.0},
        {"padding_idx": 10},
        {"store": 1},
        {"sparse": False},
        {"initializer": nn.init.normal_},
        {"dtype": torch.int64},
        {"dtype": torch.float64},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_arguments_are_refused(wrong):
    with refused("invalid_argument", f"{next(iter(wrong))}|float64"):
        Embedding(**{"rows": 10, "width": 3} | wrong)
