"""200 kills and rejoins of an elastic job, with clipping and a table."""

import collections
import itertools
import random

from support.elastic import POINTS, Job, Script, assert_replays, kill_and_restart
from support.servers import Server


def test_the_weights_are_those_of_a_replay_with_the_logged_contributors(tmp_path):
    with Server() as first, Server() as second, Job(Script(), [first, second], tmp_path) as job:
        struck = collections.Counter(kill_and_restart(job, 200, random.Random(0)))
        finals = job.finish()
        assert (job.errors(), len(finals)) == ([], 3)
        assert_replays(job, finals)
        steps = job.last_step() + 1
        short = len({record["step"] for record in job.records() if len(record["by"]) < 3})
    print(f"\n{struck.total()} kills in {steps} steps, of which {short} lacked a rank")
    for point in POINTS:
        print(f"  in {point}, by rank: {[struck[rank, point] for rank in range(3)]}")
    long_points = ("forward", "backward", "step", "between")  # The store clips, inside the step.
    assert all(struck[each] for each in itertools.product(range(3), long_points))
