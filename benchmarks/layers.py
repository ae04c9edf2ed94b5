"""The longer layer benchmarks. Each suite prints its tables and stores its results as JSON."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from mkldnn_bn.bench import harness, present
from mkldnn_bn.bench.cases import FORMATS, LAYOUTS, OTHER_SHAPES, RESNET50, Case

DENSE = tuple(FORMATS)
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def resnet(layouts: tuple[str, ...], **options: str) -> list[Case]:
    return [Case(shape, layout, **options) for layout in layouts for shape in RESNET50]  # type: ignore[arg-type]


# The cases of each suite, and the peers timed beside stock and the floor.
SUITES: dict[str, tuple[list[Case], tuple[str, ...]]] = {
    "resnet": (resnet(LAYOUTS), ()),
    "relu": (resnet(LAYOUTS, activation="relu"), ()),
    "bfloat16": (resnet(DENSE, dtype="bfloat16"), ()),
    "tuned": (resnet(DENSE) + resnet(DENSE, activation="relu"), ()),
    "peers": (resnet(DENSE), ("mkldnn", "onednn", "compile")),
    "blocked": (resnet(("blocked",)), ("mkldnn", "ours_on_mkldnn", "simd")),
    "inference": (resnet(DENSE, mode="eval") + resnet(DENSE, mode="frozen"), ()),
    "shapes": ([Case(s, layout) for layout in DENSE for s in (*OTHER_SHAPES, (32, 64))], ()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=1.0, help="per case")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name in arguments.suites:
        if name == "tuned" and not TUNED_ALLOCATOR.items() <= os.environ.items():
            # The allocator reads its settings when the process starts.
            command = [sys.executable, *sys.argv, "--suites", name]
            subprocess.run(command, env={**os.environ, **TUNED_ALLOCATOR}, check=True)
            continue
        if name == "tuned":
            # Grows the heap now, or stock would pay for its page faults in the first case.
            torch.ones(4 << 30, dtype=torch.uint8)
        cases, peers = SUITES[name]
        run = harness.run([case for case in cases if case.is_possible()], peers, arguments.seconds)
        run.save(arguments.folder / f"{name}.json")
        tables = (present.details(run.results), present.summary(run.results))
        print(f"## {name}", *tables, sep="\n\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
