"""Writes each format that `gradkv mem FILE` reads, from the same figures."""

USED = [12345, 10210, 10190]
TOTAL = 16384
LOAD = [97, 88, 91]
BUSES = [f"00000000:{bus}:00.0" for bus in ("1A", "3B", "AF")]
UUIDS = [f"GPU-{n}ab4c9d2-0000-4000-8000-00000000000{n}" for n in (7, 3, 5)]
ROWS = [(0, 700, "/usr/bin/Xorg", 140), (0, 811, "python a.py", 12200)]
ROWS += [(1, 812, "python", 10205), (2, 813, "python", 10185)]
RULE = "+" + "-" * 77 + "+\n"
NAME = "Tesla V100-SXM2-16GB"


def process_rows(rows=ROWS):
    return "".join(
        f"|  {gpu:3}   N/A  N/A  {pid:8}      {'G' if 'Xorg' in name else 'C'}   {name:30}"
        f"{mib:6}MiB |\n"
        for gpu, pid, name, mib in rows
    )


def process_table(rows=ROWS):
    heading = "| Processes:        |\n|  GPU   GI   CI   PID   Type   Process name   GPU Memory |\n"
    return f"{RULE}{heading}|{'=' * 77}|\n{process_rows(rows)}{RULE}"


def table(used=USED, rows=ROWS):
    text = f"Tue Jul 14 08:12:38 2026\n{RULE}| NVIDIA-SMI 535.54  Driver Version: 535.54 |\n{RULE}"
    for i, mib in enumerate(used):
        text += (
            f"|   {i}  {NAME}    On  | {BUSES[i]} Off |                    0 |\n"
            f"| N/A  41C  P0  63W / 300W |  {mib:5}MiB / {TOTAL}MiB |  {LOAD[i]}%   Default |\n"
            f"|                    |                    |             Disabled |\n{RULE}"
        )
    return f"{text}\n{process_table(rows)}"


def csv(used=USED, header=True, units=True):
    size, percent = (" MiB", " %") if units else ("", "")
    head = "index, uuid, name, utilization.gpu [%], memory.total [MiB], memory.used [MiB]\n"
    return head * header + "".join(
        f"{i}, {UUIDS[i]}, {NAME}, {LOAD[i]}{percent}, {TOTAL}{size}, {mib}{size}\n"
        for i, mib in enumerate(used)
    )


def apps(header=True):
    head = "gpu_uuid, pid, process_name, used_gpu_memory [MiB]\n"
    return head * header + "".join(f"{UUIDS[g]}, {p}, {n}, {m} MiB\n" for g, p, n, m in ROWS)


def query(used=USED):
    text = "====NVSMI LOG====\n\nTimestamp   : Tue Jul 14 08:12:38 2026\nAttached GPUs   : 3\n"
    for i, mib in enumerate(used):
        text += (
            f"GPU {BUSES[i]}\n    Product Name    : {NAME}\n"
            f"    FB Memory Usage\n        Total   : {TOTAL} MiB\n        Used    : {mib} MiB\n"
            "    BAR1 Memory Usage\n        Total   : 256 MiB\n        Used    : 5 MiB\n"
            f"    Utilization\n        Gpu     : {LOAD[i]} %\n        Memory  : 12 %\n"
            "    Processes\n"
        )
        for _, pid, name, size in (row for row in ROWS if row[0] == i):
            text += (
                f"        Process ID    : {pid}\n            Type      : C\n"
                f"            Name      : {name}\n            Used GPU Memory   : {size} MiB\n"
            )
        text += "\n"
    return text


def xml(used=USED):
    text = '<?xml version="1.0" ?>\n<nvidia_smi_log>\n'
    for i, mib in enumerate(used):
        text += (
            f'<gpu id="{BUSES[i]}">\n<product_name>{NAME}</product_name>\n'
            "<bar1_memory_usage><total>256 MiB</total><used>5 MiB</used></bar1_memory_usage>\n"
            f"<fb_memory_usage>\n<total>{TOTAL} MiB</total>\n<used>{mib} MiB</used>\n"
            f"</fb_memory_usage>\n<utilization><gpu_util>{LOAD[i]} %</gpu_util></utilization>\n"
            "<processes>\n"
        )
        for _, pid, name, size in (row for row in ROWS if row[0] == i):
            text += (
                f"<process_info><pid>{pid}</pid><process_name>{name}</process_name>"
                f"<used_memory>{size} MiB</used_memory></process_info>\n"
            )
        text += "</processes>\n</gpu>\n"
    return text + "</nvidia_smi_log>\n"


def dmon(used=USED):
    head = "# gpu     sm    mem    enc     fb\n# Idx      %      %      %     MB\n"
    return head + "".join(f"{i:5}{LOAD[i]:7}     12      -{mib:7}\n" for i, mib in enumerate(used))


def gpustat(used=USED):
    return "".join(
        f"[{i}] {NAME} | 41°C,  30 %,  {LOAD[i]} % | {mib:5} / {TOTAL} MB |"
        + "".join(f" {n}/{p}({m}M)" for g, p, n, m in ROWS if g == i)
        + "\n"
        for i, mib in enumerate(used)
    )


def steps(used=USED):
    return "loss 0.25, 12 it/s\n" + "".join(f"Device {i}: {m}.25 MB.\n" for i, m in enumerate(used))


def monitor(used=USED):
    return "".join(
        f"gradkv memory: step={sum(used)} gpu={i} allocated={mib - 100}.0MiB reserved={mib}.0MiB "
        f"peak={mib - 50}.0MiB total={TOTAL}.0MiB\n"
        for i, mib in enumerate(used)
    )


def csv_and_apps(used=USED):
    return csv(used) + apps()


def bare_csv(used=USED):
    return csv(used, header=False, units=False)


def bare_csv_and_apps(used=USED):
    return csv(used, header=False) + apps(header=False)


WITH_PROCESSES = [table, query, xml, gpustat, csv_and_apps, bare_csv_and_apps]
FORMATS = [*WITH_PROCESSES, csv, bare_csv, dmon, steps, monitor]


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


NEW_MESSAGE = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total "
    "capacity of 16.00 GiB of which 512.00 MiB is free. Process 4242 has 3.00 GiB memory in use. "
    "Including non-PyTorch memory, this process has 12.50 GiB memory in use. Of the allocated "
    "memory 11.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but "
    "unallocated.\n"
)
OLD_MESSAGE = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 16.00 GiB total "
    "capacity; 11.00 GiB already allocated; 512.00 MiB free; 12.00 GiB reserved in total by "
    "PyTorch)\n"
)
