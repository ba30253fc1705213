"""An elastic PyTorch job whose workers a test kills and starts, and its replay in one process."""

import ctypes
import json
import multiprocessing
import os
import signal
import time
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import gradkv
import gradkv.torch
from support.processes import HANG_TIMEOUT_S

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "gradkv.torch"])

POINTS = ("forward", "backward", "clip", "step", "between")
ROWS, WIDTH, LIMIT = 3000, 16, 0.3


@dataclass(frozen=True)
class Script:
    """`table` has one and max_grad_norm=, and the others clip_grad_norm_. NAdam has no rule."""

    kind: str = "table"
    workers: int = 3
    min_workers: int = 1
    compression: str | None = None
    folder: str | None = None  # For a save in every step, and a load at the start.


class Net(nn.Module):
    """Its second layer has several chunks on each server, and its first is frozen."""

    def __init__(self, embedding):
        super().__init__()
        self.rows = embedding(ROWS, WIDTH)
        self.frozen = nn.Linear(WIDTH, 300).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(300, 500), nn.BatchNorm1d(500), nn.Tanh())
        self.head = nn.Linear(500, 1)

    def forward(self, ids):
        output = self.head(self.layers(self.frozen(self.rows(ids))))
        return (output[:, 0] - (ids % 3)).square().mean()


def make(script, seed, in_store):
    torch.manual_seed(0)
    weights = Net(nn.Embedding).state_dict()
    torch.manual_seed(seed)
    model = Net(gradkv.torch.Embedding if in_store and script.kind == "table" else nn.Embedding)
    if seed == 0:
        model.load_state_dict(weights)
    rest = [each for name, each in model.named_parameters() if not name.startswith("rows")]
    if script.kind == "table":  # With these settings a lazy update is the dense one.
        groups = [{"params": [model.rows.weight]}, {"params": rest, "momentum": 0.5}]
        return model, torch.optim.SGD(groups, lr=0.02)
    return model, getattr(torch.optim, script.kind)(model.parameters(), lr=1e-3, eps=1e-2)


def rate(step):
    return 1 / (1 + step % 7)


def batch(step, rank):
    return torch.randint(ROWS, (24,), generator=torch.Generator().manual_seed(1000 * step + rank))


def _work(script, options, log, seed, point, last_step):
    os.environ.update(GRADKV_LOG="error", **options.pop("variables"))
    torch.set_num_threads(1)
    with open(log, "a", buffering=1) as lines:
        try:
            store = gradkv.create("distributed", **options)
            _train(script, store, log, lines, seed, point, last_step)
        except Exception:
            print(json.dumps({"error": traceback.format_exc()}), file=lines)


def _train(script, store, log, lines, seed, point, last_step):
    model, inner = make(script, seed, in_store=True)
    limit = LIMIT if script.kind == "table" else None
    optimizer = gradkv.torch.DistributedOptimizer(inner, model, store, max_grad_norm=limit)
    if script.folder and Path(script.folder).exists():
        optimizer.step_number = store.load(script.folder)["step"]
    store.barrier()
    step = optimizer.step_number
    schedule = torch.optim.lr_scheduler.LambdaLR(inner, rate, last_epoch=step - 1)
    while step < last_step.value:
        point.value = POINTS.index("forward")
        loss = model(batch(step, store.rank))
        point.value = POINTS.index("backward")
        loss.backward()
        point.value = POINTS.index("clip")
        norm = None if limit else nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item()
        point.value = POINTS.index("step")
        optimizer.step()
        point.value = POINTS.index("between")
        record = {"step": step, "by": optimizer.contributors, "norm": norm or optimizer.grad_norm}
        print(json.dumps(record | {"time": time.monotonic()}), file=lines)
        optimizer.zero_grad()
        schedule.step()
        step = optimizer.step_number
        if script.folder:
            store.save(script.folder, {"step": step})
    torch.save((model.state_dict(), optimizer.state_dict()), f"{log}.pt")
    store.close()


class Job:
    def __init__(self, script, servers, folder, timeout=HANG_TIMEOUT_S, variables=None):
        self.script, self._folder = script, Path(folder)
        self._options = {
            "servers": [server.address for server in servers],
            "job": uuid.uuid4().hex,
            "name": "store",
            "world_size": script.workers,
            "min_workers": script.min_workers,
            "compression": script.compression,
            "timeout": timeout,
            "variables": variables or {},
        }
        self._last_step = _context.RawValue(ctypes.c_int64, 1 << 60)
        self._points = [_context.RawValue(ctypes.c_int) for _ in range(script.workers)]
        self._logs, self._records, self._started = {}, [], []
        self.processes = {}
        for rank in range(script.workers):
            self.start(rank)

    def start(self, rank):
        """Only the very first worker has the weights that the job starts from."""
        log = self._folder / f"{len(self._logs)}-{rank}"
        log.touch()
        options = self._options | {"rank": rank}
        arguments = self.script, options, log, len(self._logs), self._points[rank], self._last_step
        self._logs[log] = 0
        self.processes[rank] = _context.Process(target=_work, args=arguments)
        self.processes[rank].start()
        self._started.append(self.processes[rank])

    def point_of(self, rank):
        return POINTS[self._points[rank].value]

    def kill(self, rank):
        """Returns where in its step it was."""
        self.processes[rank].kill()
        self.processes[rank].join()
        return self.point_of(rank)

    def signal(self, rank, name):
        os.kill(self.processes[rank].pid, getattr(signal, name))

    def records(self):
        """Every worker's so far. Those of one worker are in order."""
        for log, done in self._logs.items():
            with log.open() as file:
                file.seek(done)
                text = "".join(file.read().rpartition("\n")[:2])
            self._logs[log] += len(text)
            rank = int(log.name.partition("-")[2])
            self._records += [json.loads(line) | {"rank": rank} for line in text.splitlines()]
        return self._records

    def errors(self):
        return [record["error"] for record in self.records() if "error" in record]

    def last_step(self):
        return max((record.get("step", -1) for record in self.records()[-200:]), default=-1)

    def await_step_by(self, ranks):
        """Waits until all of those, and no others, have logged one more step of theirs."""
        deadline, seen = time.monotonic() + HANG_TIMEOUT_S, len(self.records())
        ranks = sorted(ranks)
        while {r["rank"] for r in self.records()[seen:] if r.get("by") == ranks} != set(ranks):
            assert not [r["error"] for r in self._records[seen:] if "error" in r], self.errors()[-1]
            assert time.monotonic() < deadline, f"no step by {ranks}"
            time.sleep(0.005)

    def finish(self):
        """The weights and the optimizer's state of each worker that is still there."""
        self._last_step.value = self.last_step() + 20
        for process in self.processes.values():
            process.join(HANG_TIMEOUT_S)
        return [torch.load(path) for path in sorted(self._folder.glob("*.pt"))]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.join()


def assert_replays(job, finals, rtol=1e-3):
    """Each step's norm, and the end, must be torch.optim's on the logged contributors' batches."""
    steps = {}
    for record in [each for each in job.records() if "step" in each]:
        facts = record["by"], record["norm"]
        assert steps.setdefault(record["step"], facts) == facts, f"ranks disagree: {record}"
    assert sorted(steps) == list(range(len(steps))), "a step is lost"

    model, optimizer = make(job.script, seed=0, in_store=False)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for step, (ranks, logged) in sorted(steps.items()):
        for rank in ranks:
            (model(batch(step, rank)) / len(ranks)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item()
        assert abs(logged - norm) <= rtol * norm, f"step {step} by {ranks}: {logged}, not {norm}"
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    assert finals
    for weights, state in finals:
        torch.testing.assert_close(weights, finals[0][0], rtol=0, atol=0)
        parameters = {name: weights[name] for name, _ in model.named_parameters()}
        torch.testing.assert_close(
            parameters, dict(model.named_parameters()), rtol=0, atol=rtol / 10
        )
        assert weights["layers.1.num_batches_tracked"] == len(steps)
        torch.testing.assert_close(
            state["state"], optimizer.state_dict()["state"], rtol=0, atol=rtol
        )


def kill_and_restart(job, times, random):
    """At random moments, with one rank or two down. Returns each victim and its point."""
    everyone, struck = set(range(job.script.workers)), []
    job.await_step_by(everyone)
    while len(struck) < times:
        victims = random.sample(sorted(everyone), random.choice([1, 1, 2]))
        for rank in victims:
            wanted, deadline = POINTS[len(struck) % len(POINTS)], time.monotonic() + 0.2
            while job.point_of(rank) != wanted and time.monotonic() < deadline:
                time.sleep(0.0002)
            if wanted in ("backward", "step"):  # These are long, and have many moments.
                time.sleep(random.uniform(0, 0.004))
            struck.append((rank, job.kill(rank)))
        for rank in victims:
            job.start(rank)
        job.await_step_by(everyone)
    return struck
