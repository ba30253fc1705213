"""CUDA tensors across the Python border, on fakes of NVIDIA's libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARIES = Path(__file__).resolve().parents[2] / "build/cmake/tests/fake_nvidia"

PROGRAM = """
import numpy as np
import gradkv

class Exporter:
    streams = []

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return self.tensor.__dlpack__()

values = np.arange(50_000, dtype="float32")
with gradkv.create("device") as source, gradkv.create("{type}") as kv:
    tensors = [source.empty(values.shape, device=index) for index in (0, 1)]
    assert [tensor.__dlpack_device__() for tensor in tensors] == [(2, 0), (2, 1)]
    source.broadcast("fill", values, out=tensors)

    kv.init("w", tensors)
    kv.set_optimizer(gradkv.SGD(lr=2))
    kv.pushpull("w", [Exporter(tensor) for tensor in tensors])
    for tensor in tensors:
        assert (source.broadcast("read", tensor) == -3 * values).all()
    print(kv.type, Exporter.streams)
"""


@pytest.mark.skipif(not (LIBRARIES / "libnccl.so.2").exists(), reason="built without CUDA")
@pytest.mark.parametrize(("type", "chosen"), [("local", "local"), ("auto", "device")])
def test_gpu_tensors_are_exchanged_after_their_exporters_stream(type, chosen):
    variables = {
        "LD_LIBRARY_PATH": str(LIBRARIES),
        "GRADKV_NCCL": str(LIBRARIES / "libnccl.so.2"),
        "FAKE_NVIDIA_GPUS": "2",
    }
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(type=type)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.stdout == f"{chosen} [1, 1]\n", result.stderr
