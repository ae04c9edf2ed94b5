"""torch's own layer with our kernels under it and without. Both run on tcmalloc."""

import os
import sys
from statistics import geometric_mean

import baselines

from mkldnn_bn import _overrides
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench.cases import FORMATS, RESNET50, SMALL_SHAPES, Case, Contenders
from mkldnn_bn.bench.timing import interleave, progress


def ratio(case: Case) -> float:
    step = Contenders(case).stock()

    def switch(name: str) -> None:
        _overrides.serve(norms=name == "on")
        step()  # the first call after that is slow, and a program makes it once

    timings = interleave({"on": step, "off": step}, 0.8, prepare=switch)
    return timings["off"].seconds / timings["on"].seconds


def main() -> None:
    rows = [["`enable()`'s kernels over tuned stock", "geometric mean", "lowest", "its shape"]]
    for title, shapes in (("ResNet-50 set", RESNET50), ("small inputs", SMALL_SHAPES)):
        for layout in FORMATS:
            cases = [case for shape in shapes if (case := Case(shape, layout)).is_possible()]
            ratios = {case.shape: ratio(case) for case in progress(cases)}
            shape, lowest = min(ratios.items(), key=lambda item: item[1])
            figures = [f"{each:.2f}x" for each in (geometric_mean(ratios.values()), lowest)]
            rows.append([f"{title}, {layout}", *figures, "x".join(map(str, shape))])
    print(format_table(rows))


if __name__ == "__main__":
    if "--here" not in sys.argv:
        os.execve(
            sys.executable, [sys.executable, __file__, "--here"], baselines.environment(tuned=True)
        )
    main()
