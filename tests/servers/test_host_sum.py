"""Workers of one host sum there first, so that the host sends each gradient once."""

import pytest

from support.scripted_worker import digest, noise
from support.servers import Server, job_of
from support.workers import call_all, launcher_on

LENGTH = 500_003


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield first, second


@pytest.fixture
def launcher(servers):
    with launcher_on(*servers) as made:
        yield made


def on_two_hosts(launcher, **variables):
    """Ranks take turns, so that summing by host is not summing by rank."""
    variables |= {"LOCAL_WORLD_SIZE": "2"}
    hosts = [launcher.spawn(2, variables=variables | {"GROUP_RANK": host}) for host in "01"]
    return [worker for pair in zip(*hosts, strict=True) for worker in pair]


def gradients_of_a_round(servers, launcher, workers, **options):
    """How many the servers receive, and how many results they send."""

    def measure():
        jobs = [job_of(server.status(), launcher.job) for server in servers]
        return [sum(job[field] for job in jobs) for field in ("received_bytes", "sent_bytes")]

    call_all(launcher.join(workers, **options), "init", length=LENGTH)
    before = measure()
    if options.get("mode") == "async":
        assert [worker.call("step") for worker in workers] == [[1], [2], [3], [4]]
    else:
        assert call_all(workers, "step") == [[4]] * 4
    moved = [(end - start) / (4 * LENGTH) for start, end in zip(before, measure(), strict=True)]
    assert moved == pytest.approx(
        [job_of(servers[0].status(), launcher.job)["sources"]] * 2, rel=0.01
    )
    call_all(workers, "close")
    return round(moved[0])


def test_a_host_sends_each_gradient_once_unless_that_is_turned_off(servers, launcher):
    workers = on_two_hosts(launcher)
    assert gradients_of_a_round(servers, launcher, workers) == 2
    assert gradients_of_a_round(servers, launcher, workers, host_sum=False) == 4
    assert gradients_of_a_round(servers, launcher, workers, mode="async") == 4


def test_the_environment_turns_it_off(servers, launcher):
    assert gradients_of_a_round(servers, launcher, on_two_hosts(launcher, GRADKV_HOST_SUM="0")) == 4


def test_without_a_launcher_it_must_be_asked_for(servers, launcher):
    workers = launcher.spawn(4)
    assert gradients_of_a_round(servers, launcher, workers) == 4
    assert gradients_of_a_round(servers, launcher, workers, host_sum=True) == 1


def test_sums_repeat_bit_for_bit_in_their_stated_order(launcher):
    a, b, c, d = (noise(rank, LENGTH) for rank in range(4))
    expected = {True: digest((a + c) + (b + d)), False: digest(a + b + c + d)}
    assert expected[True] != expected[False]
    workers = on_two_hosts(launcher)
    for host_sum in (True, False, True):
        launcher.join(workers, host_sum=host_sum)
        for key in range(3):
            results = call_all(workers, "sum_noise", key=key, length=LENGTH)
            assert results == [expected[host_sum]] * 4
        call_all(workers, "close")
