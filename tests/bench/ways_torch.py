"""PyTorch's ways: an exchange over gloo, then torch.optim, plain or sharded."""

import pattern
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from way import Way

VARIANTS = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def join(rank, workers, folder):
    """Returns the workers' barrier."""
    torch.set_num_threads(1)
    torch.optim.SGD([torch.empty(1)])  # The first one imports much, which is no way's memory.
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=workers)
    return dist.barrier


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def tensors(sizes, period):
    return pattern.fill([torch.empty(size) for size in sizes], period)


def cut(flat, piece):
    """`piece` is "whole", or a size such as "4 MiB" or "256 KiB"."""
    if piece == "whole":
        return [flat]
    count, unit = piece.split()
    return flat.split(int(count) * {"KiB": 2**10, "MiB": 2**20}[unit] // flat.element_size())


def make_optimizer(task, weights, variant):
    options = pattern.OPTIONS[task.rule] | VARIANTS[variant]
    return getattr(torch.optim, task.rule)(weights, **options)


class _Yield(torch.autograd.Function):
    @staticmethod
    def forward(context, gradients, *_weights):
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context, _):
        return None, *vars(context).pop("gradients")  # Autograd keeps what nobody else holds.


class Model(nn.Module):
    """Its forward makes new gradients, and its backward only hands them to autograd."""

    def __init__(self, task):
        super().__init__()
        self._task = task
        self.weights = nn.ParameterList(map(torch.clone, tensors(task.sizes, pattern.WEIGHTS)))

    def forward(self):
        gradients = tensors(self._task.sizes, pattern.gradient(self._task.rank))
        return _Yield.apply(gradients, *self.weights)


class Exchange(Way):
    """A way whose `weights` must end as torch.optim's would."""

    def __init__(self, task, weights):
        self.task, self.weights = task, weights

    def check(self, steps):
        expected = pattern.torch_weights(self.task.rule, self.task.workers, steps)
        pattern.require(self.weights, expected)


class HandOver(Way):
    """What the ways that begin at `backward` pay before they see a gradient."""

    def __init__(self, task):
        self._task, self._model, self._loss = task, Model(task), None

    def prepare(self):
        self._model.zero_grad()
        self._loss = self._model()

    def step(self):
        self._loss.backward()

    def check(self, _steps):
        pattern.require([w.grad for w in self._model.weights], pattern.gradient(self._task.rank))


class Ddp(Exchange):
    def __init__(self, task, optimizer_for):
        model = Model(task)
        super().__init__(task, list(model.weights))
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
        self._optimizer = optimizer_for(self.weights)

    def prepare(self):
        self._optimizer.zero_grad()
        self._loss = self._ddp()

    def step(self):
        self._loss.backward()
        self._optimizer.step()


class Flat(Exchange):
    """The least that DDP could do: the gradients are in one buffer, and divided, beforehand."""

    def __init__(self, task, optimizer_for, piece, all_reduce):
        super().__init__(task, tensors(task.sizes, pattern.WEIGHTS))
        self._flat = torch.empty(sum(task.sizes))
        for weight, view in zip(self.weights, self._flat.split(task.sizes), strict=True):
            weight.requires_grad_().grad = view
        self._pieces, self._all_reduce = cut(self._flat, piece), all_reduce
        self._optimizer = optimizer_for(self.weights)

    def prepare(self):
        pattern.fill([self._flat], pattern.gradient(self.task.rank) / self.task.workers)

    def step(self):
        self._all_reduce(self._pieces)
        self._optimizer.step()


def _all_reduce(pieces):
    for pending in [dist.all_reduce(piece, async_op=True) for piece in pieces]:
        pending.wait()


def _over_gloo(task, exchange, optimizer_for):
    if exchange == "DDP":
        return Ddp(task, optimizer_for)
    return Flat(task, optimizer_for, exchange.removeprefix("flat, "), _all_reduce)


def gloo(task, exchange, optimizer):
    return _over_gloo(task, exchange, lambda weights: make_optimizer(task, weights, optimizer))


def zero(task, exchange, optimizer, parameters_as_bucket_view):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow, and only needed here.

    def sharded(weights):
        return ZeroRedundancyOptimizer(
            weights,
            getattr(torch.optim, task.rule),
            parameters_as_bucket_view=parameters_as_bucket_view,
            **pattern.OPTIONS[task.rule] | VARIANTS[optimizer],
        )

    return _over_gloo(task, exchange, sharded)
