"""Matches the store's GPU to the model's.

A worker has one replica, and the `device` backend updates it where it lies. So the worker's store
must drive that GPU and no other.
"""

from __future__ import annotations

import torch
from torch import Tensor

import gradkv
from gradkv._errors import Error
from gradkv._store import Store

_DEVICE_SPELLINGS = {"device", "nccl", "local_allreduce_device"}
_ASYNC_SPELLINGS = {"dist_async", "dist_async_device", "dist_device_async"}


def create_store(name: str, optimizer: torch.optim.Optimizer) -> Store:
    """Collective. Left to itself, `device` would open every GPU, or the one with this rank."""
    if name.lower() in _ASYNC_SPELLINGS:
        raise Error(
            "invalid_argument",
            f'store="{name}" would not give DistributedDataParallel\'s weights. To train in async '
            f'mode all the same, pass store=gradkv.create("{name}").',
        )
    if name.lower() not in _DEVICE_SPELLINGS:
        return gradkv.create(name)
    listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    trained = [parameter for parameter in listed if parameter.requires_grad] or listed
    devices = sorted({str(parameter.device) for parameter in trained})
    if len(devices) != 1 or not devices[0].startswith("cuda"):
        raise Error(
            "invalid_argument",
            f'store="{name}" trains a model that is on one GPU, and the parameters are on '
            f"{' and '.join(devices) or 'none'}. Move the model to this worker's GPU before "
            'wrapping the optimizer, or use store="local".',
        )
    return gradkv.create(name, devices=devices)


def required_device(store: Store) -> torch.device | None:
    """Where the store needs the parameters to be. None if they may be anywhere."""
    places = [usage["place"] for usage in store.memory()]
    if store.type != "device" or places == ["host"]:  # "auto" opens no GPU before its first key.
        return None
    if len(places) > 1:
        raise Error(
            "invalid_argument",
            f"this worker's store drives {', '.join(places)}, but the worker has one replica of "
            "the model. Start one worker for each GPU, as torchrun does, and give each store only "
            "its model's GPU in devices=.",
        )
    return torch.device("cpu" if places[0].startswith("emu:") else places[0])


def check_device(name: str, parameter: Tensor, required: torch.device | None) -> None:
    if required is not None and parameter.device != required:
        raise Error(
            "failed_precondition",
            f'"{name}" is on {parameter.device}, and the store updates parameters on {required}. '
            'Move it there, or wrap a new optimizer with store="local".',
        )
