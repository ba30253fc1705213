"""Where parameters live: the store's GPU, their keys, and shared memory.

A worker has one replica, and its owners update it where it lies. So a `device` store must drive
that GPU and no other, and CPU weights move into the one copy that a host's workers share.
"""

import logging
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import gradkv
from gradkv._errors import Error
from gradkv._store import Store
from gradkv.torch._params import layout
from gradkv.torch._params.masks import Mask, mask, pick
from gradkv.torch._params.plan import Registry, Slot
from gradkv.torch._sync import collectives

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
    return _gpu_of(store) if store.type == "device" else None


def _gpu_of(store: Store) -> torch.device | None:
    if not (places := store._gpus()):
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


def admit(store: Store, registry: Registry, wanted: Mask) -> None:
    """Collective. Those that are updated or averaged in the store get keys, unless they have."""
    plan, averages = registry.plan, collectives.are_in_step(store)
    new = wanted & ~plan.keyed
    if not new.any():
        return
    for slot in pick(plan.slots, new):  # Its group was added by an optimizer that has gone.
        slot.key = slot.key or f"{registry.namespace}/gradient/{slot.index}"
    dense = new & (plan.narrow | plan.wide if averages else plan.stored)
    _check_devices(store, slots := pick(plan.slots, dense))
    if narrow := pick(plan.slots, dense & plan.narrow):
        orders = layout.agree_on_orders(store, narrow[0].key, [s.parameter for s in narrow])
        for slot, order in zip(narrow, orders, strict=True):
            slot.order = order
        _init_narrow(store, narrow, [bool(plan.lazy[slot.index]) for slot in narrow])
    if wide := pick(plan.slots, dense & plan.wide):
        store.init([s.key for s in wide], [as_real(s.parameter).contiguous() for s in wide])
    if averaged := pick(plan.slots, dense & ~plan.stored):  # The store may have a default rule.
        store.set_optimizer(gradkv.Sum(), keys=[slot.key for slot in averaged], reset=True)
    _check_devices(store, slots)  # "auto" may have chosen just now.
    registry.gpu, registry.queues = _gpu_of(store), store.type != "distributed"

    for slot in pick(plan.slots, new):
        slot.admitted_as = (slot.parameter.dtype, slot.parameter.shape)
    registry.admitted.append((registry.namespace, {s.index: s.key for s in pick(plan.slots, new)}))
    registry.changed()


def weight_of(slot: Slot) -> Tensor:
    return layout.arrange(slot.parameter.data, slot.order).contiguous()


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.data.resolve_conj()) if tensor.is_complex() else tensor.data


def _check_devices(store: Store, slots: list[Slot]) -> None:
    device = required_device(store)
    for slot in slots:
        check_device(slot.name, slot.parameter, device)


def _init_narrow(store: Store, slots: list[Slot], stored: list[bool]) -> None:
    """One call for all, because "auto" chooses from what its first one holds."""
    in_step = collectives.are_in_step(store)
    shared = [in_step and s and _may_move(slot) for slot, s in zip(slots, stored, strict=True)]
    keys, weights = [slot.key for slot in slots], list(map(weight_of, slots))
    views = store._native.init(keys, weights, in_step, False, shared)
    if in_step and not store._gpus() and store.rank == 0:
        _warn_of_copies(pick(slots, mask(stored) & ~mask(shared)))
    for slot, view in zip(slots, views, strict=True):
        if view is not None:
            own = slot.parameter.data
            # Through .data, since a view would count as a second user.
            slot.parameter.data = from_dlpack(view).as_strided(own.shape, own.stride()).data
            slot.lent_at = slot.parameter.data_ptr()
            if not torch.equal(slot.parameter.data, own):  # An edit, for the step to find.
                slot.parameter.data.copy_(own)


def _warn_of_copies(slots: list[Slot]) -> None:
    if large := [s.name for s in slots if s.parameter.is_cpu and s.parameter.nbytes >= 1 << 20]:
        logging.getLogger("gradkv").warning(
            'gradkv: each worker keeps its own copy of %d large weights, such as "%s", since '
            "something else refers to their memory. Drop any state_dict() or view before wrapping.",
            len(large),
            large[0],
        )


def _may_move(slot: Slot) -> bool:
    parameter = slot.parameter
    fits = parameter.is_cpu and layout.arrange(parameter.data, slot.order).is_contiguous()
    return fits and parameter.numel() > 0 and _is_private(parameter)


def _is_private(parameter: Tensor) -> bool:
    """Whether nothing else sees its memory: no view, NumPy array or other process."""
    storage = parameter.untyped_storage()
    return (
        type(parameter) is nn.Parameter
        and storage.nbytes() == parameter.nbytes
        and (storage.resizable() or _is_copy_of_file(storage.data_ptr()))
        and not storage.is_shared()
        and not layout.other_users([parameter])[0]
    )


def _is_copy_of_file(address: int) -> bool:
    """Whether it is in a private mapping of a file, as Hugging Face leaves loaded weights."""
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    for mapping in mappings:
        span, access, _, _, inode, *_ = mapping.split()
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        if start <= address < end:
            return access.endswith(b"p") and inode != b"0"
    return False
