"""Keys of every kind that a store can hold, their training, and what torch.optim makes of it."""

import ctypes
import zlib
from dataclasses import dataclass, field

import numpy as np
import torch
from checkpoint_support import eighths, shares

import gradkv

STEPS = 6
CUT = (907, 37)  # Cut among the owners in 16 bits too, and inside rows.
OTHER_DTYPES = ["float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
ARRAY_OF = {
    **dict.fromkeys(["square_avg", "exp_avg_sq", "sum"], "squares"),
    **dict.fromkeys(["momentum_buffer", "exp_avg"], "momentum"),
    **dict.fromkeys(["grad_avg", "max_exp_avg_sq"], "extra"),
}


@dataclass(frozen=True)
class Part:
    """One key. Its rule and options have torch.optim's names."""

    key: str
    rule: str = "Sum"
    options: dict = field(default_factory=dict)
    shape: tuple = (5, 3)
    dtype: str = "float32"
    master: bool = False
    rows: bool = False
    steps: range = range(STEPS)  # Those in which it is pushed.
    changes: dict = field(default_factory=dict)  # Options that hold from a step on.

    def options_at(self, step):
        changes = [change for first, change in self.changes.items() if first <= step]
        return self.options | {name: value for each in changes for name, value in each.items()}

    def optimizer_at(self, step):
        master = {"master_weights": True} if self.master else {}
        return getattr(gradkv, self.rule)(**self.options_at(step), **master)

    def numbers(self, step, shape):
        values = eighths(zlib.crc32(f"{self.key} {step}".encode()), shape)
        return np.asarray(values * 8 + 40).astype(self.dtype) if "int" in self.dtype else values

    def initial(self):
        return self.tensor(self.numbers(-1, self.shape))

    def gradient(self, step):
        """The sum over all sources, and the rows that it is for."""
        if not self.rows:
            return self.numbers(step, self.shape), None
        count = self.shape[0]
        ids = np.array([0, count - 1, step, step + 1, step + 1, count // 2, count // 3])
        return self.numbers(step, (len(ids), *self.shape[1:])), ids

    def tensor(self, array):
        return torch.from_numpy(array).to(getattr(torch, self.dtype))


RULES = {
    "SGD": {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.1, "alpha": 0.8, "eps": 0.1, "momentum": 0.7, "centered": True},
    "Adam": {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True, "maximize": True},
    "AdamW": {"lr": 1 / 3, "eps": 1e-3, "weight_decay": 0.3},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 2.0},
}
ZOO = [
    *(Part(name, name, options, CUT) for name, options in RULES.items()),
    *(Part(f"{name} rows", name, options, CUT, rows=True) for name, options in RULES.items()),
    *(Part(f"{name} defaults", name) for name in RULES),
    *(
        Part(f"{dtype} {master=} {rows=}", "Adam", {"lr": 0.01}, CUT, dtype, master, rows)
        for dtype in ("float16", "bfloat16")
        for master, rows in [(False, False), (True, False), (True, True)]
    ),
    *(Part(dtype, dtype=dtype) for dtype in OTHER_DTYPES),
    Part("cut int64", shape=CUT, dtype="int64"),
    Part("summed float32"),
    Part("scalar", "Adam", shape=()),
    Part("empty", "Adam", shape=(0,)),
    Part("no columns", "SGD", RULES["SGD"], shape=(3, 0)),
    Part("nesterov", "SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    Part("schedule", "Adam", changes={0: {"lr": 0.3}, 2: {"lr": 0.1}, 5: {"lr": 0.02}}),
    Part("every other step", "Adam", {"lr": 0.1}, steps=range(0, STEPS, 2)),
    Part("never pushed", "AdamW", steps=range(0)),
    # Dampening spares the first gradient, so state that is absent differs from zeros.
    Part("starts late", "SGD", RULES["SGD"], CUT, steps=range(4, STEPS)),
    Part("gains momentum", "SGD", {"lr": 0.1, "dampening": 0.5}, changes={4: {"momentum": 0.9}}),
    Part("rests momentum", "SGD", RULES["SGD"], changes={2: {"momentum": 0}, 4: {"momentum": 0.5}}),
]


def start(kv, parts=ZOO):
    kv.init([part.key for part in parts], [part.initial() for part in parts])
    for part in parts:
        kv.set_optimizer(part.optimizer_at(-1), keys=part.key)


def train(kv, steps, parts=ZOO):
    """It names a rule only where that changes, and leaves its last pushes open."""
    for step in steps:
        for part in parts:
            if step in part.changes:
                kv.set_optimizer(part.optimizer_at(step), keys=part.key)
            if step in part.steps:
                total, ids = part.gradient(step)
                mine = [part.tensor(share) for share in shares(kv, total)]
                if part.rows:
                    kv.push_rows(part.key, [ids] * len(mine), mine)
                else:
                    kv.push(part.key, mine)


def arrays(kv, parts=ZOO):
    """Collective. By key, its step count and each array that has been written."""
    keys = [part.key for part in parts]
    values = [torch.empty(part.shape, dtype=getattr(torch, part.dtype)) for part in parts]
    kv.pull(keys, out=values)
    found = {key: {"value": value} for key, value in zip(keys, values, strict=True)}
    for part, (steps, written) in zip(parts, kv._progress(keys), strict=True):
        found[part.key]["steps"] = torch.tensor(steps)
        for array in written:
            kv._read(part.key, array, out := torch.empty(part.shape))
            found[part.key][array] = out
    return found


def bits(found):
    """What `arrays` gave, in a form that compares exactly."""
    return {
        (key, array): zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        for key, tensors in found.items()
        for array, tensor in tensors.items()
        if tensor.numel() > 0 or array == "value"  # Servers keep no state for an empty key.
    }


def state(kv, parts=ZOO):
    return bits(arrays(kv, parts))


def by_torch(part, steps):
    """The key's arrays after so many steps."""
    pushes = [step for step in range(steps) if step in part.steps]
    if part.rule == "Sum":
        return {"value": part.tensor(part.gradient(pushes[-1])[0]) if pushes else part.initial()}
    dtype = part.initial().dtype
    weights = part.initial().float()
    optimizer = getattr(torch.optim, part.rule)([weights], **part.options)

    def held():
        slots = optimizer.state[weights].items()
        return {"value": weights} | {ARRAY_OF[name]: t for name, t in slots if name in ARRAY_OF}

    unpushed = torch.ones(part.shape, dtype=torch.bool)
    for step in pushes:
        total, ids = part.gradient(step)
        gradient = torch.from_numpy(total)
        resting = torch.zeros(part.shape, dtype=torch.bool)
        if part.rows:
            gradient = torch.zeros(part.shape).index_add(0, torch.from_numpy(ids), gradient)
            resting.fill_(True)[ids] = False
        weights.grad = gradient
        unpushed &= resting
        before = {array: tensor.clone() for array, tensor in held().items()}
        optimizer.param_groups[0].update(part.options_at(step))
        optimizer.step()
        for array, tensor in held().items():
            tensor.copy_(torch.where(resting, before.get(array, 0.0), tensor))
        if not part.master:
            weights.copy_(weights.to(dtype))
    if not pushes:
        return {"value": weights.to(dtype)}
    master = weights.masked_fill(unpushed, 0)  # A row has none until it is first updated.
    return held() | {"value": weights.to(dtype)} | ({"master": master} if part.master else {})


def expect_as_torch(found, steps, parts=ZOO):
    for part in parts:
        expected = by_torch(part, steps)
        if 0 in part.shape:
            expected = {"value": expected["value"]}
        else:
            assert set(found[part.key]) - {"steps"} == set(expected), part.key
        for array, tensor in expected.items():
            tolerance = (
                {"rtol": 1e-5, "atol": 1e-5} if part.rule != "Sum" else {"rtol": 0, "atol": 0}
            )
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tolerance["rtol"] = 2 * torch.finfo(tensor.dtype).eps
            torch.testing.assert_close(
                found[part.key][array], tensor, **tolerance, msg=f"{array} of {part.key} differs"
            )
