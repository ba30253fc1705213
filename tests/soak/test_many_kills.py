"""200 kills at seeded moments, over the three backends."""

import pytest

from support.random_kills import kill_and_resume

PLANS = {
    "local": ("local", 60, {}),
    "device": ("device", 60, {}),
    "distributed": ("distributed", 48, {"host_sum": False}),
    "host_sum": ("distributed", 32, {"host_sum": True}),
}


@pytest.mark.parametrize("plan", PLANS)
def test_every_kill_leaves_a_whole_checkpoint_and_nothing_else(plan, tmp_path):
    backend, kills, options = PLANS[plan]
    trial = kill_and_resume(backend, kills, tmp_path, seed=plan, **options)
    counts = ", ".join(f"{count} {what}" for what, count in sorted(trial.counts.items()))
    print(f"\n{plan}: {kills} kills: {counts}")
    print(f"  the slowest survivor raised after {trial.slowest_notice_s:.2f} s")
    print(f"  {len(trial.digests)} steps and checkpoints had the unbroken run's bits")
    assert trial.counts["in a save"] > 0
    assert trial.counts["left a half-made save"] > 0
