"""Runs rounds until the store fails, and prints the error. Its variables say who it is."""

import json
import time

import numpy as np

import gradkv

MOST_SECONDS = 60

try:
    kv = gradkv.create("distributed", timeout=MOST_SECONDS)
    kv.init("w", np.zeros(100_000, np.float32))
    deadline = time.monotonic() + MOST_SECONDS
    while time.monotonic() < deadline:
        kv.pushpull("w", np.ones(100_000, np.float32))
except gradkv.Error as error:
    print(json.dumps({"code": error.code, "message": str(error)}))
