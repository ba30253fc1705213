"""PyTorch trains through servers as under DistributedDataParallel, on one host and on several."""

import contextlib
import copy
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradkv.torch
from support.namespaces import INTERFACE, network_or_skip
from support.processes import HANG_TIMEOUT_S
from support.servers import Server
from support.torch_training import assert_ranks_agree, assert_trains_as_ddp, loss_of, wrap
from support.torch_workers import on_workers, rank, world_size

DEMO = Path(__file__).resolve().parents[2] / "client/examples/digits.py"
LOOPING_WORKER = Path(__file__).with_name("looping_worker.py")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
TOKEN = {"GRADKV_TOKEN": "token-of-the-training-tests"}
PARAMETERS = (64 + 1) * 512 + (512 + 1) * 512 + (512 + 1) * 10
STEPS = 20 * 23

# RMSprop magnifies a last-place difference to 0.05 over the demo's run, so each of its steps is
# compared from the same start. Weights are below 2, where a place is at most 1.2e-7, and a step
# with a wrong gradient is off by about the learning rate, 1e-3.
ROUNDING = 2.4e-7


@pytest.fixture
def network():
    with network_or_skip() as network:
        yield network


@pytest.fixture
def start():
    """Starts a program, which is stopped when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*command, env):
            process = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | {"OMP_NUM_THREADS": "1"} | env,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)  # torchrun passes it on to its workers.
            return process

        yield start


def output_of(process, seconds=200):
    output, errors = process.communicate(timeout=seconds)
    assert process.returncode == 0, output + errors
    return output


def addresses(servers):
    return ",".join(server.address for server in servers)


def demo_results(output):
    """The held-out accuracy in percent, and the largest difference from DDP's weights."""
    accuracy = re.search(r"^gradkv distributed +([\d.]+)%", output, re.M)
    difference = re.search(r"DDP's weights: (\S+) \(in one step\)", output)
    assert accuracy, output
    assert difference, output
    return float(accuracy[1]), float(difference[1])


def run_demo(start, servers, *flags):
    launcher = (*TORCHRUN, "--standalone", "--nproc-per-node", 2)
    demo = (DEMO, "--store", "distributed", "--lockstep", *flags)
    return demo_results(
        output_of(start(*launcher, *demo, env={"GRADKV_SERVERS": addresses(servers)}))
    )


def assert_each_took_half(servers, sources):
    """Of the gradients that `sources` senders make in the demo."""
    half = sources * STEPS * 4 * PARAMETERS / 2
    for server in servers:
        status = server.wait_for(lambda status: not status["jobs"])
        assert (status["jobs_finished"], status["jobs_failed"]) == (1, 0)
        assert status["received_bytes"] == pytest.approx(half, rel=0.1)


def test_each_step_of_the_demo_gives_ddps_weights(start_server, start):
    servers = [start_server(), start_server()]
    accuracy, difference = run_demo(start, servers)
    assert accuracy >= 95
    assert difference <= ROUNDING
    assert_each_took_half(servers, sources=1)  # The two workers share a host.


def test_nodes_that_spell_the_masters_address_differently_rendezvous(shared_server, start):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = "import gradkv; print(gradkv.create(timeout=60).num_workers)"
    nodes = [
        start(
            *(*TORCHRUN, "--nnodes", 2, "--node-rank", number, "--master-addr", spelling),
            *("--master-port", port, "--no-python", sys.executable, "-c", program),
            env={"GRADKV_SERVERS": shared_server.address},
        )
        for number, spelling in enumerate(["localhost", "127.0.0.1"])
    ]
    assert list(map(output_of, nodes)) == ["2\n", "2\n"]


def test_the_demo_learns_in_async(start_server, start):
    servers = [start_server(), start_server()]
    accuracy, difference = run_demo(start, servers, "--mode", "async")
    assert accuracy >= 95
    assert difference > 100 * ROUNDING, "these were the steps of sync"
    assert_each_took_half(servers, sources=2)


def test_each_step_of_the_demo_gives_ddps_weights_across_hosts(network, start_server, start):
    servers = [
        start_server("--listen", f"{host.ip}:0", env=TOKEN, prefix=host.prefix)
        for host in (network.add_host(), network.add_host())
    ]
    hosts = [network.add_host(), network.add_host()]
    launchers = [
        start(
            *(*host.prefix, *TORCHRUN, "--nnodes", 2, "--node-rank", number),
            *("--master-addr", hosts[0].ip, DEMO, "--store", "distributed", "--lockstep"),
            env=TOKEN | {"GRADKV_SERVERS": addresses(servers), "GLOO_SOCKET_IFNAME": INTERFACE},
        )
        for number, host in enumerate(hosts)
    ]
    first, _ = map(output_of, launchers)
    accuracy, difference = demo_results(first)
    assert accuracy >= 95
    assert difference <= ROUNDING
    assert_each_took_half(servers, sources=2)


def test_a_partition_fails_both_sides_and_frees_the_job(network, start_server, start):
    home, *hosts = (network.add_host() for _ in range(3))
    server = start_server(
        "--listen", f"{home.ip}:0", "--keepalive", 2, env=TOKEN, prefix=home.prefix
    )
    job = {"GRADKV_SERVERS": server.address, "GRADKV_JOB": "split", "GRADKV_KEEPALIVE": "2"}
    workers = [
        start(
            *(*host.prefix, sys.executable, LOOPING_WORKER),
            env=TOKEN | job | {"RANK": str(number), "WORLD_SIZE": "2"},
        )
        for number, host in enumerate(hosts)
    ]
    running = server.wait_for(lambda status: any(job["rounds"] > 2 for job in status["jobs"]))
    assert running["memory"]["weights"] > 0

    network.unplug(hosts[1])
    connected, cut_off = (json.loads(output_of(worker, HANG_TIMEOUT_S)) for worker in workers)
    assert (connected["code"], cut_off["code"]) == ("unavailable", "unavailable")
    assert re.search(r"(rank|worker) 1\b", connected["message"])
    assert server.address in cut_off["message"]
    status = server.wait_for(lambda status: not status["jobs"] and not status["memory"]["total"])
    assert [failure["job"] for failure in status["failures"]] == ["split"]


@pytest.fixture(scope="module")
def servers():
    with Server() as first, Server() as second:
        yield addresses([first, second])


def store_on(servers, host_sum):
    return gradkv.create("distributed", servers=servers, host_sum=host_sum, timeout=HANG_TIMEOUT_S)


def wide_net():
    """Its middle weight has several chunks on each server, and the rest are whole on one."""
    return nn.Sequential(
        nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3)
    )


def gentle_sgd(parameters):
    """Momentum and decay tell a missing gradient from a zero one, and scale shows a wrong mean."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=0.5)


either_way_of_summing = pytest.mark.parametrize("host_sum", [False, True])


@either_way_of_summing
@on_workers(2)
def test_weights_may_be_edited_between_steps(servers, host_sum):
    def loop(job):
        weight = job.model[2].weight
        for edit in [
            lambda: weight.detach().clamp_(-0.02, 0.02),
            lambda: weight.data[-1, -1].add_(1),  # In one chunk, on one server.
            lambda: job.model.load_state_dict(wide_net_from(seed=7).state_dict()),
            lambda: None,
        ]:
            job.step()
            edit()
        job.step()

    with store_on(servers, host_sum) as store:
        assert_trains_as_ddp(loop, wide_net, gentle_sgd, store=store)


def wide_net_from(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return wide_net()


@either_way_of_summing
@on_workers(2)
def test_unused_parameters_count_as_zero_or_are_left_alone(servers, host_sum):
    class Branches(nn.ModuleList):
        def forward(self, x, branch):
            return self[branch](x)

    def loop(job):
        for branch in [rank(), 0, 1 - rank(), 1]:  # Nobody uses the last one.
            job.optimizer.zero_grad()
            loss_of(lambda x, branch=branch: job.forward(x, branch)).backward()
            job.optimizer.step()

    def make_model():
        return Branches(wide_net() for _ in range(3))

    with store_on(servers, host_sum) as store:
        assert_trains_as_ddp(loop, make_model, gentle_sgd, unused=True, store=store)


@either_way_of_summing
@on_workers(2)
def test_a_bfloat16_model_has_ddps_bits_where_nothing_is_rounded(servers, host_sum):
    def make_model():
        model = nn.Linear(600, 600, bias=False, dtype=torch.bfloat16)
        model.weight.data.random_(-8, 8)
        return model

    def loop(job):
        for _ in range(3):
            inputs, slopes = torch.randint(-2, 3, (2, 1, 600), dtype=torch.bfloat16)
            job.optimizer.zero_grad()
            job.forward(inputs).backward(slopes)
            job.optimizer.step()

    with store_on(servers, host_sum) as store:
        assert_trains_as_ddp(loop, make_model, lambda p: torch.optim.SGD(p, lr=0.5), store=store)


@either_way_of_summing
@on_workers(2)
def test_a_bfloat16_model_takes_an_fp32_step_and_rounds_once(servers, host_sum):
    torch.manual_seed(0)
    exact = wide_net()
    model = copy.deepcopy(exact).bfloat16()
    reference = gentle_sgd(exact.parameters())
    pairs = list(zip(model.parameters(), exact.parameters(), strict=True))
    torch.manual_seed(1 + rank())
    with store_on(servers, host_sum) as store:
        optimizer = wrap(model, gentle_sgd(model.parameters()), store)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(lambda x: model(x.bfloat16())).backward()
            for narrow, wide in pairs:
                wide.data.copy_(narrow)
                wide.grad = narrow.grad.float() / world_size()
                dist.all_reduce(wide.grad)
            reference.step()
            optimizer.step()
            half_a_place = torch.finfo(torch.bfloat16).eps / 2
            for narrow, wide in pairs:
                torch.testing.assert_close(narrow.float(), wide, rtol=half_a_place, atol=1e-8)
    assert_ranks_agree(model.parameters())


@pytest.mark.parametrize("average_grads", [False, True])
@on_workers(2)
def test_two_bit_counts_each_gradient_once(servers, average_grads):
    """The threshold applies to each rank's own gradient, and passes under no_sync() send none."""
    model = nn.Linear(600, 600, bias=False)
    nn.init.zeros_(model.weight)
    random = torch.Generator().manual_seed(0)
    residuals, expected = torch.zeros(2, 600, 600), torch.zeros(600, 600)
    with gradkv.create("dist", servers=servers, host_sum=False, compression="2bit") as store:
        optimizer = gradkv.torch.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), lr=1), model, store, average_grads=average_grads
        )
        for step in range(8):
            gradients = torch.randint(-4, 5, (3, 2, 600, 600), generator=random) / 8
            dropped, first, second = gradients[:, rank()]
            with optimizer.no_sync():
                if step >= 6:
                    model(torch.eye(600)).backward(dropped.T)
                    optimizer.zero_grad()
                if step in (3, 7):
                    model(torch.eye(600)).backward(first.T)
                else:
                    second = first + second
            model(torch.eye(600)).backward(second.T)
            optimizer.step()
            optimizer.zero_grad()

            residuals += gradients[1:].sum(0)
            sent = residuals.sign() * 0.5 * (residuals.abs() >= 0.5)
            residuals -= sent
            expected -= sent.sum(0) / 2
            assert torch.equal(model.weight, expected), step


def test_async_needs_a_store_of_the_users_and_refuses_edits(start_server):
    model = nn.Linear(3, 2)
    with pytest.raises(gradkv.Error, match=r"pass store=gradkv\.create"):
        gradkv.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model, "dist_async")
    with gradkv.create("dist_async", servers=start_server().address) as kv:
        first, second = (
            gradkv.torch.DistributedOptimizer(torch.optim.SGD([parameter], lr=1), model, kv)
            for parameter in model.parameters()
        )
        expected = model.weight.detach() - 1
        model(torch.ones(3)).sum().backward()
        with torch.no_grad():
            model.bias.zero_()
        first.step()
        assert torch.equal(model.weight, expected)
        with pytest.raises(gradkv.Error, match='"bias" was edited between steps'):
            second.step()
