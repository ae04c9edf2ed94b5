"""Whole training steps of torchvision's models and UNets: time and peak memory. Needs torchvision.

Each contender has a process of its own, and those of a race take turns step by step.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import baselines
import torchvision
from unet import DESIGNS

from mkldnn_bn.bench.harness import environment
from mkldnn_bn.bench.timing import interleave, progress

MODELS = (
    *("resnet18", "resnet50", "densenet121", "mobilenet_v2", "efficientnet_b0"),
    *DESIGNS,
    "vit_b_32",  # has no layer of ours
)
# The contenders on each layout. The baseline is the first, or `tuned_nchw` if that is faster.
# "compiled" is channels-last too.
RACES = {
    "nchw": ("default", "arena", "enable", "convert"),
    "channels_last": ("tuned", "tuned_nchw", "convert", "save_memory", "convert_nchw"),
    "compiled": ("tuned_compiled", "convert"),
    "mkldnn": ("default", "tuned", "unfused", "convert"),
}
# More such processes would leave 24 GB so little room that their arenas gave memory back.
LEFT_OUT = {"densenet121": ("enable", "convert_nchw"), "resnet50": ("enable",)}
WARM_UP = 2  # the optimiser has its state from the second step on

WORKER = Path(__file__).with_name("model_worker.py")


def stepper(worker: subprocess.Popen[str], reports: list[dict[str, float]]) -> Callable[[], None]:
    def step() -> None:
        assert worker.stdin is not None
        assert worker.stdout is not None
        print(file=worker.stdin, flush=True)
        line = worker.stdout.readline()
        if not line:
            sys.exit(f"This contender ended early: {worker.args!r}")
        reports.append(json.loads(line))

    return step


def race(model: str, layout: str, rounds: int) -> dict[str, Any]:
    names = [name for name in RACES[layout] if name not in LEFT_OUT.get(model, ())]
    reports: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with ExitStack() as stack:
        steps = {}
        for name in reports:
            command = [sys.executable, str(WORKER), model, layout, name]
            variables, pipe = baselines.environment(tuned=name.startswith("tuned")), subprocess.PIPE
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables)
            steps[name] = stepper(stack.enter_context(worker), reports[name])
        for step in list(steps.values()) * WARM_UP:
            step()
        losses = [each[0]["loss"] for each in reports.values()]
        if not all(abs(loss - losses[0]) < 1e-3 * losses[0] for loss in losses):
            sys.exit(f"{model}: the first losses differ: {losses}")
        timings = interleave(steps, 0, rounds, calls=1)
    results = {
        name: {**timing._asdict(), "peak_mib": reports[name][-1]["peak_mib"]}
        for name, timing in timings.items()
    }
    return {"model": model, "layout": layout, "contenders": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*DESIGNS, *torchvision.models.list_models()], metavar="M"
    )
    parser.add_argument("--layouts", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the results")
    arguments = parser.parse_args()
    baselines.environment(tuned=True)
    cases = [
        (model, layout)
        for layout in arguments.layouts
        for model in arguments.models or (["resnet18"] if layout == "mkldnn" else MODELS)
    ]
    races = []
    for model, layout in progress(cases):
        races.append(race(model, layout, arguments.rounds))
        for name, result in races[-1]["contenders"].items():
            figures = "{seconds:.3f} s, spread {spread:.0%}, peak {peak_mib:.0f} MiB"
            print(f"{model} {layout} {name}: {figures.format(**result)}", flush=True)
    if arguments.json:
        document = {"environment": environment(), "races": races}
        arguments.json.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
