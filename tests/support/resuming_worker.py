"""A scripted worker that resumes from a folder, trains and saves.

Each gradient depends on the weights, and each rule has state, so whatever a checkpoint loses shows
in every later step.
"""

import hashlib
import itertools

import numpy as np

import gradkv
from support.scripted_worker import Commands, noise, reply, serve

SAVE_EVERY = 3
DENSE = {"cut": (150_001, "float32"), "small": (100, "float32"), "half": (40_000, "float16")}
ROWS, WIDTH = 3000, 17


class ResumingCommands(Commands):
    def resume(self, folder, once=False):
        """Trains until the store fails, or `once` to the next save. Rank 0 tells of each phase."""
        self.tell("load", None)
        try:
            first = self.kv.load(folder)["step"] + 1
        except gradkv.Error as error:
            if error.code != "not_found":
                raise
            first = 1
            self.start_afresh()
        weights = self.kv.pull(list(DENSE))
        self.tell("resumed", first - 1)
        for step in itertools.count(first):
            self.tell("step", step)
            self.tell("stepped", step, self.take_step(step, weights))
            if step % SAVE_EVERY == 0:
                self.tell("save", step)
                self.kv.save(folder, {"step": step})
                self.tell("saved", step)
                if once:
                    return "done"

    def unbroken(self, root, last):
        """Never loads. Returns each step's digest, and leaves each checkpoint in its own folder."""
        self.start_afresh()
        weights = self.kv.pull(list(DENSE))
        digests = []
        for step in range(1, last + 1):
            digests.append((step, self.take_step(step, weights)))
            if step % SAVE_EVERY == 0:
                self.kv.save(f"{root}/{step}", {"step": step})
        return digests

    def tell(self, phase, step, digest=None):
        if self.kv.rank == 0:
            reply(phase=phase, step=step, digest=digest)

    def start_afresh(self):
        values = [noise(size, size).astype(dtype) for size, dtype in DENSE.values()]
        self.kv.init(list(DENSE), values)
        self.kv.init("table", shape=(ROWS, WIDTH), initializer=gradkv.Normal(0.1, seed=1))
        self.kv.set_optimizer(gradkv.Adam(lr=0.01, amsgrad=True), "cut")
        self.kv.set_optimizer(gradkv.SGD(lr=0.01, momentum=0.9), "small")
        self.kv.set_optimizer(gradkv.RMSProp(lr=0.01, master_weights=True), "half")
        self.kv.set_optimizer(gradkv.AdaGrad(lr=0.1, lr_decay=0.01), "table")

    def take_step(self, step, weights):
        """Returns a digest of all that it has read."""
        random = np.random.default_rng([step, self.kv.rank])
        self.kv.set_optimizer(gradkv.SGD(lr=0.1 / step, momentum=0.9), "small")
        gradients = [w + random.random(w.size, "float32").astype(w.dtype) for w in weights]
        handle = self.kv.pushpull(list(DENSE), gradients, out=weights, wait=False)
        ids = random.integers(ROWS, size=200)
        rows = self.kv.pull_rows("table", ids)
        self.kv.push_rows("table", ids, rows + random.random(rows.shape, "float32"))
        handle.wait()  # The rows may still be on their way when a save begins.
        assert all(np.isfinite(w).all() for w in weights)
        return hashlib.sha256(b"".join(array.tobytes() for array in [*weights, rows])).hexdigest()


if __name__ == "__main__":
    serve(ResumingCommands())
