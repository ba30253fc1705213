"""Judges results against the project's targets."""

import operator

IN_TORCH = ("gloo", "zero")  # Either may be PyTorch's best, so both are held to its target.
OVER_TORCH = {"RMSprop": 8, "SGD": 6, "AdamW": 5}
OF_BARE_LOOP = 1.1
OF_TCP = 2
BYTES_A_PARAMETER = 18
OF_PEERS_ADDED_TIME = 0.25
TABLE_OVER_DDP = 3
TABLE_SIZE_EFFECT = 1.5
TABLE_COPIES = 1.1
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def seconds_of(result):
    """By way. Each group's are scaled so that gradkv's time is the same in all."""
    groups = result["groups"]
    return {
        way["way"]: way["median_s"] * (groups[0][0]["median_s"] / group[0]["median_s"])
        for group in groups
        for way in group
    }


def bytes_a_parameter(result, way):
    """In all workers together."""
    return way["bytes_per_worker"] * result["workers"] / result["values"]


def judge(result):
    """A way that could not run gives a verdict whose `value` and `met` are null."""
    ways = [way for group in result["groups"] for way in group] + result["skipped"]
    verdicts = []
    for way in {way["way"]: way for way in reversed(ways)}.values():
        for claim, bound, target, measure in _claims(result, way):
            try:
                value = measure(seconds_of(result))
            except KeyError:
                value = None
            met = None if value is None else BOUNDS[bound](value, target)
            verdicts.append(
                {"claim": claim, "bound": bound, "target": target, "value": value, "met": met}
            )
    return verdicts[::-1]


def _claims(result, way):
    """What is claimed of gradkv beside `way`, with a function from the medians to a value."""
    work, name, is_peer = result["work"], way["way"], way["role"] == "peer"
    faster, added = f"times as fast as {way['title']}", f"time added, over {way['title']}'s"

    def speed_up(s):
        return s[name] / s["gradkv"]

    def of_its_time(s):
        return s["gradkv"] / s[name]

    def added_time(s):
        return (s["gradkv"] - s["alone"]) / (s[name] - s["alone"])

    def optimizers_time(s):
        starts_at_backward = way.get("settings", {}).get("exchange") == "DDP"
        return (s["optimizer"] - s["hand-over"]) / (s[name] - starts_at_backward * s["hand-over"])

    def memory(_):
        return bytes_a_parameter(result, way)

    if "step" in work and name == "gradkv":
        yield "bytes a parameter", "at most", BYTES_A_PARAMETER, memory
    elif "step" in work and is_peer and result["workers"] == 2:
        yield added, "at most", OF_PEERS_ADDED_TIME, added_time
    elif work in ("resnet50", "gpt2") and name in IN_TORCH:
        yield faster, "at least", OVER_TORCH[result["rule"]], speed_up
    elif work in ("resnet50", "gpt2") and name == "bare":
        yield "times the bare loop's time", "at most", OF_BARE_LOOP, of_its_time
    elif work == "resnet50" and name == "distributed":
        yield "through a server, times TCP's time", "at most", OF_TCP, lambda s: s[name] / s["tcp"]
    elif work == "tiny" and is_peer:
        yield f"DistributedOptimizer's {added}", "under", 1, optimizers_time
    elif work == "embedding" and name == "gradkv":
        yield "copies of the table and its state", "under", TABLE_COPIES, lambda s: memory(s) / 8
    elif work == "embedding" and is_peer:
        yield faster, "at least", TABLE_OVER_DDP, speed_up
    elif work == "embedding" and name == "tenth":
        yield "times a tenth of the table's time", "under", TABLE_SIZE_EFFECT, of_its_time
