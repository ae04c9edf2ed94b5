"""Whole training steps: time and peak memory. It needs what requirements/ecosystem.txt lists.

Each contender has a process of its own, and those of a race take turns. A contender's
name is its traits, joined by "+": `default`, `tuned`, `enable` or `convert`, and any of
`channels_last`, `autocast`, `compiled`, `hooks`, `meta_tensor`, `save_memory` and `released`.
The last runs an earlier release, which `make build/released` installs.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import baselines
from families import FAMILIES

from mkldnn_bn.bench.harness import environment
from mkldnn_bn.bench.timing import interleave, progress

USUAL = ["tuned", "tuned+channels_last", "enable", "convert", "convert+channels_last"]
# More contenders, for a few models.
FURTHER = {
    "resnet18": [
        "default",
        "convert+hooks",
        "tuned+channels_last+compiled",
        "enable+channels_last+compiled",
    ],
    "mobilenet_v2": ["default"],
    "dynunet": ["enable+meta_tensor"],
}
# The others are also converted under autocast. These spend their time in linear layers or calls.
ONLY_AS_GIVEN = ("vit_b_32", "tabular", "resnet18_autocast", "lenet", "tiny")
LEAST_SECONDS = 12.0  # of a race, so that quick steps get more rounds
# A process's threads spin for some milliseconds after its turn, and so slow the start of the next
# one's. Quick steps therefore follow one another in a turn, as they do in training.
TURN_SECONDS = 0.2

RELEASED = Path(__file__).parents[1] / "build/released"
WORKER = Path(__file__).with_name("model_worker.py")


def start(
    stack: ExitStack, model: str, contender: str, reports: list[dict[str, float]]
) -> Callable[[], None]:
    """Starts a worker. Each call of the result has it take a step, and adds its report."""
    command, pipe = [sys.executable, str(WORKER), model, contender], subprocess.PIPE
    variables = baselines.environment(tuned=contender.startswith("tuned"))
    if "released" in contender:
        if not (RELEASED / "mkldnn_bn").exists():
            sys.exit("There is no earlier release to time. Run `make build/released`.")
        variables["PYTHONPATH"] = str(RELEASED)
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables)
    stack.enter_context(worker)

    def step() -> None:
        assert worker.stdin is not None
        assert worker.stdout is not None
        print(file=worker.stdin, flush=True)
        line = worker.stdout.readline()
        if not line:
            sys.exit(f"This contender ended early: {worker.args!r}")
        reports.append(json.loads(line))
        # NaN takes other paths through the kernels, so its time says nothing about training.
        if not math.isfinite(reports[-1]["loss"]):
            sys.exit(f"{model} {contender}: training diverged. Lower its learning rate.")

    return step


def contenders(model: str) -> list[str]:
    is_image = len(FAMILIES[model].input) > 3
    converted = "convert" + "+channels_last" * is_image
    return [
        *(name for name in USUAL if is_image or "+" not in name),
        f"{converted}+released",
        *[f"{converted}+autocast"] * (model not in ONLY_AS_GIVEN),
        *FURTHER.get(model, []),
    ]


def race(model: str, names: list[str], rounds: int) -> dict[str, Any]:
    reports: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with ExitStack() as stack:
        steps = {name: start(stack, model, name, reports[name]) for name in names}
        # `interleave` takes a second step, with the optimiser's state, before it times any.
        for step in steps.values():
            step()
        for layout in (False, True):  # in which dropout draws other masks
            losses = {n: reports[n][0]["loss"] for n in names if ("channels_last" in n) == layout}
            for name, loss in losses.items():
                # One rounding to bfloat16 is already 4e-3.
                limit = 2e-2 if FAMILIES[model].autocast or "autocast" in name else 1e-3
                if not abs(loss / next(iter(losses.values())) - 1) < limit:
                    sys.exit(f"{model}: the first losses differ: {losses}")
        timings = interleave(steps, LEAST_SECONDS, rounds, sample_seconds=TURN_SECONDS)
    results = {
        name: {**timing._asdict(), "peak_mib": reports[name][-1]["peak_mib"]}
        for name, timing in timings.items()
    }
    return {"model": model, "contenders": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--contenders", nargs="+", help="in place of the usual ones")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the results")
    arguments = parser.parse_args()
    baselines.environment(tuned=True)
    races = []
    for model in progress(arguments.models):
        races.append(race(model, arguments.contenders or contenders(model), arguments.rounds))
        for name, result in races[-1]["contenders"].items():
            figures = "{seconds:.3f} s, spread {spread:.0%}, peak {peak_mib:.0f} MiB"
            print(f"{model} {name}: {figures.format(**result)}", flush=True)
        if arguments.json:  # after each race, since the whole run takes long
            document = {"environment": environment(), "races": races}
            arguments.json.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
