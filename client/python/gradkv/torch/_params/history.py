"""What a script has changed since it wrapped its optimizers, for a worker that joins late.

The servers know keys by number, so the joiner makes those that it lacks in the members' order.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gradkv.torch._params import placement
from gradkv.torch._params.plan import Admitted

if TYPE_CHECKING:
    from gradkv.torch._replica import Replica


def describe(replica: "Replica") -> Any:
    slots = replica.planner.plan().slots
    by_id, groups = replica.registry.by_id, replica.wrapped.groups
    return (
        [(s.name, s.key, s.admitted_as is not None, s.parameter.requires_grad) for s in slots],
        [[by_id[id(p)].index for p in group["params"] if id(p) in by_id] for group in groups],
        dict(replica.planner.uses),
    )


def replay(
    replicas: Mapping[str, "Replica"], described: Mapping[str, Any], lacking: list[Admitted]
) -> None:
    """It involves nobody else. With another model it does nothing, and the store objects."""
    names = {n: [slot.name for slot in r.planner.plan().slots] for n, r in replicas.items()}
    if names != {n: [name for name, *_ in slots] for n, (slots, *_) in described.items()}:
        return
    for namespace, (_, groups, _) in described.items():
        replica = replicas[namespace]
        for indices in groups[len(replica.wrapped.groups) :]:
            parameters = [replica.registry.slots[index].parameter for index in indices]
            replica.wrapped.add_group({"params": parameters})
        replica.planner.plan()

    for namespace, keys in [each for each in lacking if each[0] in replicas]:
        registry = replicas[namespace].registry
        for index, key in keys.items():
            registry.slots[index].key, registry.slots[index].admitted_as = key, None
        registry.changed()
        placement.admit(replicas[namespace].store, registry, registry.plan.mask_of(list(keys)))

    for namespace, (slots, _, uses) in described.items():
        replica = replicas[namespace]
        for slot, (_, key, is_keyed, trains) in zip(replica.registry.slots, slots, strict=True):
            slot.key, slot.admitted_as = key, slot.admitted_as if is_keyed else None
            slot.parameter.requires_grad = trains
        dict.update(replica.planner.uses, uses)
        replica.registry.changed()
        replica.state.stored.start()
