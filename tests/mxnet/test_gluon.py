"""Gluon and Module train through gradkv as they do through MXNet's own local store."""

import pickle

import mxnet as mx
import numpy as np
import pytest
from gluon_support import OPTIMIZERS, ROWS, TABLES, WIDTH, Job, assert_close
from mxnet import gluon
from plan_support import plan

from support.errors import raises


def uneven(step):
    return 3 + step % 2


# https://github.com/apache/mxnet/issues/12713
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_weights_end_the_same(create, optimizer, table):
    kv = create()
    ours = Job(kv, optimizer, table).train(range(5), uneven)
    theirs = Job("local", optimizer, table).train(range(5), uneven)
    assert_close(ours.weights(), theirs.weights())
    has_state = kv.store.memory()[0]["optimizer_state"] > 0
    assert has_state == (optimizer not in ("sgd", "nag-plain", "ftrl"))


def test_adagrad_keeps_its_decay_out_of_the_history(create):
    optimizer = ("adagrad", {"wd": 0.1, "clip_gradient": 0.05})
    ours, theirs = (Job(kv, optimizer, "dense").train(range(4)) for kv in (create(), "local"))
    assert_close(ours.weights(), theirs.weights())


@pytest.mark.parametrize("table", TABLES)
def test_on_emulated_gpus(create, table):
    kv = create("device", devices=["emu:0", "emu:1", "emu:2"])
    ours, theirs = (Job(each, "adam", table).train(range(4)) for each in (kv, "local"))
    assert_close(ours.weights(), theirs.weights())


@pytest.mark.parametrize("table", ["dense", "sparse_grad"])
def test_the_trainer_may_update_by_itself(create, table):
    ours, theirs = (
        Job(kv, "adam", table, update_on_kvstore=False).train(range(4))
        for kv in (create(), "local")
    )
    assert_close(ours.weights(), theirs.weights())


@pytest.mark.parametrize("table", ["dense", "row_sparse"])
@pytest.mark.parametrize("optimizer", ["momentum", "nag", "rmsprop", "centered", "adam", "ftrl"])
def test_a_job_moves_to_mxnet_and_back(create, tmp_path, optimizer, table):
    weights, states = str(tmp_path / "net.params"), str(tmp_path / "net.states")
    job = Job(create(), optimizer, table).train([0, 1])
    for kv, steps in (("local", [2, 3]), (create(), [4, 5])):
        job.net.save_parameters(weights)
        job.trainer.save_states(states)
        job = Job(kv, optimizer, table)
        job.net.load_parameters(weights, job.contexts)
        job.trainer.load_states(states)
        job.train(steps)
    assert_close(job.weights(), Job("local", optimizer, table).train(range(6)).weights())


def test_steps_that_mxnet_counted_on_another_gpu_carry_over(create, tmp_path):
    theirs = Job("local", "adam", "dense").train([0, 1])
    theirs.net.save_parameters(str(tmp_path / "params"))
    states, optimizer = pickle.loads(theirs.trainer._kvstore._updater.get_states(True))
    optimizer._all_index_update_counts[3] = {1: optimizer._all_index_update_counts[0].pop(1)}
    (tmp_path / "states").write_bytes(pickle.dumps((states, optimizer)))
    ours = Job(create(), "adam", "dense")
    ours.net.load_parameters(str(tmp_path / "params"), ours.contexts)
    ours.trainer.load_states(str(tmp_path / "states"))
    assert_close(ours.train([2]).weights(), theirs.train([2]).weights())


@pytest.mark.parametrize("optimizer", ["adam", "ftrl"])
def test_parameters_may_be_loaded_in_the_middle_of_training(create, tmp_path, optimizer):
    def run(kv):
        job = Job(kv, optimizer, "dense").train([0])
        job.net.save_parameters(str(tmp_path / "params"))
        job.train([1, 2]).net.load_parameters(str(tmp_path / "params"), job.contexts)
        return job.train([3, 4]).weights()

    assert_close(run(create()), run("local"))


@pytest.mark.parametrize("optimizer", ["sgd", "ftrl"])
def test_setting_another_parameter_keeps_a_row_sparse_table(create, optimizer):
    job = Job(create(), optimizer, "row_sparse").train([0])
    for step in (1, 2):
        before = job.weights()
        job.net[1].bias.set_data(mx.nd.full(3, step))
        assert_close(job.weights(), [*before[:-3], step, step, step], 0)
        job.train([step])


def test_a_table_that_was_last_pulled_whole_keeps_the_step_after_that(create):
    job = Job(create(), "sgd", "row_sparse", parts=[0])
    with mx.autograd.record():
        loss = job.net(mx.nd.arange(ROWS).reshape(-1, 2))
    loss.backward()
    job.trainer.step(1)
    before = job.weights()
    job.net[1].bias.set_data(job.net[1].bias.data())
    assert_close(job.weights(), before, 0)


def test_a_row_sparse_table_is_set_whole_or_not_at_all(create, tmp_path):
    kv = create()
    job = Job(kv, "sgd", "row_sparse").train([0])
    job.net.save_parameters(str(tmp_path / "params"))
    saved, table = job.weights(), job.net[0].weight
    trained = job.train([1]).weights()
    table.set_data(table.row_sparse_data(mx.nd.array([1, 2])) * 2)
    with raises("invalid_argument", "every row"):
        job.train([2])
    assert_close(kv.store.pull(0).ravel(), trained[: ROWS * WIDTH], 0)
    job.net.load_parameters(str(tmp_path / "params"), job.contexts)
    assert_close(job.weights(), saved)
    table.set_data(mx.nd.sparse.row_sparse_array((np.zeros((ROWS, WIDTH), "f"), range(ROWS))))
    assert not job.weights()[: ROWS * WIDTH].any()


@pytest.mark.parametrize("table", ["dense", "row_sparse"])
def test_a_second_trainer_is_refused_and_changes_nothing(create, table):
    kv = create()
    first = Job(kv, "adam", table).train([0])
    with raises("already_exists", "each Trainer"):
        Job(kv, "sgd", table).train([0])
    assert_close(first.train([1]).weights(), Job("local", "adam", table).train([0, 1]).weights())


def test_trainers_that_share_an_optimizer_are_told_apart(create):
    kv, optimizer = create(), mx.optimizer.SGD()
    first, second = (Job(None, "sgd", "dense") for _ in range(2))
    for job in first, second:
        job.trainer = gluon.Trainer(job.parameters, optimizer, kvstore=kv)
    second.train([0])
    with raises("already_exists", "each Trainer"):
        first.train([0])


def test_a_new_trainer_of_the_same_parameters_may_take_over(create):
    def run(kv):
        job = Job(kv, "adam", "dense").train([0])
        job.trainer = gluon.Trainer(job.parameters, "rmsprop", kvstore=kv)
        return job.train([1]).weights()

    assert_close(run(create()), run("local"))


@pytest.mark.skipif(mx.context.num_gpus() > 0, reason="MXNet sees a GPU")
def test_device_serves_cpu_contexts_and_says_so(create, caplog):
    ours, theirs = (Job(kv, "adam", "dense").train([0, 1]) for kv in (create("device"), "device"))
    assert_close(ours.weights(), theirs.weights())
    assert caplog.text.count("no GPU") == 1


def test_convolutions_train_after_inference_has_reordered_their_weights(create):
    def run(kv):
        contexts = [mx.cpu(0), mx.cpu(1)]
        net = gluon.nn.Conv2D(16, 3)  # Its shape is deferred to the first call.
        net.initialize(mx.init.Constant(0.01), contexts)
        net.hybridize()
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9}, kv)
        for step in range(3):
            batch = np.random.default_rng(step).normal(size=(2, 16, 5, 5))
            parts = gluon.utils.split_and_load(batch, contexts)
            with mx.autograd.record():
                losses = [net(part).square().mean() for part in parts]
            mx.autograd.backward(losses)
            for part in parts:
                net(part)
            trainer.step(2)
        return net(parts[1]).asnumpy()

    assert_close(run(create()), run("local"), 1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "adadelta"])
def test_with_mxnets_numpy_arrays(create, optimizer):
    @mx.util.use_np
    def run(kv):
        contexts = [mx.cpu(0), mx.cpu(1)]
        net = gluon.nn.Dense(2, in_units=3)
        net.initialize(mx.init.One(), contexts)
        trainer = gluon.Trainer(net.collect_params(), optimizer, {}, kv)
        for _ in range(2):
            with mx.autograd.record():
                losses = [net(mx.np.ones((2, 3), ctx=context)).sum() for context in contexts]
            mx.autograd.backward(losses)
            trainer.step(4)
        return net.weight.data(contexts[1]).asnumpy()

    assert_close(run(create()), run("local"))


def test_module(create):
    def run(kv):
        random = np.random.default_rng(0)
        data = mx.io.NDArrayIter(random.normal(size=(24, 5)), random.integers(0, 3, 24), 8)
        scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
        module = mx.mod.Module(
            mx.sym.SoftmaxOutput(scores, name="softmax"), context=[mx.cpu(0), mx.cpu(1)]
        )
        module.fit(
            data,
            kvstore=kv,
            optimizer="nag",
            optimizer_params={"learning_rate": 0.2, "momentum": 0.9, "wd": 0.1},
            initializer=mx.init.Constant(0.1),
            num_epoch=2,
        )
        return np.concatenate(
            [array.asnumpy().ravel() for array in module.get_params()[0].values()]
        )

    assert_close(run(create()), run("local"))


def test_plan_reads_what_gluon_saves(create, tmp_path):
    Job(create(), "adam", "row_sparse").train([0]).net.save_parameters(str(tmp_path / "n.params"))
    answer = plan(tmp_path / "n.params")
    assert (answer["keys"], answer["parameters"]) == (3, ROWS * WIDTH + 3 * 2 * WIDTH + 3)
