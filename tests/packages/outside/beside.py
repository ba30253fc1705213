"""Usage: beside.py SERVER MODULE... Imports the modules in that order, uses them all at once, and
prints what it has mapped."""

import importlib
import sys
from pathlib import Path


def main(server):
    import grpc
    import torch
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    import gradkv.torch

    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        return model, torch.optim.RMSprop(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(8.0).view(2, 4)).square().mean().backward()
        optimizer.step()

    for backend, options in ("local", {}), ("distributed", {"servers": server}):
        plain, (model, optimizer) = start(), start()
        with gradkv.create(backend, **options) as kv, grpc.insecure_channel(server) as channel:
            optimizer = gradkv.torch.DistributedOptimizer(optimizer, model, store=kv)
            for _ in range(3):
                step(*plain)
                step(model, optimizer)
                request = health_pb2.HealthCheckRequest()
                health = health_pb2_grpc.HealthStub(channel).Check(request, timeout=120)
                assert health.status == health.SERVING
            torch.testing.assert_close(model.state_dict(), plain[0].state_dict())


for module in sys.argv[2:]:
    importlib.import_module(module)
main(sys.argv[1])
print(Path("/proc/self/maps").read_text())
