"""Messages for raw_client.py: the good ones that make a job, and every kind of bad one.

A bad case is mostly a phrase that its error must have, then what one rank sends.
"""

import numpy as np
from raw_client import PROTOCOL, encode, pb

CHUNK = 32_768  # Elements of float32.
TAIL = 8  # The elements in the second chunk of WEIGHTS, and in the other keys.
WEIGHTS, HALVES, COUNTS, UNFILLED, UNKNOWN = range(5)
MAX32, MAX64 = 2**32 - 1, 2**64 - 1
Part = pb.Part


def rule(name, **settings):
    return {"rule": name, "settings": [{"name": k, "value": v} for k, v in settings.items()]}


SGD, SUM = rule("SGD", lr=1), rule("Sum")


def floats(value, count=TAIL):
    return np.full(count, value, "<f4").tobytes()


def request(payload=b"", **kind):
    return {"request": {"id": 1, **kind}, "payload": payload}


def key(id=UNKNOWN, **fields):
    usual = {"name": b"key %d" % id, "dtype": pb.DTYPE_FLOAT32, "elements": TAIL, "optimizer": SGD}
    return {"id": id, "holds_average": id in (WEIGHTS, HALVES), **usual, **fields}


def add(*keys):
    return request(add_keys={"keys": keys})


def fill(key, chunk, payload):
    return request(payload, fill={"chunks": [{"key": key, "chunk": chunk}]})


def set_rule(kind, optimizer, *keys):
    return request(**{f"{kind}_rule": {"keys": keys, "optimizer": optimizer}})


def push(payload=None, rules=(SGD,), copies=1, **fields):
    part = {"kind": Part.KIND_PUSH, "key": WEIGHTS, "chunk": 1, "round": 1, "wants_value": True}
    return {
        "parts": {"optimizers": rules, "parts": [part | fields] * copies},
        "payload": floats(1) * copies if payload is None else payload,
    }


def pull(copies=1, **fields):
    part = {"kind": Part.KIND_PULL, "key": WEIGHTS, "chunk": 1}
    return {"parts": {"parts": [part | fields] * copies}}


def runs(*spans, key=WEIGHTS, **fields):
    """Each span is a begin and a size."""
    begins, sizes = [span[0] for span in spans], [span[1] for span in spans]
    return {"key": key, "begins": begins, "sizes": sizes, **fields}


ROW = runs((0, TAIL))


def push_rows(runs=ROW, payload=None, **fields):
    payload = floats(1, sum(runs["sizes"])) if payload is None else payload
    return request(payload, push_rows={"runs": runs, "round": 1, "optimizer": SGD, **fields})


def build(key=UNFILLED, payload=b"", **initializer):
    initializer = {"kind": pb.Initializer.KIND_NORMAL, "spread": 1} | initializer
    return request(payload, fill={"chunks": [{"key": key}], "initializer": initializer})


def reduce(**fields):
    return push(**{"rules": [SUM], "stage": Part.STAGE_REDUCE, "wants_value": False} | fields)


def apply(**fields):
    return push(b"", kind=Part.KIND_PUSH_NOTHING, stage=Part.STAGE_APPLY, **fields)


def compressed(payload, **fields):
    return push(payload, kind=Part.KIND_PUSH_COMPRESSED, **fields)


def gather(number, payload=b"", **fields):
    return {"gather": {"number": number, "call": b"barrier", **fields}, "payload": payload}


COMMIT = request(conclude={"commit": True})
PING = request(ping={})
GOODBYE = {"goodbye": {}}

MAKE_KEYS = [
    add(
        key(WEIGHTS, elements=CHUNK + TAIL),
        key(HALVES, dtype=pb.DTYPE_FLOAT16),
        key(COUNTS, dtype=pb.DTYPE_INT32, optimizer=SUM),
        key(UNFILLED),
    ),
    COMMIT,
    fill(WEIGHTS, 0, floats(0, CHUNK)),
    fill(WEIGHTS, 1, floats(10)),
    fill(HALVES, 0, bytes(2 * TAIL)),
    fill(COUNTS, 0, bytes(4 * TAIL)),
]

# All that a lone worker can rightly say after its Hello, without reading an answer.
WHOLE_SESSION = [
    *MAKE_KEYS,
    push(),
    pull(chunk=0),
    push(key=HALVES, chunk=0, kind=Part.KIND_PUSH_FLOAT32),
    push(key=COUNTS, chunk=0, rules=[SUM]),
    push(b"", chunk=0, kind=Part.KIND_PUSH_NOTHING),
    push_rows(more=True),
    push_rows(runs((0, TAIL), (CHUNK, TAIL))),
    push_rows(runs((4, 4), array="ARRAY_MOMENTUM"), round=2, optimizer=None, steps=7),
    request(pull_rows=runs((1, 2), key=HALVES, array="ARRAY_MASTER")),
    build(),
    gather(1, b"one", more=True),
    gather(1, b"two"),
    add(key()),
    request(conclude={"commit": False}),
    set_rule("reset", rule("Adam", master_weights=1), UNFILLED),
    COMMIT,
    set_rule("extend", rule("Adam", master_weights=1, amsgrad=1), UNFILLED),
    {"blocked": {"sweep": 0, "wakeups": 1, "waits_for": b"nothing"}},
    reduce(round=2),  # Late, since async mode ends here.
    request(measure={"keys": [WEIGHTS, HALVES]}),
    apply(round=3),
    PING,
    GOODBYE,
]

# What differs from a good Hello.
BAD_HELLOS = {
    "another protocol": ("protocol", {"protocol": PROTOCOL + 1}),
    "no protocol": ("protocol", {"protocol": 0}),
    "no workers": ("0 of 0", {"world_size": 0}),
    "too many workers": ("1024", {"world_size": MAX32}),
    "a rank past the last": ("1 of 1", {"rank": 1}),
    "a negative rank": ("4294967295 of 1", {"rank": MAX32}),
    "a long job": ("100000 bytes", {"job": b"j" * 100_000}),
    "a long name": ("100000 bytes", {"name": b"n" * 100_000}),
    "a long host": ("100000 bytes", {"host": b"h" * 100_000}),
    "no servers": ("servers", {"servers": []}),
    "too many servers": ("servers", {"servers": [{"instance": i} for i in range(257)]}),
    "an index past the servers": ("server_index", {"server_index": 1}),
    "a host in async mode": ("async", {"mode": "async", "host": b"h"}),
    "an unknown mode": ("mode", {"mode": "eager"}),
    "an attempt for the first server": ("attempt", {"attempt": 1}),
    "no attempt for a later server": ("attempt", {"servers": [{}, {}], "server_index": 1}),
    "staleness without async": ("needs async", {"staleness": 1}),
    "an unknown compression": ("compression", {"compression": "zip"}),
    "a threshold without 2bit": ("threshold", {"compression": "bf16", "threshold": 1}),
    "a threshold of zero": ("threshold", {"compression": "2bit", "threshold": 0}),
    "a threshold that is no number": ("threshold", {"compression": "2bit", "threshold": np.nan}),
}

TOO_EARLY = {
    "nothing": b"",
    "a push": push(),
    "a request": PING,
    "a gather": gather(1),
    "a goodbye": GOODBYE,
}

# In a job of two ranks that has been through MAKE_KEYS. Only rank 0 may make requests.
FROM_RANK_0 = {
    "junk": ("not protobuf", b"\xff" * 64),
    "a message cut short": ("early", encode(push())[:-1]),
    "a payload without end": ("early", b"\x7a" + b"\xff" * 9 + b"\x01"),
    "no kind of message": ("unknown kind", b""),
    "an unknown kind of message": ("unknown kind", b"\x4a\x00"),
    "a second hello": ("second Hello", {"hello": {"protocol": PROTOCOL, "world_size": 2}}),
    "round 0": ("round 0", push(round=0)),
    "a skipped round": ("round 2", push(round=2)),
    "the last round of all": ("round", push(round=MAX64)),
    "a repeated round": ("still open", push(), push()),
    "a round repeated in one message": ("still open", push(copies=2)),
    "a push before the last one's result": ("still open", push(), push(round=2)),
    "a short payload": ("early", push(floats(1)[:-1])),
    "a long payload": ("too many", push(floats(1) + b"x")),
    "no payload": ("early", push(b"")),
    "a payload with a pull": ("too many", pull() | {"payload": b"x"}),
    "a payload with a ping": ("too many", request(b"x", ping={})),
    "a push of an unknown key": ("no key", push(key=UNKNOWN)),
    "a pull of an unknown key": ("no key", pull(key=MAX32)),
    "a push of an unknown chunk": ("chunk", push(chunk=2)),
    "a chunk whose offset wraps": ("chunk", pull(chunk=2**46)),
    "the last chunk of all": ("chunk", pull(chunk=MAX64)),
    "no kind of part": ("kind 0", push(kind=0)),
    "an unknown kind of part": ("kind 99", push(kind=99)),
    "a float32 sum of integers": ("kind 3", push(key=COUNTS, chunk=0, rules=[SUM], kind=3)),
    "weights that nobody asked for": ("not asked for", push(kind=Part.KIND_WEIGHTS)),
    "a push with no rule": ("no optimizer", push(rules=[])),
    "a rule past the list": ("no optimizer", push(optimizer=MAX32)),
    "an unknown rule": ("Shampoo", push(rules=[rule("Shampoo")])),
    "an unknown setting": ("warmup", push(rules=[rule("SGD", warmup=1)])),
    "an impossible setting": ("lr", push(rules=[rule("SGD", lr=float("nan"))])),
    "another rule than the key's": ("Adam", push(rules=[rule("Adam")])),
    "master weights that were not reserved": (
        "master_weights",
        push(bytes(2 * TAIL), [rule("SGD", master_weights=1)], key=HALVES, chunk=0),
    ),
    "too many parts": ("4096", pull(copies=4097)),
    "a pull before the fill": ("not been filled", pull(key=UNFILLED, chunk=0)),
    "a push before the fill": ("not been filled", push(key=UNFILLED, chunk=0)),
    "a fill before the commit": ("no key", add(key()), fill(UNKNOWN, 0, floats(0))),
    "a second fill": ("again", fill(WEIGHTS, 1, floats(0))),
    "a short fill": ("early", fill(UNFILLED, 0, b"x")),
    "a long fill": ("too many", fill(UNFILLED, 0, floats(0, TAIL + 1))),
    "a fill of an unknown key": ("no key", fill(UNKNOWN, 0, floats(0))),
    "a fill of an unknown chunk": ("chunk", fill(UNFILLED, 1, floats(0))),
    "no kind of request": ("unknown kind", request()),
    "a key that exists": ("exists", add(key(WEIGHTS))),
    "a key twice": ("exists", add(key(), key())),
    "the last key of all": ("limit", add(key(MAX32))),
    "a long key": ("limit", add(key(name=b"k" * 100_000))),
    "no dtype": ("dtype", add(key(dtype=0))),
    "an unknown dtype": ("dtype", add(key(dtype=99))),
    "an optimizer for integers": ("int8", add(key(dtype=pb.DTYPE_INT8))),
    "a rule for an unknown key": ("no key", set_rule("reset", SGD, UNKNOWN)),
    "a rule for integers": ("int32", set_rule("reset", SGD, COUNTS)),
    "a new rule in an open round": (
        "open round",
        push(),
        set_rule("reset", rule("Adam"), WEIGHTS),
        COMMIT,
    ),
    "an extension of an unknown key": ("no key", set_rule("extend", SGD, UNKNOWN)),
    "gather 0": ("out of turn", gather(0)),
    "a skipped gather": ("out of turn", gather(2)),
    "a repeated gather": ("out of turn", gather(1), gather(1)),
    "a gather before the last one's result": ("out of turn", gather(1), gather(2)),
    "compression that was not agreed": ("kind 6", compressed(bytes(2 * TAIL))),
    "an unknown stage": ("not a stage", push(stage=3)),
    "a reduce of integers": ("stage 1", reduce(key=COUNTS, chunk=0)),
    "an apply with a gradient": ("stage 2", push(stage=Part.STAGE_APPLY)),
    "an apply with another rule": ("Adam", apply(rules=[rule("Adam")])),
    "a measure of an unknown key": ("no key", request(measure={"keys": [WEIGHTS, UNKNOWN]})),
    "a measure of a key twice": ("twice", request(measure={"keys": [WEIGHTS, WEIGHTS]})),
    "a payload with a measure": ("too many", request(b"x", measure={"keys": [WEIGHTS]})),
    "no kind of initializer": ("not an initializer", build(kind=0)),
    "an unknown initializer": ("not an initializer", build(kind=99)),
    "a negative spread": ("std", build(spread=-1)),
    "a center that is no number": ("mean", build(center=np.nan)),
    "random integers": (
        "int32",
        add(key(dtype=pb.DTYPE_INT32, optimizer=SUM)),
        COMMIT,
        build(UNKNOWN),
    ),
    "an initializer after the fill": ("again", build(HALVES)),
    "an initializer and a payload": ("too many", build(payload=floats(0))),
    "rows of an unknown key": ("no key", push_rows(runs((0, 1), key=UNKNOWN))),
    "rows past the end": ("one chunk", push_rows(runs((CHUNK + TAIL, 1)))),
    "rows over the end": ("one chunk", push_rows(runs((CHUNK, TAIL + 1)))),
    "rows across two chunks": ("one chunk", push_rows(runs((CHUNK - 1, 2)))),
    "rows whose end wraps": ("one chunk", push_rows(runs((MAX64, 2)))),
    "a run of nothing": ("one chunk", push_rows(runs((0, 0)))),
    "a run with no size": ("incomplete", push_rows(ROW | {"begins": [0, TAIL]})),
    "too few rows": ("early", push_rows(payload=floats(1)[:-1])),
    "too many rows": ("too many", push_rows(payload=floats(1) + b"x")),
    "rows of an unknown array": ("not an array", push_rows(runs((0, 1), array=6))),
    "rows of the average": ("writes the average", push_rows(runs((0, 1), array="ARRAY_AVERAGE"))),
    "an optimizer for state": ("to state", push_rows(runs((0, 1), array="ARRAY_SQUARES"))),
    "an optimizer and a step count": ("step count", push_rows(steps=1)),
    "rows with another rule": ("Adam", push_rows(optimizer=rule("Adam"))),
    "a skipped round of rows": ("out of turn", push_rows(round=2)),
    "rows before the last ones' reply": ("out of turn", push_rows(), push_rows(round=2)),
    "an empty piece": ("out of turn", push_rows(runs(), more=True)),
    "pieces with two rules": (
        "out of turn",
        push_rows(more=True),
        push_rows(optimizer=rule("SGD", lr=2)),
    ),
    "a pull of rows past the end": ("one chunk", request(pull_rows=runs((MAX64, 1)))),
    "a pull of too many rows": ("too many bytes", request(pull_rows=runs(*[(0, CHUNK)] * 17))),
    "a pull of unfilled rows": ("not been filled", request(pull_rows=runs((0, 1), key=UNFILLED))),
    "a pull of integers' state": ("no state", request(pull_rows=runs((0, 1), key=COUNTS, array=1))),
}

# In a job of one rank, whose rounds close at once. Each starts with what its Hello has.
BF16, TWO_BIT = {"compression": "bf16"}, {"compression": "2bit"}
FROM_A_LONE_RANK = {
    "short halves": (BF16, "early", compressed(bytes(2 * TAIL - 1))),
    "floats for halves": (BF16, "too many", compressed(floats(1))),
    "codes with no padding": (TWO_BIT, "early", compressed(bytes(2))),
    "too many codes": (TWO_BIT, "too many", compressed(bytes(8))),
    "a compressed 16-bit key": (BF16, "kind 6", compressed(bytes(2 * TAIL), key=HALVES, chunk=0)),
    "compressed integers": (
        TWO_BIT,
        "kind 6",
        compressed(bytes(4), rules=[SUM], key=COUNTS, chunk=0),
    ),
    "a compressed apply": (TWO_BIT, "stage 2", compressed(bytes(4), stage=Part.STAGE_APPLY)),
    "a stage in async mode": ({"mode": "async"}, "stage 1", reduce()),
    "rows that partly overlap": ({}, "overlap", push_rows(runs((0, 4), (2, 4)))),
    "rows of two lengths": ({}, "overlap", push_rows(runs((0, 4), (0, 2)))),
    "rows before the fill": ({}, "not been filled", push_rows(runs((0, 1), key=UNFILLED))),
}

FROM_RANK_1 = {
    "new keys": ("only rank 0", add(key())),
    "a new rule": ("only rank 0", set_rule("reset", SGD, WEIGHTS)),
    "a commit": ("only rank 0", COMMIT),
    "a fill": ("only rank 0", fill(UNFILLED, 0, floats(0))),
}

# Of no use, and of no harm: a push that follows them must give the usual result.
POINTLESS = {
    "a measure with nothing held": [request(measure={"keys": [WEIGHTS, UNFILLED]})],
    "a round of no rows": [push_rows(runs())],
    "a commit of nothing": [COMMIT],
    "a reservation upon another": [add(key()), add(key(UNKNOWN + 1))],
    "a rule that is never committed": [set_rule("reset", rule("Adam"), WEIGHTS, WEIGHTS)],
    "an extension to another rule": [set_rule("extend", rule("Adam", amsgrad=1), WEIGHTS)],
}
