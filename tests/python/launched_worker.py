"""What test_launchers.py starts: one round, in a store that has only its environment to go by."""

import json
import os

import numpy as np

import gradkv

try:
    kv = gradkv.create("local", timeout=30)
    values = np.full(1, 10**kv.rank)
    kv.init("w", values)
    kv.pushpull("w", values)
    report = {"rank": kv.rank, "workers": kv.num_workers, "sum": values.item()}
except gradkv.Error as error:
    report = {"code": error.code, "message": error.message}
os.write(1, f"{json.dumps(report)}\n".encode())  # One write, because ranks may share the pipe.
