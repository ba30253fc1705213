"""Judges results against the project's targets. Each ratio comes from one group."""

import operator

IN_TORCH = ("gloo", "zero")  # Either may be PyTorch's best, so both are held to its target.
OVER_TORCH = {"RMSprop": 7, "SGD": 5, "AdamW": 5}
OVER_OTHER_PEERS = 3
OF_BARE_LOOP = 1.2
MICROSECONDS_A_KEY = 2
OF_DDPS_ADDED_TIME = 1 / 3
TABLE_OVER_DDP = 3
TABLE_SIZE_EFFECT = 1.5
TABLE_COPIES = 1.1
BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}


def judge(result):
    """A way that could not run gives a verdict whose `value` and `met` are null."""
    measured = [(way, group) for group in result["groups"] for way in group[1:]]
    verdicts = []
    for way, group in measured + [(way, None) for way in result["skipped"]]:
        for claim, bound, target, measure in _claims(result, way):
            value = group and measure({each["way"]: each["median_s"] for each in group})
            met = None if value is None else BOUNDS[bound](value, target)
            verdicts.append(
                {"claim": claim, "bound": bound, "target": target, "value": value, "met": met}
            )
    return verdicts


def _claims(result, way):
    """What is claimed of gradkv beside `way`, with a function from a group's medians to a value."""
    work, name, is_peer = result["work"], way["way"], way["role"] == "peer"
    faster = f"times as fast as {way['title']}"

    def speed_up(s):
        return s[name] / s["gradkv"]

    def beyond_bare_loop(s):
        return 1e6 * (s["gradkv"] - s["bare"]) / result["keys"]

    def added_time(s):
        return (s["gradkv"] - s["alone"]) / (s["gloo"] - s["alone"]) if "alone" in s else None

    def copies(_):
        return result["groups"][0][0]["bytes_per_worker"] * result["workers"] / 8 / result["values"]

    if work in ("resnet50", "gpt2") and is_peer:
        target = OVER_TORCH[result["rule"]] if name in IN_TORCH else OVER_OTHER_PEERS
        yield faster, "at least", target, speed_up
    elif work in ("resnet50", "gpt2") and name == "bare":
        yield "times the bare loop's time", "at most", OF_BARE_LOOP, lambda s: 1 / speed_up(s)
    elif work == "tiny" and is_peer:
        yield faster, "above", 1, speed_up
    elif work == "tiny" and name == "bare":
        yield (
            "microseconds a key beyond the bare loop",
            "under",
            MICROSECONDS_A_KEY,
            beyond_bare_loop,
        )
    elif work == "step" and is_peer:
        yield "time added, over what DDP adds", "at most", OF_DDPS_ADDED_TIME, added_time
    elif work == "embedding" and is_peer:
        yield faster, "at least", TABLE_OVER_DDP, speed_up
        yield "copies of the table and its state", "under", TABLE_COPIES, copies
    elif work == "embedding" and name == "tenth":
        yield (
            "times a tenth of the table's time",
            "under",
            TABLE_SIZE_EFFECT,
            lambda s: 1 / speed_up(s),
        )
