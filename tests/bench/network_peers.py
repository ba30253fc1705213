"""The processes that network.py starts: a worker, or the far end of plain TCP.

A worker reads the name of an action from each line of its input, and answers with when the action
began and ended. Both kinds stop at the end of their input.
"""

import copy
import json
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradkv

LR = 0.5  # With whole gradients, every result is exact.
BLOCKS = 6
ECHO_PIECE = 2**20
HEADER = struct.Struct("<?Q")  # Whether to answer while receiving, and the bytes that follow.


def transformer_sizes(values, width):
    """An embedding with what is left of `values`, and blocks of matrices, biases and norms."""
    attention = [3 * width * width, 3 * width, width * width, width]
    feed_forward = [4 * width * width, 4 * width, 4 * width * width, width]
    blocks = (attention + feed_forward + [width] * 4) * BLOCKS
    return [values - sum(blocks), *blocks]


def gradient_of(rank, values):
    return np.random.default_rng(rank).integers(-100, 100, values, np.int8).astype(np.float32)


def sum_of(workers, values, send=lambda gradient: gradient):
    return sum(send(gradient_of(rank, values)) for rank in range(workers))


def to_16_bits(values, compression):
    if compression == "fp16":
        return values.astype(np.float16)
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def require_equal(actual, expected, title):
    if not np.array_equal(actual, expected):
        raise AssertionError(f"{title} gave wrong values")


def receive_all(connection, view):
    while view:
        count = connection.recv_into(view, 0, socket.MSG_WAITALL)
        if count == 0:
            raise ConnectionError("the TCP peer has gone")
        view = view[count:]


class Rounds:
    """`pushpull` with SGD, from and to the two flat arrays."""

    def __init__(self, kv, sizes, gradient, weights, compression=None):
        self._kv, self._flat, self._rounds = kv, weights, 0
        self._compression = compression
        self._keys = list(range(len(sizes)))
        edges = np.cumsum(sizes)[:-1]
        self._gradients, self._weights = np.split(gradient, edges), np.split(weights, edges)
        weights[:] = 0
        kv.init(self._keys, self._weights)
        kv.set_optimizer(gradkv.SGD(lr=LR))

    def step(self):
        self._kv.pushpull(self._keys, self._gradients, out=self._weights)
        self._rounds += 1

    def finish(self):
        shape = self._kv.num_workers, len(self._flat)
        if self._compression == "2bit":  # Every gradient but zero reaches the threshold of 0.5.
            expected = -LR * self._rounds * 0.5 * sum_of(*shape, np.sign)
        else:
            expected = -LR * self._rounds * sum_of(*shape)
        if self._compression in ("fp16", "bf16"):
            expected = to_16_bits(expected, self._compression)
        require_equal(self._flat, expected, self._compression or self._kv.type)
        self._kv.close()


class Tcp:
    """Sends an equal share of the gradient to each echo, and takes it back into other memory."""

    def __init__(self, addresses, gradient):
        self._sent, self._received = gradient, np.empty_like(gradient)
        self._connections = [socket.create_connection(tuple(address)) for address in addresses]
        for connection in self._connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._threads = ThreadPoolExecutor(2 * len(addresses))

    def exchange(self, overlapped):
        shares = (
            np.array_split(array.view(np.uint8), len(self._connections))
            for array in (self._sent, self._received)
        )
        transfers = []
        for connection, sent, received in zip(self._connections, *shares, strict=True):
            connection.sendall(HEADER.pack(overlapped, len(sent)))
            transfers.append(self._threads.submit(connection.sendall, sent))
            transfers.append(self._threads.submit(receive_all, connection, memoryview(received)))
        for transfer in transfers:
            transfer.result()

    def finish(self):
        require_equal(self._received, self._sent, "plain TCP")


class Gloo:
    """One all-reduce of a flat buffer, with no update."""

    def __init__(self, rendezvous, rank, workers, gradient):
        import torch  # It takes seconds, and only this peer needs it.

        self._dist, self._workers, self._gradient = torch.distributed, workers, gradient
        self._flat = torch.empty(len(gradient))
        self._dist.init_process_group("gloo", rendezvous, rank=rank, world_size=workers)

    def refill(self):
        self._flat.numpy()[:] = self._gradient

    def step(self):
        self._dist.all_reduce(self._flat)

    def finish(self):
        require_equal(self._flat.numpy(), sum_of(self._workers, len(self._flat)), "gloo")
        self._dist.destroy_process_group()


class Training:
    """Whole steps of one dense net under DDP and under gradkv, with AdamW and clipping."""

    WIDTH, BATCH = 512, 32

    def __init__(self, kv, values):
        import torch

        import gradkv.torch

        self._torch, self._kv = torch, kv
        torch.manual_seed(0)
        layers = [torch.nn.Linear(self.WIDTH, self.WIDTH) for _ in range(values // self.WIDTH**2)]
        model = torch.nn.Sequential(*(m for layer in layers for m in (layer, torch.nn.Tanh())))
        twin = copy.deepcopy(model)
        plain = [
            torch.optim.AdamW(m.parameters(), 1e-4, eps=1e-4, fused=True) for m in (model, twin)
        ]
        ddp = torch.nn.parallel.DistributedDataParallel(twin, gradient_as_bucket_view=True)
        self._ours = model, gradkv.torch.DistributedOptimizer(plain[0], model, store=kv)
        self._theirs = ddp, plain[1]
        torch.manual_seed(kv.rank)
        self._batch = torch.randn(self.BATCH, self.WIDTH)

    def step(self, under_ddp):
        model, optimizer = self._theirs if under_ddp else self._ours
        optimizer.zero_grad()
        (model(self._batch) - 1).square().mean().backward()
        self._torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    def finish(self):
        ours, theirs = (list(model.parameters()) for model, _ in (self._ours, self._theirs))
        self._torch.testing.assert_close(ours, theirs)
        self._kv.close()


def work(rank, workers, sizes, servers, echoes, rendezvous, compressions):
    gradient = gradient_of(rank, sum(sizes))
    tcp = Tcp(echoes, gradient)
    peers = [tcp]
    actions = {
        "tcp in turn": lambda: tcp.exchange(overlapped=False),
        "tcp overlapped": lambda: tcp.exchange(overlapped=True),
        "finish": lambda: [peer.finish() for peer in peers],
    }
    options = {"rank": rank, "world_size": workers, "job": "bench", "host_sum": False}

    def add_rounds(way, compression=None, **where):
        kv = gradkv.create("distributed", compression=compression, **options, **where)
        peers.append(rounds := Rounds(kv, sizes, gradient, np.empty_like(gradient), compression))
        actions[way] = rounds.step

    for compression in [None, *compressions]:
        add_rounds(compression or "round", compression, servers=servers)
    if rendezvous:
        gloo = Gloo(rendezvous, rank, workers, gradient)
        add_rounds("no spare")
        add_rounds("no spare, bf16", "bf16")
        add_rounds("two spares", servers=servers[:2], colocate=True)
        training = Training(gradkv.create("distributed", **options), len(gradient))
        peers += [training, gloo]
        actions |= {"refill": gloo.refill, "all-reduce": gloo.step}
        actions["step"] = lambda: training.step(under_ddp=False)
        actions["ddp step"] = lambda: training.step(under_ddp=True)
    elif rank == 0:
        local = gradkv.create("local", rank=0, world_size=1)
        own_gradient, own_weights = local.empty(len(gradient)), local.empty(len(gradient))
        own_gradient[:] = gradient
        peers.append(update := Rounds(local, sizes, own_gradient, own_weights))
        actions["update"] = update.step

    for line in sys.stdin:
        start = time.monotonic()  # One clock for all processes.
        actions[line.strip()]()
        print(json.dumps([start, time.monotonic()]), flush=True)


def echo_to(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer = memoryview(b"")
    while header := connection.recv(HEADER.size, socket.MSG_WAITALL):
        overlapped, size = HEADER.unpack(header)
        if len(buffer) != size:  # In the warm-up.
            buffer = memoryview(np.empty(size, np.uint8))
        if not overlapped:
            receive_all(connection, buffer)
            connection.sendall(buffer)
            continue
        rest = buffer
        while rest and (count := connection.recv_into(rest[:ECHO_PIECE])):
            connection.sendall(rest[:count])
            rest = rest[count:]


def echo(ip):
    listener = socket.create_server((ip, 0))

    def accept():
        while True:
            threading.Thread(target=echo_to, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print(json.dumps(listener.getsockname()), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    {"work": work, "echo": echo}[sys.argv[1]](**json.loads(sys.argv[2]))
