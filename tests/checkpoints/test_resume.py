"""A run that is saved and loaded goes on as if it had never stopped, wherever it is loaded."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zoo
from checkpoint_support import (
    ALONE,
    BLOCK,
    DEVICE,
    LOCAL,
    SERVED,
    TOY,
    Job,
    Placement,
    eighths,
    on_each_backend,
    save_toy,
    shares,
    start_toy,
    toy_after,
    toy_state,
    train_toy,
)
from zoo import STEPS

import gradkv
from support.errors import raises


@functools.cache
def unbroken(steps):
    with Job() as job:
        job.each(zoo.start)
        job.each(zoo.train, range(steps))
        (found,) = job.each(zoo.arrays)
    zoo.expect_as_torch(found, steps)
    return zoo.bits(found)


def value(kv, key="w"):
    return kv.pull(key).tolist()


def step(kv, key="w", gradient=1):
    kv.push(key, shares(kv, np.full_like(kv.pull(key), gradient)))
    return value(kv, key)


# https://github.com/apache/mxnet/issues/15923
@on_each_backend
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_an_empty_store_resumes_bit_for_bit(placement, servers, folder, steps):
    with Job(placement, servers) as job:
        job.each(zoo.start)
        job.each(zoo.train, range(steps))
        job.save(folder)
    with Job(placement, servers) as job:
        assert job.load(folder) is None
        assert job.agreed(zoo.state) == unbroken(steps)
        job.each(zoo.train, range(steps, STEPS))
        assert job.agreed(zoo.state) == unbroken(STEPS)


@on_each_backend
@pytest.mark.parametrize("steps", [0, 3])
def test_a_save_changes_nothing_and_a_live_store_goes_back_to_it(placement, servers, folder, steps):
    with Job(placement, servers) as job:
        job.each(zoo.start)
        job.each(zoo.train, range(steps))
        job.save(folder)
        job.each(zoo.train, range(steps, STEPS))
        assert job.agreed(zoo.state) == unbroken(STEPS)
        job.each(zoo.train, [0])
        job.load(folder)
        assert job.agreed(zoo.state) == unbroken(steps)
        job.each(zoo.train, range(steps, STEPS))
        assert job.agreed(zoo.state) == unbroken(STEPS)


@on_each_backend
def test_a_load_replaces_other_rules_and_their_state(placement, servers, folder):
    with Job() as job:
        job.each(zoo.start)
        job.each(zoo.train, range(3))
        job.save(folder)

    def train_otherwise(kv):
        parts = zoo.ZOO[::-2]  # Some of the keys, and placed otherwise.
        zoo.start(kv, parts)
        rule = gradkv.RMSProp(momentum=0.5, centered=True, master_weights=True)
        trainable = [part.key for part in parts if part.dtype not in zoo.OTHER_DTYPES]
        kv.set_optimizer(rule, keys=trainable, reset=True)
        zoo.train(kv, [1], parts)

    with Job(placement, servers) as job:
        job.each(train_otherwise)
        job.load(folder)
        job.each(zoo.train, range(3, STEPS))
        assert job.agreed(zoo.state) == unbroken(STEPS)


# https://github.com/pytorch/pytorch/issues/65650
def test_each_step_may_run_on_other_workers_devices_and_servers(servers, folder):
    route = [
        Placement("distributed", 4, servers=2),
        Placement("distributed", 2, servers=3, host_sum=True),
        ALONE,
        Placement("device", 2, devices=3),
        Placement("auto", 3),
        Placement("auto", 2, devices=1),
    ]
    for number, placement in enumerate(route):
        with Job(placement, servers) as job:
            if number == 0:
                job.each(zoo.start)
            else:
                assert job.load(folder) == number
            job.each(zoo.train, [number])
            job.save(folder, number + 1)
    with Job(Placement("device", devices=5)) as job:
        job.load(folder)
        assert job.agreed(zoo.state) == unbroken(len(route))


@pytest.mark.parametrize(
    ("source", "target"), [(LOCAL, DEVICE), (DEVICE, SERVED), (SERVED, LOCAL)], ids=str
)
def test_keys_of_several_blocks_keep_every_bit(source, target, servers, folder):
    """Random bits include subnormals and NaNs. The odd sizes put block ends inside keys."""
    random = np.random.default_rng(0)
    sizes = {"int8": 3, "float16": BLOCK + 6, "float32": 2 * BLOCK + 12, "float64": BLOCK}
    values = [np.frombuffer(random.bytes(size), dtype).copy() for dtype, size in sizes.items()]
    values[1][np.isnan(values[1])] = np.nan  # In 16 bits, a load makes a signalling one quiet.
    with Job(source, servers) as job:
        job.each(gradkv.Store.init, list(sizes), values)
        job.save(folder)
    with Job(target, servers) as job:
        job.load(folder)
        for pulled in job.each(gradkv.Store.pull, list(sizes)):
            for theirs, ours in zip(pulled, values, strict=True):
                assert np.array_equal(theirs.view(np.uint8), ours.view(np.uint8))


@on_each_backend
def test_a_table_that_its_owners_built_resumes(placement, servers, folder):
    def push(kv, ids):
        kv.push_rows("table", ids, np.ones((len(ids), 8), np.float32))
        return kv.pull("table").tobytes()

    def start(kv):
        kv.init("table", shape=(5000, 8), initializer=gradkv.Normal(0.1, seed=1))
        kv.set_optimizer(gradkv.AdaGrad(rescale_grad=0.25, clip_gradient=0.75))
        push(kv, [1, 4999, 1])

    with Job(placement, servers) as job:
        job.each(start)
        job.save(folder)
        expected = job.agreed(push, [1, 2500, 1])
    with Job(placement, servers) as job:
        job.load(folder)
        assert job.agreed(push, [1, 2500, 1]) == expected


def test_rules_for_all_keys_and_by_name_keep_their_reach(folder):
    with gradkv.create("local") as kv:
        kv.init(["w", "loss"], [np.zeros(1, np.float32)] * 2)
        kv.set_optimizer(gradkv.Sum(), keys="loss")
        kv.set_optimizer(gradkv.SGD(lr=2))
        kv.save(folder)
    with gradkv.create("local") as kv:
        kv.load(folder)
        kv.init("later", np.zeros(1, np.float32))
        assert [step(kv, key) for key in ("w", "loss", "later")] == [[-2], [1], [-2]]
        kv.set_optimizer(gradkv.SGD(lr=3))
        assert [step(kv, key) for key in ("w", "loss", "later")] == [[-5], [1], [-5]]
        with raises("failed_precondition", "reset"):
            kv.set_optimizer(gradkv.Adam())


def test_a_loaded_key_with_no_rule_is_still_not_overwritten(folder):
    with gradkv.create("local") as kv:
        kv.init(["w", "bare"], [np.zeros(1, np.float32)] * 2)
        kv.set_optimizer(gradkv.SGD(), keys="w")
        kv.save(folder)
    with gradkv.create("local") as kv:
        kv.load(folder)
        with raises("failed_precondition", "this one has none"):
            step(kv, "bare")


@on_each_backend
def test_a_key_saved_with_no_rule_takes_the_stores_afresh(placement, servers, folder):
    with gradkv.create("local") as kv:
        kv.init(["w", "new"], [np.full(1, 10, np.float32)] * 2)
        kv.save(folder)

    def body(kv):
        kv.init("w", np.zeros(1, np.float32))
        kv.set_optimizer(gradkv.SGD(lr=1, momentum=0.5))
        step(kv, gradient=100)
        kv.load(folder)
        return [step(kv, key) for key in ("w", "w", "new", "new")]

    with Job(placement, servers) as job:
        assert job.agreed(body) == [[9], [7.5], [9], [7.5]]


def test_setting_the_same_rule_after_a_load_keeps_the_state(folder):
    save_toy(folder, 2)
    with Job(LOCAL) as job:
        job.load(folder)
        job.each(gradkv.Store.set_optimizer, gradkv.Adam(lr=0.1))
        job.each(train_toy, [2])
        assert job.agreed(toy_state) == toy_after(3)


@on_each_backend
def test_keys_that_the_checkpoint_lacks_stay_with_one_warning(placement, servers, folder, capfd):
    save_toy(folder, 2)

    def body(kv):
        kv.init(["head", "tail"], [np.zeros(1, np.float32)] * 2)
        kv.set_optimizer(gradkv.SGD(lr=1, momentum=0.5))
        step(kv, "head")
        kv.load(folder)
        return step(kv, "head"), toy_state(kv)

    with Job(placement, servers) as job:
        assert job.agreed(body) == ([-2.5], toy_after(2))
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "warn" in line]
    assert "head" in warning


@on_each_backend
def test_a_store_with_no_keys_saves_its_metadata_and_rule(placement, servers, folder):
    metadata = {"step": 2**70, "lr": 0.1, "text": 'a "b" \\ \n é \U0001f600 \udc80', "all": [None]}
    with Job(placement, servers) as job:
        job.each(gradkv.Store.set_optimizer, gradkv.SGD(lr=2))
        job.each(lambda kv: kv.save(folder, metadata if kv.rank == 0 else "ignored"))
    with Job(placement, servers) as job:
        assert job.load(folder) == metadata
        job.each(gradkv.Store.init, "w", np.zeros(1, np.float32))
        assert job.agreed(step) == [-2]


@on_each_backend
def test_open_calls_finish_before_a_save_and_a_load(placement, servers, folder):
    def open_calls(kv, steps):
        gradients = [
            [shares(kv, eighths(step + 1, shape)) for shape in TOY.values()] for step in steps
        ]
        return gradients, [kv.pushpull(list(TOY), each, wait=False) for each in gradients]

    def body(kv):
        start_toy(kv)
        _, before_save = open_calls(kv, range(8))
        kv.save(folder)
        assert all(handle.done() for handle in before_save)
        _, before_load = open_calls(kv, range(8))
        kv.load(folder)
        assert all(handle.done() for handle in before_load)
        return toy_state(kv)

    with Job(placement, servers) as job:
        assert job.agreed(body) == toy_after(8)


@pytest.mark.parametrize(
    "placement",
    [ALONE, Placement("device", devices=2), Placement("distributed", servers=2)],
    ids=str,
)
def test_a_save_is_one_cut_while_another_thread_pushes(placement, servers, tmp_path):
    """One call pushes both keys, so their values, state and step counts must all tell one round."""
    lengths = {"large": BLOCK // 4 + 1000, "small": 3}
    stop = threading.Event()

    def push(kv):
        gradients = [shares(kv, np.full(length, -1, np.float32)) for length in lengths.values()]
        for count in itertools.count(1):
            kv.push(list(lengths), gradients)
            kv.pull("large")
            if stop.is_set():
                return count

    with Job(placement, servers) as job, ThreadPoolExecutor(1) as thread:
        (kv,) = job.stores
        kv.init(list(lengths), [np.zeros(length, np.float32) for length in lengths.values()])
        kv.set_optimizer(gradkv.SGD(lr=1, momentum=1))
        pushes = thread.submit(push, kv)
        try:
            for number in range(3):
                step_before = kv.pull("small")[0]
                while kv.pull("small")[0] == step_before and not pushes.done():
                    pass
                kv.save(tmp_path / str(number))
        finally:
            stop.set()
        assert pushes.result() == kv._progress(["large"])[0][0]

    for number in range(3):
        with gradkv.create("local") as kv:
            kv.load(tmp_path / str(number))
            (steps,) = {steps for steps, _ in kv._progress(list(lengths))}
            assert steps > number
            for key, length in lengths.items():
                kv._read(key, "momentum", momentum := np.empty(length, np.float32))
                assert np.all(momentum == -steps)
                assert np.all(kv.pull(key) == steps * (steps + 1) / 2)


@pytest.mark.parametrize("options", [{"mode": "async"}, {"staleness": 8}], ids=str)
def test_async_mode_saves_every_push_however_uneven(servers, folder, options):
    length = 50_000

    def push(kv, times):
        for _ in range(times):
            kv.push("w", np.full(length, -1, np.float32))
            kv.push_rows("table", [length - 1], np.full(1, -1, np.float32))

    def body(kv):
        kv.init(["w", "table"], [np.zeros(length, np.float32)] * 2)
        kv.set_optimizer(gradkv.SGD(lr=1))
        push(kv, [7, 2][kv.rank])
        kv.save(folder)

    def totals(kv):
        kv.barrier()
        return np.unique(kv.pull("w")).tolist(), np.unique(kv.pull("table")).tolist()

    with Job(SERVED, servers, **options) as job:
        job.each(body)
        job.each(lambda kv: push(kv, [0, 3][kv.rank]))
        job.load(folder)
        assert job.agreed(totals) == ([9], [0, 9])
    with Job(SERVED, servers, **options) as job:
        job.load(folder)
        job.each(push, 1)
        job.each(gradkv.Store.pull, ["w", "table"])
        assert job.agreed(totals) == ([11], [0, 11])
    with gradkv.create("local") as kv:
        kv.load(folder)
        assert kv._progress(["w", "table"]) == [(9, []), (9, [])]


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compression_rounds_nothing_in_a_checkpoint(servers, folder, compression):
    with Job(SERVED, servers, compression=compression) as job:
        job.each(start_toy, 2)
        job.save(folder)
    with Job(SERVED, servers, compression=compression) as job:
        job.load(folder)
        job.each(train_toy, [2])
        assert job.agreed(toy_state) == toy_after(3)


@pytest.mark.parametrize("host_sum", [False, True])
def test_a_save_keeps_residuals_and_a_load_drops_them(servers, folder, host_sum):
    def push(kv):
        """It takes two of these to reach the threshold."""
        kv.push("w", np.full(1, 0.3 if kv.rank == 0 else 0, np.float32))
        return value(kv)

    def body(kv):
        kv.init("w", np.zeros(1, np.float32))
        kv.set_optimizer(gradkv.SGD(lr=1))
        history = push(kv)
        kv.save(folder)
        history += push(kv) + push(kv)
        kv.load(folder)
        return history + push(kv) + push(kv)

    placement = Placement("distributed", 2, servers=2, host_sum=host_sum)
    with Job(placement, servers, compression={"type": "2bit", "threshold": 0.5}) as job:
        assert job.agreed(body) == [0, -0.5, -0.5, 0, -0.5]


@on_each_backend
@pytest.mark.parametrize("made_by", ["init", "load"])
def test_a_mean_stays_a_mean_with_more_workers(placement, servers, folder, made_by):
    ones = np.ones(4, np.float32)
    with gradkv.create("local") as kv:
        kv.init("w", 0 * ones)
        kv.set_optimizer(gradkv.SGD(lr=0.5, rescale_grad=1))
        kv.save(folder)

    def resume(kv):
        if made_by == "init":
            kv.init("w", ones)
        kv.set_optimizer(gradkv.SGD(lr=8, rescale_grad=1 / kv.num_workers))
        kv.load(folder)
        kv.init("later", 0 * ones)
        kv.push(["w", "later"], [ones, ones])
        return [each.tolist() for each in kv.pull(["w", "later"])]

    with Job(placement, servers) as job:
        assert job.agreed(resume) == [[-0.5] * 4] * 2


def test_a_key_that_had_a_scale_of_its_own_keeps_it(folder):
    for resumes in (False, True):
        with gradkv.create("local") as kv:
            kv.set_optimizer(gradkv.SGD(lr=1, rescale_grad=0.25))
            if resumes:
                kv.load(folder)
            else:
                kv.init("w", np.zeros(1, np.float32))
                kv.set_optimizer(gradkv.SGD(lr=1), keys="w")
                kv.save(folder)
            kv.push("w", np.ones(1, np.float32))
            assert kv.pull("w").tolist() == [-1]
