"""`python -m mkldnn_bn bench`."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import pkgutil
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._core import activations, checks
from ..bench import harness, present, stored
from ..bench.cases import LAYOUTS, MODES, NORMS, PEERS, RESNET50, Case
from ..bench.comparing import compare
from ..bench.comparison import Comparison
from ..bench.scaling import Scaling
from ..conversion import layers
from . import info

_DTYPES = [str(dtype).removeprefix("torch.") for dtype in checks.DTYPES]
_MAX_THREADS = 1024
_FORMATS: dict[int, Any] = {
    stored.LAYERS: harness.Run,
    stored.MODEL: Comparison,
    stored.SCALING: Scaling,
}
_CHARTS: dict[type, Any] = {
    harness.Run: present.chart,
    Comparison: present.model_chart,
    Scaling: present.scaling_chart,
}


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*){1,4}", text):
        raise argparse.ArgumentTypeError(f"expected 2 to 5 sizes like 32x64x56x56, got {text!r}")
    shape = tuple(map(int, re.split("[x,]", text)))
    if checks.values_per_channel(shape) < 2:
        raise argparse.ArgumentTypeError(f"expected more than 1 value per channel, got {text!r}")
    return shape


def _threads(text: str) -> list[int]:
    if not all(n.isdecimal() and 1 <= int(n) <= _MAX_THREADS for n in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_THREADS} threads, got {text!r}")
    return list(map(int, text.split(",")))


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time of 0 or more, got {text!r}")
    return float(text)


def _new_file(text: str) -> Path:
    path = Path(text)
    try:  # only a real attempt tells
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error}") from error
    return path


def _input(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"expected sizes like 32x3x224x224, got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times batch norm beside stock PyTorch, after checking that they agree. By default: "
        "forward + backward on ResNet-50's shapes, in about a minute. With --model, times a whole "
        "model as mkldnn_bn.compare does."
    )
    add = parser.add_argument
    add(
        "--shapes", nargs="+", type=_shape, default=RESNET50, metavar="NxCxHxW", help="2 to 5 sizes"
    )
    add("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    add("--dtypes", nargs="+", choices=_DTYPES, default=["float32"])
    add(
        "--threads",
        nargs="+",
        type=_threads,
        default=[[None]],
        metavar="N,N",
        help="default: torch's",
    )
    add("--activation", choices=activations.NAMES, help="fused in ours, a second layer in stock")
    add("--norm", choices=NORMS, default="batch", help="the kind of statistics")
    add("--mode", choices=MODES, default="train", help="eval is forward only")
    add("--peers", nargs="*", choices=PEERS, default=[], help="to time besides stock and the floor")
    add("--seconds", type=_seconds, help="per case (1.2), or per thread count for a model (60)")
    add("--model", metavar="MODULE:FUNCTION", help="which returns a model, given no arguments")
    add("--input", nargs="+", type=_input, metavar="NxCxHxW", help="the model's random inputs")
    add("--json", type=_new_file, metavar="FILE", help="write the results")
    add("--chart", type=_new_file, metavar="FILE", help="draw a .png, .svg or .pdf chart")
    add("--load", type=Path, metavar="FILE", help="show stored results instead of measuring")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.chart and arguments.chart.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--chart must end in .png, .svg or .pdf, got {arguments.chart}")
    if arguments.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib: install it, or this package's 'plot' extra")
    if (arguments.model is None) != (arguments.input is None):
        parser.error("--model and --input go together")
    arguments.threads = list(itertools.chain(*arguments.threads))
    try:
        if arguments.load:
            results = _FORMATS[stored.read(arguments.load)[0]].load(arguments.load)
        else:
            results = (_time_model if arguments.model else _time_layers)(parser, arguments)
        _show(results)
        if arguments.json:
            results.save(arguments.json)
        if arguments.chart:
            _CHARTS[type(results)](results, arguments.chart)
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    comparisons = results.comparisons if isinstance(results, Scaling) else [results]
    if any(isinstance(each, Comparison) and each.rows[0].timing is None for each in comparisons):
        parser.exit(1, f"{parser.prog}: the model does not run on this input\n")


def _time_layers(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Any:
    choices = (arguments.threads, arguments.dtypes, arguments.layouts, arguments.shapes)
    cases = [
        Case(shape, layout, dtype, arguments.activation, arguments.mode, threads, arguments.norm)
        for threads, dtype, layout, shape in itertools.product(*choices)
    ]
    cases = [case for case in cases if case.is_possible()]
    if not cases:
        parser.error(
            "channels_last needs shapes with 4 or 5 sizes, "
            "and group and instance norm dense ones with at least 3"
        )
    return harness.run(
        cases, arguments.peers, 1.2 if arguments.seconds is None else arguments.seconds
    )


def _time_model(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Any:
    for name in ("shapes", "layouts", "activation", "peers", "norm"):
        if getattr(arguments, name) != parser.get_default(name):
            parser.error(f"--{name} is for layers, and does not go with --model")
    if len(arguments.dtypes) > 1:
        parser.error("--model takes one value for --dtypes")
    try:
        model = pkgutil.resolve_name(arguments.model)()
    except Exception as error:  # it is the user's code
        parser.error(
            f"--model {arguments.model} gave no model: {type(error).__name__}: {error}. "
            "For the class Net in my_model.py, write my_model:Net."
        )
    if not isinstance(model, nn.Module):
        parser.error(f"--model must return a torch.nn.Module, got {type(model).__name__}")
    dtype = getattr(torch, arguments.dtypes[0])
    mixed = dtype.itemsize == 2  # as such models are trained
    model = (model if dtype != torch.float64 else model.double()).train(arguments.mode != "eval")
    if arguments.mode == "frozen":
        for layer in filter(layers.is_batch_norm, model.modules()):
            layer.eval().requires_grad_(False)
    inputs = [
        torch.randn(shape, dtype=torch.float32 if mixed else dtype) for shape in arguments.input
    ]
    seconds, comparisons = 60 if arguments.seconds is None else arguments.seconds, []
    for threads in arguments.threads:
        torch.set_num_threads(threads or torch.get_num_threads())
        with torch.autocast("cpu", dtype if mixed else None, enabled=mixed):
            comparisons.append(compare(model, *inputs, seconds=seconds))
    return Scaling(comparisons) if len(comparisons) > 1 else comparisons[0]


def _show(results: harness.Run | Comparison | Scaling) -> None:
    print(info.describe(results.environment), end="\n\n")
    if not isinstance(results, harness.Run):
        print(results)
        return
    tables = (present.details(results.results), present.summary(results.results))
    print(*tables, present.LEGEND, sep="\n\n")
    for name, why in {item: 0 for result in results.results for item in result.skipped.items()}:
        print(f"{name} could not run some cases: {why}")
