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
    if group is not world:
        return group
    timeout = _timeout(world)
    if world not in _twins:
        _twins[world] = distributed.new_group(timeout=timeout)
    elif _timeout(_twins[world]) != timeout:  # a program may change it once it has started up
        _twins[world].set_timeout(timeout)
    return _twins[world]


def _timeout(group: Any) -> Any:
    """None for MPI."""
    backend = group._get_backend(torch.device("cpu"))
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
    return options and options._timeout
