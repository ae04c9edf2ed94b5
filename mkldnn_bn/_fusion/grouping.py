"""Groups a schedule's steps into runs, each of which becomes one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

# A run's parameters get their gradients together. DistributedDataParallel must wait for that, and
# those that are to be added to earlier ones take memory until then.
_LONGEST = 8
_FULL_MIB = 8  # of weights


class Flow(NamedTuple):
    """The places that a step reads and makes."""

    step: int  # its index in the schedule
    is_ours: bool  # it is a call of our kernels
    reads: Collection[int]
    makes: Collection[int]
    weight_mib: int = 0


def run_ends(flows: Sequence[Flow], kept: Collection[int]) -> set[int]:
    """The steps that end a run. `kept` has the places that are used after the schedule.

    Only the results of a run's last step leave it. So whatever gradient reaches the run would also
    have passed all its steps, were they separate nodes.
    """
    last_read = {place: i for i, flow in enumerate(flows) for place in flow.reads}
    ends, first = set(), 0
    while first < len(flows):
        last = reach = first
        for i in range(first, min(first + _LONGEST, len(flows))):
            if not flows[i].is_ours or sum(each.weight_mib for each in flows[first:i]) >= _FULL_MIB:
                break
            last = i if reach <= i else last
            uses = (
                len(flows) if p in kept else last_read.get(p, len(flows)) for p in flows[i].makes
            )
            reach = max(reach, *uses)
        ends.add(flows[last].step)
        first = last + 1
    return ends
