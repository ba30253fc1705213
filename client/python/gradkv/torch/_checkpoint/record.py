"""What a checkpoint says of its optimizers and their models. docs/pytorch.md has the format.

Every later release must read it, and nothing in it depends on the number of workers.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradkv._errors import Error
from gradkv.torch._checkpoint.assigned_state import Outlined
from gradkv.torch._embedding.table import Table, tables_of
from gradkv.torch._params import checks
from gradkv.torch._params.masks import pick
from gradkv.torch._replica import Replica

HEADER = {"name": "torch", "version": 1}


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Those of its `state_dict`, each once, with placeholders for the tables."""
    transient = {
        id(module._buffers.get(name))
        for module in model.modules()
        for name in module._non_persistent_buffers_set
    }
    buffers = {name: each for name, each in model.named_buffers() if id(each) not in transient}
    return {**dict(model.named_parameters()), **buffers}


def outline(replica: Replica) -> dict[str, Any]:
    """What must be alike at `save` and at `load`. Raises for what no checkpoint can hold."""
    _check_savable(replica)
    optimizer, tables = replica.wrapped.optimizer, tables_of(replica.model)
    tensors = tensors_of(replica.model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    options: dict[str, Any] = {"master_weights": replica.wrapped.master_weights}
    if replica.wrapped.leaves_rule_unused:  # Its state is then saved in another form.
        options["shard_optimizer"] = False
    if (initial := optimizer.defaults.get("initial_accumulator_value")) is not None:
        options["initial_accumulator_value"] = float(initial)
    return {
        "class": replica.wrapped.name,
        "options": options,
        "groups": [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups],
        "tensors": {
            name: {
                "dtype": str(tables.get(id(each), each).dtype).removeprefix("torch."),
                "shape": list(tables.get(id(each), each).shape),
                "table": id(each) in tables,
                **({"hashed": True} if id(each) in tables and tables[id(each)].hashed else {}),
            }
            for name, each in tensors.items()
        },
    }


def state_outside_rules(replica: Replica) -> dict[str, Outlined]:
    """By parameter's name, for those that the wrapped optimizer steps."""
    plan = replica.planner.plan()
    slots = pick(plan.slots, plan.listed & ~plan.stateful)
    stepped = [slot for slot in slots if replica.wrapped.state.get(slot.parameter)]
    return {slot.name: replica.state.assigned.current(slot) for slot in stepped}


def _check_savable(replica: Replica) -> None:
    model = replica.model
    state_outside_rules(replica)
    problems, ignored = [], checks.ignored_names(model)
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            problems.append(f'module "{name}" has extra state')
    for name, tensor in tensors_of(model).items():
        problems += [f'"{name}" is sparse'] * tensor.is_sparse
        problems += [f'each rank has its own "{name}"'] * checks.is_ignored(name, tensor, ignored)
    if replica.planner.unshared:
        problems.insert(0, "the optimizer has a parameter that is not in the model")
    optimizer = replica.wrapped.optimizer
    is_plain = type(optimizer).state_dict is torch.optim.Optimizer.state_dict
    if not (is_plain and all(isinstance(key, Tensor) for key in optimizer.state)):
        problems.append(f"{replica.wrapped.name} keeps state that belongs to no parameter")
    if problems:
        raise Error(
            "unimplemented",
            f"{problems[-1]}, which the store's checkpoints do not hold. Save and load the "
            "state_dict() of the model and of the optimizer instead.",
        )


def parse(text: str) -> dict[str, Any]:
    if not text:
        raise Error(
            "failed_precondition",
            "this checkpoint was not saved with a DistributedOptimizer, so it has no model. Load "
            "it before wrapping the optimizer, or into another store.",
        )
    record: dict[str, Any] = json.loads(text)
    if (found := {name: record.get(name) for name in HEADER}) != HEADER:
        raise Error(
            "failed_precondition",
            f"this checkpoint has version {found['version']} of the {found['name']} record, and "
            f"this gradkv reads version {HEADER['version']} of the torch one. Upgrade gradkv.",
        )
    return record


def check(record: Mapping[str, Any], replicas: Sequence[Replica], grows_tables: bool) -> None:
    """Raises unless the checkpoint fits these optimizers and their models."""
    saved = record["optimizers"]
    _compare("the optimizers", list(saved), [replica.namespace for replica in replicas])
    for replica in replicas:
        theirs, ours = saved[replica.namespace], outline(replica)
        _compare("the optimizer", theirs["class"], ours["class"])
        _compare("the options", theirs["options"], ours["options"])
        for name, table in _tables_by_name(replica.model).items() if grows_tables else ():
            old = theirs["tensors"].get(name, {}).get("shape", [])
            if old and old[0] < table.shape[0] and not table.hashed:  # Its ids would move.
                ours["tensors"][name]["shape"][0] = old[0]
        for name in ours["tensors"] | theirs["tensors"]:
            _compare(f'"{name}"', _describe(theirs, name), _describe(ours, name))
        _compare("the number of groups", len(theirs["groups"]), len(ours["groups"]))
        for number, (old, new) in enumerate(zip(theirs["groups"], ours["groups"], strict=True)):
            for name in sorted(set(old) ^ set(new)):
                _compare(f'"{name}" in group {number}', name in old, name in new)

        tables, trained = tables_of(replica.model), set(theirs["trained"])
        for name, tensor in tensors_of(replica.model).items():
            home = tables.get(id(tensor))
            if home or name in trained:
                key = (home or replica.registry.by_id[id(tensor)]).key
                _compare(f'the key of "{name}"', theirs["tensors"][name]["key"], key)


def _tables_by_name(model: nn.Module) -> dict[str, Table]:
    tables = tables_of(model)
    return {name: tables[id(each)] for name, each in model.named_parameters() if id(each) in tables}


def aliases_of(model: nn.Module) -> dict[str, str]:
    """The further names of tied tensors, and the name under which each is saved."""
    names = {id(tensor): name for name, tensor in tensors_of(model).items()}
    every = chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    return {name: names[id(each)] for name, each in every if names.get(id(each), name) != name}


def _describe(optimizer: Mapping[str, Any], name: str) -> str:
    if (entry := optimizer["tensors"].get(name)) is None:
        return "absent"
    kind = "a hashed table of " if entry.get("hashed") else "a table of " * entry["table"]
    return f"{kind}{entry['dtype']}{entry['shape']}"


def _compare(what: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        refuse(f"{what}: {theirs} in the checkpoint, and {ours} here")


def refuse(difference: str) -> NoReturn:
    raise Error(
        "failed_precondition",
        f"the checkpoint does not fit ({difference}). Before load, build the model, wrap its "
        "optimizers and add their groups as the run that saved it did.",
    )
