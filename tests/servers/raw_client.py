"""A client made from store.proto by grpcio alone, which sends whatever it is given."""

import hmac
import importlib.util
import queue
import tempfile
from pathlib import Path

import grpc
from grpc_tools import protoc

from support.processes import HANG_TIMEOUT_S

PROTOCOL = 7
CONTRACT = Path(__file__).parents[2] / "proto/gradkv/v1/store.proto"


def _compile():
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-I{CONTRACT.parent}", f"--python_out={folder}"]
        assert protoc.main(["protoc", *flags, CONTRACT.name]) == 0
        spec = importlib.util.spec_from_file_location("store_pb2", Path(folder, "store_pb2.py"))
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


pb = _compile()


def connect(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def encode(message):
    """Bytes stay as they are; a dict has the fields of a WorkerMessage."""
    if isinstance(message, bytes):
        return message
    return pb.WorkerMessage(**message).SerializeToString()


class Peer:
    """One Exchange stream, which has been greeted. If `admitted`, it has this user's token."""

    def __init__(self, channel, admitted=True):
        self._outbox = queue.SimpleQueue()
        exchange = channel.stream_stream(
            "/gradkv.v1.Store/Exchange", response_deserializer=pb.ServerMessage.FromString
        )
        self._call = exchange(iter(self._outbox.get, None), timeout=HANG_TIMEOUT_S)
        self.greeting = self.receive("greeting").greeting
        if admitted:
            self.send(self.proof(Path("~/.config/gradkv/token").expanduser().read_text().strip()))

    def proof(self, token):
        text = b"gradkv worker " + self.greeting.challenge
        return {"proof": {"mac": hmac.digest(token.encode(), text, "sha256")}}

    def send(self, *messages):
        for message in messages:
            self._outbox.put(encode(message))

    def stop_sending(self):
        self._outbox.put(None)

    def receive(self, kind):
        """The next message, but for notifications of who is being waited for."""
        message = next(m for m in self._call if m.WhichOneof("kind") not in ("stalls", "sweep"))
        assert message.WhichOneof("kind") == kind, message
        return message

    def request(self, message):
        """Returns the refusal, if there is one."""
        self.send(message)
        reply = self.receive("reply").reply
        return reply.refusal if reply.HasField("refusal") else None

    def ending(self):
        """Reads to the end, and returns its code's name and its message."""
        try:
            for _ in self._call:
                pass
        except grpc.RpcError as error:
            return error.code().name.lower(), error.details()
        return "ok", ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call.cancel()
        self.stop_sending()
