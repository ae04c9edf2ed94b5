"""Which thread would write what, on servers that the tests do not run on."""

import math

import torch
from helpers import plan_for, to_layout

CACHE_LINE = 64
NOBODY = 255


def split_of(module, shape, layout, threads, backward, dtype=torch.float32, per_sample=False):
    """The share of each thread in one call of the stage that runs `module`."""
    x = to_layout(torch.empty(shape, device="meta", dtype=dtype), layout)
    plan = plan_for(module.to(dtype), x)
    return plan.kernels.split(threads, backward, per_sample)


def shares(*arguments):
    """The work that each thread gets."""
    return [share.work for share in split_of(*arguments)]


def writers(split, elements):
    """The thread that writes each element, in the order of memory. Each must have just one."""
    writer = torch.full((elements,), NOBODY, dtype=torch.uint8)
    written = 0
    for thread, share in enumerate(split):
        for box in share.writes:
            writer.as_strided(box.size, box.stride, box.offset).fill_(thread)
            written += math.prod(box.size)
    assert written == elements
    assert writer.max() < NOBODY
    return writer


def shared_lines(writer, dtype):
    """The fraction of the cache lines that more than one thread writes."""
    per_line = CACHE_LINE // dtype.itemsize
    lines = writer[: len(writer) // per_line * per_line].view(-1, per_line)
    return (lines.amin(1) != lines.amax(1)).float().mean().item()
