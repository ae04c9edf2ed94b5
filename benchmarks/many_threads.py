"""Simulates a large server: it runs many threads on the cores that there are, and counts each
thread's own CPU time. It needs a C compiler, and what requirements/ecosystem.txt lists.

The *critical path* is the slowest thread's time between two barriers, summed. It shows imbalance,
and work that each thread repeats. It knows nothing of memory bandwidth, of sockets, or of the time
that a barrier takes, and every thread starts on a cold cache.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import baselines
import torch
from families import FAMILIES
from model_worker import prepared
from torch.utils import _pytree as pytree

import mkldnn_bn
from mkldnn_bn._core.table import format_table

LAYERS = [(64, 56), (128, 28), (256, 14), (512, 7)]  # channels and side, at batch 32
MODELS = ["resnet18", "resnet50", "cifar_resnet20", "fcn", "yolo11n", "mobilenet_v2"]


def measure(step: Callable[[], object], threads: int, turns: int) -> tuple[float, float]:
    """The least seconds of all threads together, and of the critical path."""
    names = ("work_seconds", "critical_seconds")
    counters = [ctypes.c_double.in_dll(ctypes.CDLL(None), name) for name in names]
    torch.set_num_threads(threads)
    found = []
    for _ in range(turns):
        before = [counter.value for counter in counters]
        step()
        found.append([c.value - start for c, start in zip(counters, before, strict=True)])
    work, critical = map(min, zip(*found, strict=True))
    return work, critical


def layer(channels: int, side: int, threads: int) -> float:
    """Forward only, because torch's backward spins on barriers of its own."""
    shapes = ((32, channels, side, side), (channels, channels, 3, 3))
    x, weight = (torch.randn(each).to(memory_format=torch.channels_last) for each in shapes)
    paths = []
    for ours in (True, False):
        with mkldnn_bn.enable(convolutions=ours):
            paths.append(measure(lambda: torch.conv2d(x, weight, None, 1, 1), threads, 7)[1])
    return paths[0] / paths[1]


def whole_step(name: str, threads: int) -> float:
    is_image = len(FAMILIES[name].input) > 3
    model, batch = prepared(name, {"convert", *["channels_last"] * is_image})

    def step() -> None:
        model.zero_grad()
        torch.stack(
            [each.square().mean() for each in pytree.tree_leaves(model(batch))]
        ).sum().backward()

    ideal = measure(step, 2, 2)[0] / threads
    return measure(step, threads, 2)[1] / ideal


def simulate(teams: list[int], models: list[str]) -> str:
    def cells(figure: Callable[..., float], *case: object) -> list[str]:
        return [f"{statistics.median(figure(*case, team) for _ in range(3)):.2f}" for team in teams]

    rows = [["simulated critical path", *(f"{team} threads" for team in teams)]]
    for channels, side in LAYERS:
        title = f"3 x 3 forward, {channels} channels, side {side}: over torch's"
        rows.append([title, *cells(layer, channels, side)])
    rows += [
        [f"{FAMILIES[name].title} step: over the ideal", *cells(whole_step, name)]
        for name in models
    ]
    return format_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 56])
    parser.add_argument("--models", nargs="*", choices=FAMILIES, default=MODELS)
    arguments = parser.parse_args()
    if hasattr(ctypes.CDLL(None), "critical_seconds"):
        print(simulate(arguments.threads, arguments.models))
        return
    variables = baselines.environment(tuned=True)
    variables.update(OMP_WAIT_POLICY="passive", MKL_DYNAMIC="false")
    variables.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")
    with tempfile.TemporaryDirectory() as folder:
        source, timer = Path(__file__).with_name("phases.c"), f"{folder}/phases.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", timer], check=True)
        variables["LD_PRELOAD"] += f" {timer}"
        subprocess.run([sys.executable, *sys.argv], env=variables, check=True)


if __name__ == "__main__":
    main()
