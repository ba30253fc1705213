"""The weights and gradients that are exchanged, and what the weights must become.

A model's values, end to end, repeat a pattern of prime length. So a gradient is refilled with no
second copy in memory, and the reference, in float64, follows one period and holds for every value.
"""

import functools

import numpy as np

PERIOD = 65521
LR = 1e-3
OPTIONS = {"RMSprop": {"lr": LR}, "SGD": {"lr": LR, "momentum": 0.9}, "AdamW": {"lr": LR}}
WEIGHTS = np.random.default_rng(0).uniform(-1, 1, PERIOD).astype(np.float32)


@functools.cache
def gradient(rank):
    """Multiples of 1/64, whose sum is the same in any order."""
    return np.random.default_rng(1 + rank).integers(-64, 65, PERIOD).astype(np.float32) / 64


def average(workers):
    return sum(gradient(rank).astype(np.float64) for rank in range(workers)) / workers


def _pieces(tensors, period):
    """Cuts the tensors where the period ends, and pairs each piece with its part of the period."""
    phase = 0
    for tensor in tensors:
        rest = tensor.detach().numpy() if hasattr(tensor, "detach") else tensor
        while len(rest):
            part = period[phase : phase + len(rest)]
            yield rest[: len(part)], part
            rest, phase = rest[len(part) :], (phase + len(part)) % PERIOD


def fill(tensors, period):
    for piece, part in _pieces(tensors, period):
        piece[:] = part
    return tensors


def require(tensors, period):
    for piece, part in _pieces(tensors, period.astype(np.float32)):
        error = np.abs(piece - part).max()
        if not error <= 2e-5:  # A fiftieth of one step of LR.
            raise AssertionError(f"a value is {error:.2g} away from the reference")


def torch_weights(rule, workers, steps):
    """By the formulas in torch.optim's manual."""
    g, w, m, v = average(workers), WEIGHTS.astype(np.float64), 0, 0
    for t in range(1, steps + 1):
        if rule == "SGD":
            m = 0.9 * m + g
            w -= LR * m
        elif rule == "RMSprop":
            v = 0.99 * v + 0.01 * g * g
            w -= LR * g / (np.sqrt(v) + 1e-8)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w -= LR * (0.01 * w + m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8))
    return w


def mxnet_weights(rule, workers, steps):
    """MXNet puts epsilon elsewhere, and its Adam replaces AdamW, which its stores lack."""
    if rule == "SGD":
        return torch_weights(rule, workers, steps)
    g, w, m, v = average(workers), WEIGHTS.astype(np.float64), 0, 0
    for t in range(1, steps + 1):
        if rule == "RMSprop":
            v = 0.99 * v + 0.01 * g * g
            w -= LR * g / np.sqrt(v + 1e-8)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w -= LR * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
    return w
