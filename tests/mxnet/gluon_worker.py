"""One of two workers: `gluon_worker.py FOLDER SERVER`. Saves the last weights of each case."""

import sys

import numpy as np
from gluon_support import Job

import gradkv.mxnet

# The store's type, the optimizer, the table, and whether the store updates. Under a type
# with "dist" in it, Gluon trains a row_sparse table only with a batch size of 1.
CASES = [
    ("local", "nag", "dense", True),
    ("local", "adam", "sparse_grad", False),
    ("local", "adam", "row_sparse", True),
    ("dist_sync", "centered", "dense", True),
    ("dist_sync", "rmsprop", "sparse_grad", True),
    ("auto", "adagrad", "row_sparse", True),
    ("auto", "ftrl", "row_sparse", True),
]

if __name__ == "__main__":
    folder, server = sys.argv[1:]
    for number, (name, optimizer, table, on_store) in enumerate(CASES):
        kv = gradkv.mxnet.create(name, servers=None if name == "local" else server, timeout=60)
        parts = [(0, 1), (2,)][kv.rank]
        job = Job(kv, optimizer, table, parts, update_on_kvstore=on_store).train([0, 1])
        if kv.rank == 0:
            job.trainer.save_states(f"{folder}/states")
        kv._barrier()
        if "dist" not in name:  # Gluon's reset must leave every table as it is.
            job.net[1].bias.set_data(job.net[1].bias.list_data()[0].copy())
        job.trainer.load_states(f"{folder}/states")
        np.save(f"{folder}/{number}-{kv.rank}", job.train([2, 3]).weights())
        kv._barrier()
        kv.store.close()
