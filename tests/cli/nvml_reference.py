"""Prints what NVIDIA's own client reads from NVML, in the shape of `gradkv mem --json`."""

import json

import pynvml as nvml


def ask(function, *arguments):
    try:
        return function(*arguments)
    except nvml.NVMLError:
        return None


def scaled(figure, unit):
    return None if figure is None else round(figure / unit)


def read(index):
    if (handle := ask(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return {"index": index, "used_mib": None, "total_mib": None, "processes": []}
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    rates = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    rx = ask(nvml.nvmlDeviceGetPcieThroughput, handle, nvml.NVML_PCIE_UTIL_RX_BYTES)
    tx = ask(nvml.nvmlDeviceGetPcieThroughput, handle, nvml.NVML_PCIE_UTIL_TX_BYTES)
    processes = {}
    for kind in ("Compute", "MPSCompute", "Graphics"):
        newer, older = (getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v{v}") for v in (3, 2))
        for entry in ask(newer, handle) or ask(older, handle) or []:
            processes[entry.pid] = {
                "pid": entry.pid,
                "name": ask(nvml.nvmlSystemGetProcessName, entry.pid),
                "used_mib": scaled(entry.usedGpuMemory, 2**20),
                "store": None,
            }
    return {
        "index": index,
        "name": ask(nvml.nvmlDeviceGetName, handle),
        "used_mib": scaled(memory and memory.used, 2**20),
        "total_mib": scaled(memory and memory.total, 2**20),
        "utilization_percent": rates and rates.gpu,
        "pcie_rx_mib_s": scaled(rx, 1024),
        "pcie_tx_mib_s": scaled(tx, 1024),
        "processes": list(processes.values()),
    }


if __name__ == "__main__":
    nvml.nvmlInit()
    print(json.dumps([read(index) for index in range(nvml.nvmlDeviceGetCount())]))
