"""What a worker sends, and what it makes of bad answers, against a scripted server."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from raw_client import PROTOCOL, pb

import gradkv
from support.processes import HANG_TIMEOUT_S


def encode(**fields):
    return pb.ServerMessage(**fields).SerializeToString()


def results(*entries, payload=b""):
    return encode(results={"results": entries}, payload=payload)


def applied(parts):
    return results(*({"kind": "KIND_APPLIED", "key": p.key, "chunk": p.chunk} for p in parts))


@contextlib.contextmanager
def scripted_server(on_parts, protocol=PROTOCOL, on_optimizers=lambda _: None):
    """Serves one worker, and answers its pushes and pulls with what `on_parts` gives."""

    def exchange(messages, _):
        yield encode(greeting={"protocol": protocol, "instance": 1})
        for message in messages:
            match message.WhichOneof("kind"):
                case "hello":
                    yield encode(welcome={"attempt": 1, "source": [0]})
                case "request":
                    yield encode(reply={"id": message.request.id})
                case "gather":
                    yield encode(
                        gathered={"sizes": [len(message.payload)]}, payload=message.payload
                    )
                case "parts":
                    on_optimizers(message.parts.optimizers)
                    yield on_parts(message.parts.parts)
                case "goodbye" | "failure":
                    return

    handler = grpc.stream_stream_rpc_method_handler(exchange, pb.WorkerMessage.FromString)
    service = grpc.method_handlers_generic_handler("gradkv.v1.Store", {"Exchange": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address
    finally:
        server.stop(0).wait(HANG_TIMEOUT_S)


def test_a_higher_priority_passes_what_has_yet_to_leave():
    arrivals, all_queued = [], threading.Event()

    def on_parts(parts):
        all_queued.wait(HANG_TIMEOUT_S)
        arrivals.extend(part.key for part in parts)
        return applied(parts)

    large, small = np.zeros(1 << 24, "float32"), np.zeros(8, "float32")
    with scripted_server(on_parts) as address, gradkv.create("dist", servers=address) as kv:
        kv.init(["large", "low", "high"], [large, small, small])
        kv.push("large", large)
        kv.push("low", small, priority=-1)
        kv.push("high", small, priority=1)
        all_queued.set()
    assert arrivals[-1] == 1
    assert arrivals.index(2) < len(arrivals) / 2


def test_only_settings_that_differ_from_the_defaults_are_sent():
    sent, value = [], np.zeros(8, "float32")
    with (
        scripted_server(applied, on_optimizers=sent.extend) as address,
        gradkv.create("dist", servers=address) as kv,
    ):
        kv.init("w", value)
        kv.set_optimizer(gradkv.AdamW(lr=0.5, weight_decay=0, amsgrad=True))
        kv.push("w", value)
    [optimizer] = sent
    settings = {setting.name: setting.value for setting in optimizer.settings}
    assert settings == {"lr": 0.5, "weight_decay": 0, "amsgrad": 1}


VALUE = {"kind": "KIND_VALUE"}
BAD_ANSWERS = {
    "junk": b"\xff" * 20,
    "nothing": b"",
    "a short value": results(VALUE, payload=bytes(31)),
    "a long value": results(VALUE, payload=bytes(33)),
    "a value twice": results(VALUE, VALUE, payload=bytes(64)),
    "no value": results({"kind": "KIND_APPLIED"}),
    "another key": results(VALUE | {"key": 7}, payload=bytes(32)),
    "another chunk": results(VALUE | {"chunk": 1 << 60}, payload=bytes(32)),
    "an unknown kind": results({"kind": 99}),
    "a call for weights": results({"kind": "KIND_SEND_WEIGHTS"}),
    "a reply to nothing": encode(reply={"id": 99}),
    "a gather of nothing": encode(gathered={"sizes": [0]}),
}


@pytest.mark.parametrize("case", BAD_ANSWERS)
def test_a_malformed_answer_names_the_server(case):
    with (
        scripted_server(lambda _: BAD_ANSWERS[case]) as address,
        gradkv.create("dist", servers=address) as kv,
    ):
        kv.init("w", np.zeros(8, "float32"))
        with pytest.raises(gradkv.Error, match=f"server {address} sent a malformed message"):
            kv.pull("w")


def test_another_protocol_is_refused_with_both_versions():
    with (
        scripted_server(applied, protocol=3) as address,
        pytest.raises(
            gradkv.Error, match=f"{address} speaks .* 3, and this worker speaks {PROTOCOL}"
        ),
    ):
        gradkv.create("dist", servers=address)


def congestion_controls(address):
    """Of this process's connections to the server."""
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        if not entry.is_socket():
            continue
        with socket.socket(fileno=os.dup(int(entry.name))) as copy, contextlib.suppress(OSError):
            if copy.getpeername()[1:2] == (int(address.rpartition(":")[2]),):
                name = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
                found.append(name.rstrip(b"\0").decode())
    return found


def test_bbr_is_avoided_and_the_user_may_choose(start_server, monkeypatch):
    address = start_server().address
    with gradkv.create("dist", servers=address):
        (default,) = congestion_controls(address)
        assert not default.startswith("bbr")
    monkeypatch.setenv("GRADKV_TCP_CONGESTION", "reno")
    address = start_server().address
    with gradkv.create("dist", servers=address):
        assert congestion_controls(address) == ["reno"]
    monkeypatch.setenv("GRADKV_TCP_CONGESTION", "fastest")
    with pytest.raises(gradkv.Error, match='GRADKV_TCP_CONGESTION is "fastest"'):
        gradkv.create("dist", servers=address)
