"""How synchronised layers reach the other ranks of a process group."""

import atexit
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed

_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
# A thread of gloo's that frees a tensor while the interpreter shuts down aborts the process.
atexit.register(_twins.clear)


def all_to_all(received: Tensor, sent: Tensor, group: Any) -> None:
    """`all_to_all_single`, through a twin of `group` that nothing else uses.

    Collectives pair by their order within a group. DistributedDataParallel may start one of its own
    before ours on one rank, and after ours on another. The twin does not come from `new_group`,
    which the ranks outside `group` would have to call too.
    """
    if (timeout := _timeout(group)) is None:
        distributed.all_to_all_single(received, sent, group=group)
        return
    c10d: Any = distributed  # whose stubs lack these classes
    if group not in _twins:
        store = c10d.PrefixStore("mkldnn_bn", group.get_group_store())
        _twins[group] = c10d.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    options = c10d.AllToAllOptions()
    options.timeout = timeout  # which a program may change once it has started up
    _twins[group].alltoall_base(received, sent, [], [], options).wait()


def _timeout(group: Any) -> Any:
    """None for a backend other than gloo, such as MPI."""
    try:
        backend = group._get_backend(torch.device("cpu"))
        backend = getattr(backend, "wrapped_pg", backend)
        return backend.options._timeout if backend.name() == "gloo" else None
    except (AttributeError, RuntimeError):
        return None
