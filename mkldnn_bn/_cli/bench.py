"""`python -m mkldnn_bn bench`."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import os
import re
from pathlib import Path

from .._core import activations, checks
from ..bench import harness, present
from ..bench.cases import LAYOUTS, MODES, PEERS, RESNET50, Case
from . import info

_DTYPES = [str(dtype).removeprefix("torch.") for dtype in checks.DTYPES]
_MAX_THREADS = 1024


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*){1,4}", text):
        raise argparse.ArgumentTypeError(f"expected 2 to 5 sizes like 32x64x56x56, got {text!r}")
    shape = tuple(map(int, re.split("[x,]", text)))
    if checks.values_per_channel(shape) < 2:
        raise argparse.ArgumentTypeError(f"expected more than 1 value per channel, got {text!r}")
    return shape


def _threads(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_THREADS} threads, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time of 0 or more, got {text!r}")
    return float(text)


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times batch norm beside stock PyTorch, after checking that they agree. By default: "
        "forward + backward on ResNet-50's shapes, in about a minute."
    )
    add = parser.add_argument
    add(
        "--shapes", nargs="+", type=_shape, default=RESNET50, metavar="NxCxHxW", help="2 to 5 sizes"
    )
    add("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    add("--dtypes", nargs="+", choices=_DTYPES, default=["float32"])
    add("--threads", nargs="+", type=_threads, default=[None], metavar="N", help="default: torch's")
    add("--activation", choices=activations.NAMES, help="fused in ours, a second layer in stock")
    add("--mode", choices=MODES, default="train", help="eval is forward only")
    add("--peers", nargs="*", choices=PEERS, default=[], help="to time besides stock and the floor")
    add("--seconds", type=_seconds, default=1.2, help="per case; at least 5 rounds are run")
    add("--json", type=_new_file, metavar="FILE", help="write the results")
    add("--chart", type=_new_file, metavar="FILE", help="draw a .png, .svg or .pdf chart")
    add("--load", type=Path, metavar="FILE", help="show stored results instead of measuring")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.chart and arguments.chart.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--chart must end in .png, .svg or .pdf, got {arguments.chart}")
    if arguments.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib: install it, or this package's 'plot' extra")
    choices = (arguments.threads, arguments.dtypes, arguments.layouts, arguments.shapes)
    cases = [
        Case(shape, layout, dtype, arguments.activation, arguments.mode, threads)
        for threads, dtype, layout, shape in itertools.product(*choices)
    ]
    cases = [case for case in cases if case.is_possible()]
    if not cases:
        parser.error("channels_last needs shapes with 4 or 5 sizes")
    try:
        if arguments.load:
            results = harness.Run.load(arguments.load)
        else:
            results = harness.run(cases, arguments.peers, arguments.seconds)
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")

    tables = (present.details(results.results), present.summary(results.results))
    print(info.describe(results.environment), *tables, present.LEGEND, sep="\n\n")
    for name, why in {item: 0 for result in results.results for item in result.skipped.items()}:
        print(f"{name} could not run some cases: {why}")
    if arguments.json:
        results.save(arguments.json)
    if arguments.chart:
        present.chart(results, arguments.chart)
