"""An all-gather in tagged messages. gloo pairs its own collectives by their order, and
DistributedDataParallel may start one before ours on one rank, and after ours on another."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

_TAG = 28_002  # one that a program is unlikely to use
# Where all cores are busy, a thread that mostly sleeps gets its messages through sooner.
_messengers: WeakKeyDictionary[Any, ThreadPoolExecutor] = WeakKeyDictionary()


def exchange(row: Tensor, group: Any) -> Tensor:
    """The `row` of each of the group's ranks."""
    if group not in _messengers:
        _messengers[group] = ThreadPoolExecutor(1)
    return _messengers[group].submit(_swap, row, group).result()


def _swap(row: Tensor, group: Any) -> Tensor:
    rows = row.expand(group.size(), -1).contiguous()
    others = [rank for rank in range(len(rows)) if rank != group.rank()]
    transfers = [group.recv([rows[rank]], rank, _TAG) for rank in others]
    for transfer in transfers + [group.send([row], rank, _TAG) for rank in others]:
        transfer.wait()
    return rows
