"""A small Gluon job whose data depends only on the step and the part of the batch."""

import mxnet as mx
import numpy as np
from mxnet import gluon

ROWS, WIDTH, PART = 40, 6, 4

# Decay and clipping are both strong enough for their order to matter.
HARSH = {"wd": 0.1, "clip_gradient": 0.05}
OPTIMIZERS = {
    "sgd": ("sgd", {"learning_rate": 0.3, **HARSH}),
    "momentum": ("sgd", {"learning_rate": 0.3, "momentum": 0.8, **HARSH}),
    "momentum-eager": ("sgd", {"momentum": 0.8, "lazy_update": False, **HARSH}),
    "nag": ("nag", {"learning_rate": 0.3, "momentum": 0.8, **HARSH}),
    "nag-plain": ("nag", {"learning_rate": 0.3, **HARSH}),
    "rmsprop": ("rmsprop", {"learning_rate": 0.02, "epsilon": 1e-4, **HARSH}),
    "centered": ("rmsprop", {"learning_rate": 0.02, "centered": True, "clip_weights": 0.4}),
    "adam": ("adam", {"learning_rate": 0.02, "epsilon": 1e-3, "begin_num_update": 2, **HARSH}),
    "adam-eager": ("adam", {"learning_rate": 0.02, "lazy_update": False}),
    "adagrad": ("adagrad", {"learning_rate": 0.1, "eps": 1e-3, "clip_gradient": 0.05}),
    "ftrl": ("ftrl", {"lamda1": 0.001}),  # The store has no rule for it.
}
TABLES = {
    "dense": lambda: gluon.nn.Embedding(ROWS, WIDTH),
    "sparse_grad": lambda: gluon.nn.Embedding(ROWS, WIDTH, sparse_grad=True),
    "row_sparse": lambda: gluon.contrib.nn.SparseEmbedding(ROWS, WIDTH),
}


class Job:
    """Computes `parts` of each batch, one on each context. A batch has `of` parts."""

    def __init__(self, kvstore, optimizer, table, parts=(0, 1, 2), of=3, **options):
        self.parts, self.of = parts, of
        self.contexts = [mx.cpu(i) for i in range(len(parts))]
        self.net = gluon.nn.Sequential(prefix="net_")
        with self.net.name_scope():
            self.net.add(TABLES[table](), gluon.nn.Dense(3, in_units=2 * WIDTH))
        self.parameters = list(self.net.collect_params().values())
        random = np.random.default_rng(0)
        for parameter in self.parameters:
            values = random.uniform(-0.5, 0.5, parameter.shape)
            parameter.initialize(ctx=self.contexts)
            parameter.set_data(mx.nd.array(values).tostype(parameter._stype))
        self.net[1].bias.wd_mult, self.net[1].weight.lr_mult = 0, 0.5
        name, settings = OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
        settings = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.7), **settings}
        settings["lr_scheduler"].base_lr = settings.setdefault("learning_rate", 0.1)
        options = {"update_on_kvstore": True, **options}
        self.trainer = gluon.Trainer(self.parameters, name, settings, kvstore, **options)

    def train(self, steps, size=lambda step: PART):
        for step in steps:
            losses = []
            for part, context in zip(self.parts, self.contexts, strict=True):
                random = np.random.default_rng([step, part])
                ids = mx.nd.array(random.integers(0, ROWS, (size(step), 2)), context)
                target = mx.nd.array(random.normal(size=(size(step), 3)), context)
                with mx.autograd.record():
                    losses.append((self.net(ids) - target).square())
            mx.autograd.backward(losses)
            self.trainer.step(size(step) * self.of)
        return self

    def weights(self):
        """Of the last context, and of the store for a row_sparse table."""
        arrays = [
            p._reduce() if p._stype != "default" else p.list_data()[-1] for p in self.parameters
        ]
        return np.concatenate([array.asnumpy().ravel() for array in arrays])


def assert_close(ours, theirs, tolerance=2e-6):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)
