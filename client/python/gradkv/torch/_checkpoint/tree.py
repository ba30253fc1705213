"""One parameter's state under any optimizer, as JSON and a list of tensors. Nothing is pickled."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradkv._errors import Error

Leaf: TypeAlias = dict[str, Any]
"""A tensor's "number" in the list, "dtype", "shape" and any unusual "strides".
A scalar has "value" and "on_host"."""

_SEQUENCES = {"list": list, "tuple": tuple}


def outline(value: object, tensors: list[Tensor]) -> Any:
    """It appends the tensors that it finds."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        leaf: Leaf = {"number": len(tensors), "dtype": str(value.dtype).removeprefix("torch.")}
        leaf["shape"] = list(value.shape)
        if not value.is_contiguous():
            leaf["strides"] = list(torch.empty_like(value, device="meta").stride())
        if value.dim() == 0 and not value.is_complex():
            leaf |= {"value": value.item(), "on_host": value.is_cpu}
        tensors.append(value)
        return {"tensor": leaf}
    if type(value) is dict:
        return {"dict": [outline(pair, tensors) for pair in value.items()]}
    if type(value) is list or type(value) is tuple:
        return {type(value).__name__: [outline(each, tensors) for each in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    kind = "sparse tensor" if isinstance(value, Tensor) else type(value).__name__
    raise Error(
        "unimplemented",
        f"the optimizer's state holds a {kind}, and the store takes only dense tensors, numbers, "
        "strings, lists and dicts. Leave out shard_optimizer=True, and save its state_dict().",
    )


def rebuild(tree: Any, make: Callable[[Leaf], Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return make(content)
    return _SEQUENCES.get(kind, dict)(rebuild(each, make) for each in content)


def arrays_in(tree: Any) -> Iterator[Leaf]:
    """The tensors whose elements are not in the tree."""
    for kind, content in tree.items() if isinstance(tree, dict) else ():
        if kind != "tensor":
            for each in content:
                yield from arrays_in(each)
        elif "value" not in content:
            yield content


def device_of(leaf: Leaf, parameter: Tensor) -> torch.device:
    return torch.device("cpu") if leaf.get("on_host") else parameter.device


def blank(leaf: Leaf, device: torch.device | str) -> Tensor:
    dtype = getattr(torch, leaf["dtype"])
    if "strides" in leaf:
        return torch.empty_strided(leaf["shape"], leaf["strides"], dtype=dtype, device=device)
    return torch.empty(leaf["shape"], dtype=dtype, device=device)
