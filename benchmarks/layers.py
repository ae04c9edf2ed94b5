"""The longer layer benchmarks. Each suite prints its tables and stores its results as JSON."""

import argparse
import subprocess
import sys
from pathlib import Path

import baselines
import torch

from mkldnn_bn.bench import harness, present
from mkldnn_bn.bench.cases import (
    FORMATS,
    LAYOUTS,
    NORM_SHAPES,
    OTHER_SHAPES,
    RESNET50,
    SMALL_SHAPES,
    Case,
)

DENSE = tuple(FORMATS)


def cases(
    layouts: tuple[str, ...], shapes: tuple[tuple[int, ...], ...] = RESNET50, **options: str
) -> list[Case]:
    return [Case(shape, layout, **options) for layout in layouts for shape in shapes]  # type: ignore[arg-type]


# The cases of each suite, and the peers timed beside stock and the floor. Stock is the tuned
# baseline in all but "default".
SUITES: dict[str, tuple[list[Case], tuple[str, ...]]] = {
    "default": (cases(DENSE), ()),
    "resnet": (cases(LAYOUTS), ()),
    "relu": (cases(LAYOUTS, activation="relu"), ()),
    "silu": (cases(DENSE, activation="silu"), ()),
    "bfloat16": (cases(DENSE, dtype="bfloat16"), ()),
    "peers": (cases(DENSE), ("mkldnn", "onednn", "compile")),
    "blocked": (cases(("blocked",)), ("mkldnn", "ours_on_mkldnn", "simd")),
    "inference": (cases(DENSE, mode="eval") + cases(DENSE, mode="frozen"), ()),
    "small": (cases(DENSE, SMALL_SHAPES) + cases(DENSE, SMALL_SHAPES, activation="relu"), ()),
    "shapes": (cases(DENSE, OTHER_SHAPES), ()),
    "norms": (
        cases(DENSE, NORM_SHAPES, norm="group")
        + cases(DENSE, NORM_SHAPES, norm="group", activation="silu")
        + cases(DENSE, NORM_SHAPES, norm="instance", activation="leaky_relu")
        + cases(DENSE, NORM_SHAPES, norm="ghost")
        + cases(DENSE, NORM_SHAPES, norm="masked"),
        (),
    ),
}


def run_suite(name: str, seconds: float, folder: Path) -> None:
    # Grows tcmalloc's heap now, or stock would pay for its page faults in the first case.
    torch.ones(2 << 30, dtype=torch.uint8)
    members, peers = SUITES[name]
    run = harness.run([case for case in members if case.is_possible()], peers, seconds)
    run.save(folder / f"{name}.json")
    tables = (present.details(run.results), present.summary(run.results))
    print(f"## {name}", *tables, sep="\n\n", end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=0.5, help="per case")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--here", choices=SUITES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    if arguments.here:
        return run_suite(arguments.here, arguments.seconds, arguments.folder)
    environments = {name: baselines.environment(name != "default") for name in arguments.suites}
    for name, variables in environments.items():
        subprocess.run([sys.executable, *sys.argv, "--here", name], env=variables, check=True)


if __name__ == "__main__":
    main()
