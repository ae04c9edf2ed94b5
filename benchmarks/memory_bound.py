"""Layout conversion beside a plain copy, and time per element at ten times the batch."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch

import mkldnn_bn
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench.cases import FORMATS, LAYOUTS, RESNET50, Case, Contenders
from mkldnn_bn.bench.timing import interleave, progress


def conversions() -> str:
    ratios: dict[str, list[float]] = {}
    for shape in progress(RESNET50):
        x = torch.randn(shape)
        blocked = mkldnn_bn.to_blocked(x)
        steps: dict[str, Callable[[], object]] = {"copy": partial(torch.empty_like(x).copy_, x)}
        for name, memory_format in FORMATS.items():
            dense = x.clone(memory_format=memory_format)
            steps[f"to_blocked from {name}"] = partial(mkldnn_bn.to_blocked, dense)
            steps[f"to_dense into {name}"] = partial(mkldnn_bn.to_dense, blocked, memory_format)
        timings = interleave(steps, 0.5)
        copy = timings.pop("copy").seconds
        for name, timing in timings.items():
            ratios.setdefault(name, []).append(timing.seconds / copy)
    rows = [[name, f"{geometric_mean(r):.2f}x", f"{max(r):.2f}x"] for name, r in ratios.items()]
    return format_table([["time over `copy_`", "geometric mean", "worst shape"], *rows])


def scaling() -> str:
    rows = [["time per element, batch 160 over batch 16", *LAYOUTS]]
    for sizes in progress([(64, 112, 112), (256, 56, 56)]):
        row = ["x".join(map(str, ("N", *sizes)))]
        for layout in LAYOUTS:
            steps = {str(n): Contenders(Case((n, *sizes), layout)).ours() for n in (16, 160)}
            timings = interleave(steps, 0.5)
            row.append(f"{timings['160'].seconds / timings['16'].seconds / 10:.2f}x")
        rows.append(row)
    return format_table(rows)


if __name__ == "__main__":
    print(conversions(), scaling(), sep="\n\n")
