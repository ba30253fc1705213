"""Kills one process of a training job at a time, at seeded moments, and resumes after each.

The survivors join the next attempt, so anything that they failed to give back would pile up.
"""

import collections
import hashlib
import json
import os
import random
import shutil
import time

import pytest
from safetensors.numpy import load_file

from support.processes import descriptors, shared_mappings
from support.resuming_worker import SAVE_EVERY
from support.workers import RestartableJob, call_all

WORKERS = 3  # With two, the order of a sum would not matter.
KILLS_IN_A_RUN = 8
ENDS = {"load": "resumed", "step": "stepped", "save": "saved"}


def read_checkpoint(folder):
    """Its step, and a digest of its tensors, rules and step counts. It does not use gradkv."""
    if not (folder / "manifest.json").exists():
        return 0, None
    manifest = json.loads((folder / "manifest.json").read_text())
    digest = hashlib.sha256()
    for key in sorted(manifest["keys"], key=lambda key: key["name"]):
        rule = manifest["optimizers"][key["optimizer"]]
        digest.update(json.dumps([key["name"], key["steps"], rule]).encode())
    for array in sorted(manifest["files"]):
        tensors = load_file(folder / manifest["folder"] / f"{array}.safetensors")
        for name in sorted(tensors):
            digest.update(f"{array} {name}".encode() + tensors[name].tobytes())
    return json.loads(manifest["metadata"])["step"], digest.hexdigest()


def tensor_folders(folder):
    return {path.name for path in folder.glob("tensors-*")}


class Trial:
    def __init__(self, job, seed, options):
        self.job, self.options = job, options
        self.random = random.Random(seed)
        self.counts = collections.Counter()
        self.slowest_notice_s = 0
        self.digests = []  # (phase, step, digest), of all that the broken runs made.
        self.durations = dict.fromkeys(ENDS, 0.01)  # The latest of each phase.
        self.events = []  # Rank 0's, in this attempt.

    def begin(self, folder, once=False):
        self.job.create_store(**self.options)
        self.events = []
        for worker in self.job.workers:
            worker.send("resume", folder=str(folder), once=once)

    def note(self, event):
        assert "phase" in event, event
        if self.events and ENDS.get(self.events[-1]["phase"]) == event["phase"]:
            self.durations[self.events[-1]["phase"]] = event["time"] - self.events[-1]["time"]
        self.events.append(event)

    def follow(self, phase, count=1):
        """Reads rank 0's events up to the `count`-th of a phase."""
        while count:
            self.note(self.job.workers[0].reply())
            count -= self.events[-1]["phase"] == phase

    def last_reply(self):
        """Reads the rest of rank 0's events, and returns what follows them, if it lives."""
        first = self.job.workers[0]
        while True:
            assert first.has_replied(60), "rank 0 hangs"
            reply = json.loads(first.read_line() or "{}")
            if "phase" not in reply:
                return reply
            self.note(reply)

    def finish(self, folder):
        """Runs unharmed up to a save. Returns the digests of the steps and of the checkpoint."""
        self.begin(folder, once=True)
        assert self.last_reply().get("value") == "done"
        assert [worker.result() for worker in self.job.workers[1:]] == ["done"] * (WORKERS - 1)
        self.leave(self.job.workers)
        assert len(tensor_folders(folder)) == 1, "a save left the files of a killed one"
        assert len(list(folder.iterdir())) == 2, list(folder.iterdir())
        return self.made(folder)

    def made(self, folder):
        steps = [("stepped", e["step"], e["digest"]) for e in self.events if e["digest"]]
        return [*steps, ("saved", *read_checkpoint(folder))]

    def leave(self, workers):
        for worker in workers:  # The kernel frees a memfd with its last holder. Not so a file.
            assert all(name.startswith("/memfd:") for name in shared_mappings(worker))
        call_all(workers, "close")
        call_all(workers, "drop_store")
        for worker in workers:
            assert shared_mappings(worker) == []
            assert [name for name in descriptors(worker) if name.startswith("/")] == []

    def kill_once(self, folder):
        job = self.job
        victim = self.random.choice([job.workers[0], *job.workers, *job.servers])
        phase = self.random.choice(["load", "step", "step", "save", "save", "save"])
        count = self.random.randint(1, {"load": 1, "step": 2 * SAVE_EVERY, "save": 2}[phase])
        fraction = self.random.random()
        before, folders = read_checkpoint(folder)[0], tensor_folders(folder)

        self.begin(folder)
        self.follow(phase, count)
        moment = self.events[-1]["time"] + fraction * self.durations[phase]
        time.sleep(max(0, moment - time.monotonic()))
        victim.process.kill()
        killed_at = time.monotonic()
        victim.process.wait()

        survivors = self.hear_survivors(victim, killed_at)
        with pytest.raises(ProcessLookupError):
            os.killpg(victim.process.pid, 0)
        self.leave(survivors)
        job.replace(victim)
        job.await_empty_servers()

        # A save that has returned must be there, and one that had begun may be.
        latest = {"saved": before, "save": before, "resumed": before}
        latest |= {event["phase"]: event["step"] for event in self.events}
        step = read_checkpoint(folder)[0]
        assert latest["resumed"] == before
        assert step in (latest["saved"], latest["save"])
        self.digests += self.made(folder)

        landed = [event for event in self.events if event["time"] <= killed_at][-1]["phase"]
        self.counts[f"in a {landed}" if landed in ENDS else "between phases"] += 1
        new_folders = len(tensor_folders(folder) - folders) - (step > before)
        self.counts["left a half-made save"] += new_folders > 0
        self.counts["of a worker" if len(survivors) < WORKERS else "of a server"] += 1

    def hear_survivors(self, victim, killed_at):
        """Each must name the victim. The store's timeout is far beyond the test's own."""
        workers = self.job.workers
        name = f"rank {workers.index(victim)}" if victim in workers else victim.address
        first = self.last_reply()
        survivors = [worker for worker in workers if worker is not victim]
        for worker in survivors:
            reply = first if worker is workers[0] else worker.reply()
            assert reply.get("code") == "unavailable", reply
            assert name in reply["message"], reply
            self.slowest_notice_s = max(self.slowest_notice_s, reply["time"] - killed_at)
        return survivors

    def check_against_an_unbroken_run(self, folder):
        expected = {("saved", 0): None}
        self.job.create_store(**self.options)
        last = max(step for _, step, _ in self.digests)
        for step, digest in call_all(self.job.workers, "unbroken", root=str(folder), last=last)[0]:
            expected["stepped", step] = digest
        self.leave(self.job.workers)
        for phase, step, digest in self.digests:
            if (phase, step) not in expected:
                expected[phase, step] = read_checkpoint(folder / str(step))[1]
            assert digest == expected[phase, step], f"{phase} {step} differs from the unbroken run"
        assert len(set(expected.values())) == len(expected)
        shutil.rmtree(folder)


def kill_and_resume(backend, kills, root, seed, **options):
    """Checks every promise, and returns the trial for its figures."""
    home = root / "home"
    home.mkdir(parents=True)
    with RestartableJob(backend, home, WORKERS, module="support.resuming_worker") as job:
        trial = Trial(job, seed, options)
        most_descriptors = 0
        for first in range(0, kills, KILLS_IN_A_RUN):  # So that first saves are hit, too.
            folder = root / f"run-{first}"
            for _ in range(min(KILLS_IN_A_RUN, kills - first)):
                trial.kill_once(folder)
            trial.digests += trial.finish(folder)
            shutil.rmtree(folder)
            most_descriptors = max(most_descriptors, *(len(descriptors(w)) for w in job.workers))
        trial.check_against_an_unbroken_run(root / "unbroken")
        job.await_empty_servers()
        assert most_descriptors <= (8 if job.servers else 0)  # gRPC keeps its own few.
        assert [worker.exit() for worker in job.workers] == [0] * WORKERS
    assert list(home.iterdir()) == []
    return trial
