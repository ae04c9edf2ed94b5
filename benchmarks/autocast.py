"""A step's time outside its convolutions, under autocast. Needs torchvision.

With AMX, the convolutions of a bfloat16 step are so fast that the rest decides its speed. Any CPU
can measure that rest: here the two convolution ops only fill their results, and are not counted.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from families import FAMILIES
from model_worker import prepared
from torch import Tensor

MODELS = ("resnet50", "densenet121")
LAYOUTS = {"NCHW": "", "channels-last": "+channels_last"}
ROUNDS = 7


def like_result(shape: Sequence[int], *operands: Tensor) -> Tensor:
    """In the layout that torch would choose, with values that differ within each channel."""
    is_last = any(not each.is_contiguous() for each in operands)
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    result = torch.empty(shape, dtype=operands[0].dtype, memory_format=memory_format)
    return result.copy_(torch.randn(shape[2:], dtype=result.dtype))


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    shape = torch.convolution(input.to("meta"), weight.to("meta"), None, *geometry).shape
    return like_result(shape, input, weight)


def backward(gradient: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    of_input, of_weight, of_bias = rest[-1]
    return (
        like_result(input.shape, input, weight) if of_input else None,
        torch.zeros_like(weight) if of_weight else None,
        gradient.new_zeros(gradient.shape[1]) if of_bias else None,
    )


def work(name: str, contender: str) -> None:
    """Takes a step for each line of its input."""
    inside: list[float] = []

    def timed(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*arguments)
            inside.append(time.perf_counter() - start)
            return result

        return run

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", timed(forward), "CPU")
    library.impl("convolution_backward", timed(backward), "CPU")
    model, batch = prepared(name, set(contender.split("+")))
    for _ in sys.stdin:
        inside.clear()
        model.zero_grad()
        start = time.perf_counter()
        with torch.autocast("cpu"):
            output = model(batch)
        output.float().square().mean().backward()
        print(json.dumps({"seconds": time.perf_counter() - start - sum(inside)}), flush=True)


def race(name: str) -> dict[str, float]:
    """Each contender has a process of its own, and they take turns."""
    from models import start  # which loads the package, as a baseline must not

    names = [who + layout for who in ("tuned", "convert") for layout in LAYOUTS.values()]
    reports: dict[str, list[dict[str, float]]] = {each: [] for each in names}
    with ExitStack() as stack:
        steps = [start(stack, Path(__file__), name, each, reports[each]) for each in names]
        for step in steps * (2 + ROUNDS):
            step()
    return {n: statistics.median(r["seconds"] for r in reports[n][2:]) for n in names}


def main() -> None:
    from mkldnn_bn._core.table import format_table  # which a baseline must not load

    rows = [["outside the convolutions", "layout", "tuned stock", "converted", "speed-up"]]
    for name in MODELS:
        seconds = race(name)
        for title, layout in LAYOUTS.items():
            theirs, ours = seconds[f"tuned{layout}"], seconds[f"convert{layout}"]
            times = [f"{each * 1e3:.0f} ms" for each in (theirs, ours)]
            rows.append([FAMILIES[name].title, title, *times, f"{theirs / ours:.2f}x"])
    print(format_table(rows))


if __name__ == "__main__":
    work(*sys.argv[1:]) if sys.argv[1:] else main()
