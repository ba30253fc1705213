"""Whatever a client sends fails its own job at most. Another job on the server stays exact."""

import collections
import contextlib
import itertools
import random
import struct

import grpc
import pytest
import wire_cases as cases
from google.protobuf.message import DecodeError
from raw_client import PROTOCOL, Peer, connect, encode, pb
from wire_cases import GOODBYE, MAX32, MAX64, floats, gather, pull, push

from support.processes import resident_bytes
from support.servers import Server, job_of
from support.workers import launcher_on

JOBS = (b"raw-%d" % number for number in itertools.count())


@pytest.fixture(scope="module")
def server():
    with Server("--memory-limit", "128MiB") as started:
        yield started
        assert started.stop() == 0


@pytest.fixture(scope="module")
def channel(server):
    with connect(server.address) as opened:
        yield opened


@pytest.fixture(scope="module")
def bystanders(server):
    with launcher_on(server) as launcher:
        yield launcher.start(2)


@pytest.fixture(autouse=True)
def _nothing_else_is_harmed(server, bystanders):
    """Another job has a round open throughout, and in the end only its memory is held."""
    first, second = bystanders
    (before,) = first.call("read")
    first.call("push")
    yield
    assert server.process.poll() is None, server.log()[-2000:]
    assert [second.call("step"), first.call("pull")] == [[before + 2]] * 2
    status = server.wait_for(lambda status: len(status["jobs"]) == 1)
    assert status["memory"]["total"] == status["jobs"][0]["memory"]["total"]


@pytest.fixture
def new_peer(channel, _nothing_else_is_harmed):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(Peer(channel))


def hello(peer, **fields):
    servers = [{"address": b"the-server", "instance": peer.greeting.instance}]
    usual = {
        "protocol": PROTOCOL,
        "job": next(JOBS),
        "name": b"s",
        "world_size": 1,
        "servers": servers,
    }
    usual["mode"] = "sync"
    return {"hello": usual | fields}


@pytest.fixture
def join(new_peer):
    """Makes a job with the keys of MAKE_KEYS, and gives its ranks."""

    def make(count=2, **fields):
        fields = {"job": next(JOBS), "world_size": count, **fields}
        peers = [new_peer() for _ in range(count)]
        for rank, peer in enumerate(peers):
            peer.send(hello(peer, rank=rank, **fields))
        for peer in peers:
            assert not peer.receive("welcome").welcome.busy
        for message in cases.MAKE_KEYS:
            assert peers[0].request(message) is None
        return peers

    return make


def expect_failure(peers, code, *phrases):
    for peer in peers:
        actual, message = peer.ending()
        assert actual == code, message
        for phrase in phrases:
            assert phrase in message


def await_failure(server, job):
    """For when the client must not read."""

    def find(status):
        return [failure for failure in status["failures"] if failure["job"] == job.decode()]

    return find(server.wait_for(find))[0]


def test_a_client_made_from_the_contract_alone_can_train(join):
    peers = join()
    for round in (1, 2):
        for rank, peer in enumerate(peers):
            peer.send(push(floats(rank + 1), round=round), gather(round, b"x" * rank + b"!"))
        for peer in peers:
            answer = peer.receive("results")
            assert list(answer.results.results) == [pb.Result(kind="KIND_VALUE", chunk=1)]
            assert answer.payload == floats(10 - 3 * round)
            answer = peer.receive("gathered")
            assert (answer.payload, list(answer.gathered.sizes)) == (b"!x!", [1, 2])
    for peer in peers:
        peer.send(GOODBYE)
        assert peer.ending() == ("ok", "")


@pytest.mark.parametrize("case", cases.BAD_HELLOS)
def test_a_bad_hello_is_refused(new_peer, case):
    phrase, fields = cases.BAD_HELLOS[case]
    peer = new_peer()
    peer.send(hello(peer, **fields))
    code = "failed_precondition" if "protocol" in fields else "invalid_argument"
    expect_failure([peer], code, phrase)


def test_junk_in_place_of_a_hello_is_refused(new_peer):
    peer = new_peer()
    peer.send(b"GET / HTTP/1.1\r\n\r\n")
    expect_failure([peer], "invalid_argument", "malformed")


@pytest.mark.parametrize("case", cases.TOO_EARLY)
def test_nothing_may_come_before_the_hello_or_the_welcome(new_peer, case):
    nameless, hasty = new_peer(), new_peer()
    nameless.send(cases.TOO_EARLY[case])
    expect_failure([nameless], "invalid_argument", "must be a Hello")
    hasty.send(hello(hasty, world_size=2), cases.TOO_EARLY[case])
    expect_failure([hasty], "invalid_argument", "before the Welcome")


@pytest.mark.parametrize("case", cases.POINTLESS)
def test_a_pointless_request_changes_no_result(join, case):
    (peer,) = join(1)
    for message in cases.POINTLESS[case]:
        assert peer.request(message) is None
    peer.send(push())
    assert peer.receive("results").payload == floats(9)


def test_a_push_may_need_state_that_was_not_reserved(join):
    (peer,) = join(1)
    for round, expected in [(1, 9), (2, 7.5)]:
        peer.send(push(rules=[cases.rule("SGD", lr=1, momentum=0.5)], round=round))
        assert peer.receive("results").payload == floats(expected)


@pytest.mark.parametrize(
    ("rank", "case"),
    [(0, case) for case in cases.FROM_RANK_0] + [(1, case) for case in cases.FROM_RANK_1],
)
def test_a_bad_message_fails_its_job_and_names_the_sender(join, rank, case):
    phrase, *messages = (cases.FROM_RANK_0, cases.FROM_RANK_1)[rank][case]
    peers = join()
    peers[rank].send(*messages, GOODBYE)  # Which would end it well.
    expect_failure(peers, "invalid_argument", "the-server", f"from rank {rank}", phrase)


@pytest.mark.parametrize("case", cases.FROM_A_LONE_RANK)
def test_a_message_that_breaks_the_terms_or_its_round_fails_its_job(join, case):
    terms, phrase, message = cases.FROM_A_LONE_RANK[case]
    (peer,) = join(1, **terms)
    peer.send(message, GOODBYE)
    expect_failure([peer], "invalid_argument", "from rank 0", phrase)


@pytest.mark.parametrize("message", [push(), cases.push_rows()], ids=["whole", "rows"])
def test_nobody_is_answered_for_a_payload_that_is_too_long(join, message):
    honest, other = join()
    honest.send(message)
    assert honest.request(cases.PING) is None
    other.send(message | {"payload": b"x" + floats(1)})
    with pytest.raises(grpc.RpcError, match="too many"):
        honest.receive("results")


def test_compressed_parts_are_as_the_contract_says(join):
    (peer,) = join(1, compression="2bit", threshold=2)
    peer.send(cases.compressed(bytes([0xE3, 0b01_10_01_11, 0xFF, 0xFF])))
    assert peer.receive("results").payload == struct.pack("<8f", 8, 12, 10, 8, 10, 12, 10, 8)
    (peer,) = join(1, compression="fp16")
    peer.send(cases.compressed(struct.pack("<8e", *range(8))), pull())
    assert peer.receive("results").payload == struct.pack("<8e", *range(10, 2, -1))
    assert peer.receive("results").payload == struct.pack("<8f", *range(10, 2, -1))


@pytest.mark.parametrize("mode", [{}, {"mode": "async"}], ids=["sync", "async"])
def test_a_round_that_has_been_applied_cannot_be_sent_again(join, mode):
    (peer,) = join(1, **mode)
    peer.send(push())
    assert peer.receive("results").payload == floats(9)
    peer.send(push(), GOODBYE)
    expect_failure([peer], "invalid_argument", "round 1")


def test_a_host_cannot_send_one_chunk_from_two_of_its_ranks(join):
    peers = join(host=b"one")
    peers[0].send(push())
    assert peers[0].receive("results").payload == floats(9)
    peers[1].send(push(), GOODBYE)
    expect_failure(peers[::-1], "invalid_argument", "rank 1", "round 1")


@pytest.mark.parametrize("elements", [2**26, 2**40, 2**62, 2**62 + 1, MAX64])
def test_a_huge_key_is_refused_before_anything_is_allocated(server, join, elements):
    (peer,) = join(1)
    before = resident_bytes(server)
    refusal = peer.request(cases.add(cases.key(elements=elements)))
    assert refusal.code == 8, refusal  # resource_exhausted
    assert resident_bytes(server) - before < 8 << 20
    peer.send(push())
    assert peer.receive("results").payload == floats(9)


def test_a_message_above_4_mib_fails_its_job(join):
    sender, other = join()
    sender.send(push(bytes(4 << 20)), GOODBYE)
    assert sender.ending()[0] != "ok"
    expect_failure([other], "unavailable", "rank 0")


def test_a_gather_without_end_fails_its_job(join):
    peers = join()
    peers[0].send(*[encode(gather(1, bytes(2 << 20), more=True))] * 33, GOODBYE)
    expect_failure(peers, "resource_exhausted", "64")


def test_a_stream_that_ends_without_a_goodbye_fails_its_job(join):
    quitter, other = join()
    quitter.stop_sending()
    expect_failure([other, quitter], "unavailable", "rank 0")


@pytest.mark.parametrize("code", [0, MAX32])
def test_a_failure_cannot_pass_for_success_or_forge_a_log_line(server, join, code):
    peers = join(job=b"../x\n\x1b[2J\xff")
    assert job_of(server.status(), r"../x\x0a\x1b[2J\xff")["running"]
    peers[1].send({"failure": {"code": code, "message": b"one\nforged \x1b[2J" + b"\xff" * 99_999}})
    expect_failure(peers, "internal", r"one\x0aforged")
    assert "\nforged" not in server.log()
    assert "\x1b[2J" not in server.log()


@pytest.mark.parametrize(
    ("elements", "copies", "messages"),
    [(cases.CHUNK, 4096, 4), (cases.CHUNK, 1, 4096), (1000, 4096, 64)],
    ids=["at once", "one by one", "small enough to be copied"],
)
def test_a_client_that_never_reads_cannot_fill_the_memory(server, join, elements, copies, messages):
    """It asks for 1 GB or more."""
    job = next(JOBS)
    (peer,) = join(1, job=job)
    key = cases.key(elements=elements)
    for message in (cases.add(key), cases.COMMIT, cases.fill(key["id"], 0, floats(0, elements))):
        assert peer.request(message) is None
    before = resident_bytes(server, "VmHWM")
    peer.send(*[encode(pull(copies, key=key["id"], chunk=0))] * messages)
    failure = await_failure(server, job)
    assert failure["code"] == "resource_exhausted"
    assert "rank 0 does not read" in failure["message"]
    assert resident_bytes(server, "VmHWM") - before < 64 << 20


def fields_of(message):
    """Each singular number, flag and name, at any depth, with the message that has it."""
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if hasattr(value, "append"):
            for element in value if field.message_type else ():
                yield from fields_of(element)
        elif not field.message_type:
            yield message, field
        elif message.HasField(field.name):
            yield from fields_of(value)


def mutate(messages, rng):
    index = rng.randrange(len(messages))
    way = rng.randrange(8)
    if way == 0:
        del messages[index]
    elif way == 1:
        messages.insert(rng.randrange(len(messages)), messages[index])
    elif way == 2 and messages[index]:
        damaged = bytearray(messages[index])
        damaged[rng.randrange(min(len(damaged), 200))] = rng.randrange(256)
        messages[index] = bytes(damaged)
    else:
        with contextlib.suppress(DecodeError, ValueError):  # Already junk, or out of range.
            message = pb.WorkerMessage.FromString(messages[index])
            owner, field = rng.choice(list(fields_of(message)))
            old = getattr(owner, field.name)
            choices = {
                bool: [not old],
                int: [0, 1, 2, 3, 4, 5, 1024, 65_536, 2**31 - 1, MAX32, 2**62, MAX64],
                float: [0, -1, 1e308, float("nan")],
                str: ["", "Sum", "Adam", "RMSProp", "momentum", "master_weights"],
                bytes: [b"", b"\xff" * 16, bytes(32), bytes(300)],
            }
            setattr(owner, field.name, rng.choice(choices[type(old)]))
            messages[index] = message.SerializeToString()


def test_randomly_damaged_sessions_end_with_a_stated_cause(channel):
    good = [encode(message) for message in cases.WHOLE_SESSION]
    endings = collections.Counter()
    for seed in range(400):
        rng = random.Random(seed)
        with Peer(channel) as peer:
            terms = [{}, cases.BF16, cases.TWO_BIT, {"mode": "async"}][seed % 4]
            messages = [encode(hello(peer, **terms)), *good]
            for _ in range(rng.randint(1, 3) if seed else 0):
                mutate(messages, rng)
            peer.send(*messages)
            peer.stop_sending()
            code, message = peer.ending()
        assert seed or code == "ok", f"the undamaged session failed: {message}"
        assert code not in ("internal", "unknown", "deadline_exceeded"), (seed, message)
        assert code == "ok" or message, seed
        endings[code] += 1
    assert min(endings["ok"], endings["invalid_argument"]) > 20, endings


def test_neither_compression_nor_a_long_header_inflates_in_the_server(start_server):
    server = start_server()
    before = resident_bytes(server, "VmHWM")
    with connect(server.address) as channel:
        exchange = channel.stream_stream("/gradkv.v1.Store/Exchange")
        with pytest.raises(grpc.RpcError):
            list(exchange(iter([bytes(100 << 20)]), compression=grpc.Compression.Gzip, timeout=30))
        peer = Peer(channel)
        peer.send(b"\x12\x80\x80\x80\x01" + b"\x12\x00" * (1 << 20))  # A million empty parts.
        expect_failure([peer], "invalid_argument", "outside its payload")
    assert resident_bytes(server, "VmHWM") - before < 30 << 20
