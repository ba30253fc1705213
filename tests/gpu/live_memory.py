"""Holds known amounts of GPU memory, and checks what `gradkv mem` and MemoryMonitor say of them."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch

import gradkv
import gradkv.torch

MIB = 1 << 20


def output_of(*command, given=None):
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def first_gpu(*arguments, given=None):
    return json.loads(output_of("gradkv", "mem", *arguments, "--json", given=given))["gpus"][0]


def main():
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's.
    weights = torch.zeros(256 * MIB, device="cuda:0")
    with gradkv.create("device", devices=["cuda:0"]) as kv:
        kv.init("w", weights)
        kv.set_optimizer(gradkv.Adam())
        print(output_of("gradkv", "mem", given=""))

        query = [
            "nvidia-smi",
            "-i",
            "0",
            "--query-gpu=memory.used",
            "--format=csv,noheader,nounits",
        ]
        used = int(output_of(*query))
        assert used > 4096, "the weights, the store's value and Adam's state are 4 GiB"
        live = first_gpu(given="")
        assert abs(live["used_mib"] - used) <= 2, (live, used)
        stores = [process["store"] for process in live["processes"] if process["store"]]
        assert [store["total"] for store in stores] == [kv.memory()[0]["total"]], live
        for flags in [[], ["-q"], ["-q", "-x"]]:
            pasted = first_gpu("-", given=output_of("nvidia-smi", *flags))
            assert abs(pasted["used_mib"] - used) <= 2, (flags, pasted, used)
        print(f"live and from nvidia-smi's three formats: {used} MiB, as its own query says")

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "memory.log")
        with gradkv.torch.MemoryMonitor(log) as monitor:
            monitor.step()
        logged = first_gpu(log)
    assert logged["allocated_mib"] == weights.nbytes // MIB, logged
    print(f"MemoryMonitor: {logged['allocated_mib']} MiB allocated, which is the one tensor")


if __name__ == "__main__":
    main()
