"""A scripted worker for runs of many rounds, keys or bytes."""

import numpy as np

import gradkv
from support.scripted_worker import Commands, serve

CUT, SMALL, ROWS, WIDTH = 17_000, 100, 2048, 8
BATCH = np.arange(16) * (ROWS // 16)
SAVE_EVERY = 500


class CountingCommands(Commands):
    """Every gradient is -1 and the rule is SGD at a rate of 1, so results are counts."""

    def prepare_mix(self):
        self.kv.init(["cut", "small"], [np.zeros(CUT, "float32"), np.zeros(SMALL, "float32")])
        self.kv.init("table", shape=(ROWS, WIDTH))
        self.kv.set_optimizer(gradkv.SGD(lr=1))
        self.rounds = 0
        self.row_rounds = np.zeros(ROWS)

    def mix(self, rounds, folder):
        """So many rounds of each key, by every kind of call, with new tensors each time."""
        kv, workers = self.kv, self.kv.num_workers
        for _ in range(rounds):
            self.rounds += 1
            cut = kv.empty(CUT) if self.rounds % 2 else np.empty(CUT, "float32")
            cut.fill(-1)
            handle = kv.pushpull("cut", cut, wait=False)
            kv.push("small", np.full(SMALL, -1, "float32"))
            ids = (BATCH[: 1 + self.rounds % len(BATCH)] + self.rounds) % ROWS
            kv.push_rows("table", ids, np.full((len(ids), WIDTH), -1, "float32"))
            self.row_rounds[ids] += 1
            assert (self.row_rounds[ids] * workers == kv.pull_rows("table", ids).T).all()
            assert (kv.pull("small") == self.rounds * workers).all()
            handle.wait()
            assert (cut == self.rounds * workers).all()
            if self.rounds % SAVE_EVERY == 0:
                kv.save(folder, self.rounds)
                if self.rounds % (4 * SAVE_EVERY) == 0:
                    assert kv.load(folder) == self.rounds
        return self.rounds

    def ledger(self):
        """Without the cache, whose size depends on how calls happened to overlap."""
        self.kv.barrier()
        self.kv.trim()
        return sum(place["total"] for place in self.kv.memory())

    def make_tensors(self, keys, length):
        self.keys = [f"layer.{index}.weight" for index in range(keys)]
        self.gradients = list(np.full((keys, length), -1, "float32"))
        self.weights = list(np.full((keys, length), 0, "float32"))
        self.rounds = 0

    def drop_tensors(self):
        assert all((w == self.rounds * self.kv.num_workers).all() for w in self.weights)
        del self.gradients, self.weights

    def init_together(self):
        self.kv.set_optimizer(gradkv.SGD(lr=1))
        self.kv.init(self.keys, self.weights)

    def init_singly(self):
        self.kv.set_optimizer(gradkv.SGD(lr=1))
        for key, weight in zip(self.keys, self.weights, strict=True):
            self.kv.init(key, weight)

    def round_together(self):
        self.kv.pushpull(self.keys, self.gradients, out=self.weights)
        self.rounds += 1

    def round_singly(self):
        for key, gradient in zip(self.keys, self.gradients, strict=True):
            self.kv.push(key, gradient)
        for key, weight in zip(self.keys, self.weights, strict=True):
            self.kv.pull(key, out=weight)
        self.rounds += 1

    def save(self, folder):
        self.kv.save(folder)

    def load(self, folder):
        self.kv.load(folder)


if __name__ == "__main__":
    serve(CountingCommands())
