"""Ranks as threads of one process: threaded_workers.py SERVERS WORLD_SIZE FIRST_RANK RANKS.

Each line of input is a number of rounds. It answers with the rounds so far, if all were exact.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradkv

KEYS = ["small", "cut"]
PATTERNS = [(np.arange(length) % 5 + 1).astype("float32") for length in (100, 17_000)]


class Rank:
    def __init__(self, servers, world_size, rank):
        identity = {"rank": rank, "world_size": world_size, "job": "scale", "name": "store"}
        self.kv = gradkv.create("distributed", servers=servers, timeout=60, **identity)
        self.kv.init(KEYS, PATTERNS)
        self.rounds = 0

    def run(self, rounds):
        workers = self.kv.num_workers
        for _ in range(rounds):
            self.rounds += 1
            values = [pattern * (self.kv.rank + self.rounds) for pattern in PATTERNS]
            self.kv.pushpull(KEYS, values)
            total = workers * (workers - 1) // 2 + workers * self.rounds
            for value, pattern in zip(values, PATTERNS, strict=True):
                assert np.array_equal(value, pattern * total), f"round {self.rounds}"
        return self.rounds


if __name__ == "__main__":
    world_size, first, count = map(int, sys.argv[2:])
    with ThreadPoolExecutor(count) as pool:
        ranks = list(pool.map(lambda i: Rank(sys.argv[1], world_size, first + i), range(count)))
        for line in sys.stdin:
            print(min(pool.map(Rank.run, ranks, [int(line)] * count)), flush=True)
