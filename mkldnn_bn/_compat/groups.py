"""The process group in which synchronised layers meet."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed

_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def apart_from_world(group: Any) -> Any:
    """`group`, or for the default group a twin of it. All its ranks must call this together.

    Collectives pair by their order within a group. DistributedDataParallel may start one of its own
    before ours on one rank, and after ours on another.
    """
    world: Any = distributed.group.WORLD
    if group is not world or (timeout := _timeout(world)) is None:
        return group
    if world not in _twins:
        _twins[world] = distributed.new_group(timeout=timeout) if _counts_agree() else None
    if (twin := _twins[world]) is None:
        return world
    if _timeout(twin) != timeout:  # a program may change it once it has started up
        twin.set_timeout(timeout)
    return twin


def _counts_agree() -> bool:
    """Ranks find a new group by the number that they have made, and would wait if those differ."""
    count = distributed.get_pg_count()
    bounds = torch.tensor([count, -count], device="cpu")
    distributed.all_reduce(bounds, distributed.ReduceOp.MAX)
    return bounds.tolist() == [count, -count]


def _timeout(group: Any) -> Any:
    """None for a backend that does not tell, such as MPI."""
    try:
        backend = group._get_backend(torch.device("cpu"))
        return getattr(backend, "wrapped_pg", backend).options._timeout
    except (AttributeError, RuntimeError):
        return None
