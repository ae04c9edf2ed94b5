"""Random single ops of every kind that we take over, fused and under `enable()`, beside stock.

It lists the large ones on which we are slower. Each is a shape to tune, or to hand back to torch.
"""

import argparse
import copy
import math
import random
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mkldnn_bn
from mkldnn_bn import process
from mkldnn_bn._core.settings import recording
from mkldnn_bn._core.table import format_table
from mkldnn_bn._native import arena
from mkldnn_bn.bench.timing import interleave, progress

SLOWER = 1.1  # our time over stock's. Less than this is within the noise of a few calls.
KINDS = ("dense", "depthwise", "pool", "gate", "cat", "batch", "group", "instance")
MOST_VALUES = 1 << 22
LARGE_BYTES = 1 << 20  # below it, a ratio mostly shows what the way through Python costs


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x.mean((2, 3), keepdim=True))


class Joined(nn.Module):
    """It gets its input in parts, as a DenseNet's layer does."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, *parts: Tensor) -> Any:
        return self.body(torch.cat(parts, 1))


class Case(NamedTuple):
    kind: str
    op: nn.Module
    shape: tuple[int, ...]
    memory_format: torch.memory_format
    dtype: torch.dtype

    @property
    def is_large(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize >= LARGE_BYTES

    def __str__(self) -> str:
        layout = "NCHW" if self.memory_format == torch.contiguous_format else "channels-last"
        return f"{self.op} on {list(self.shape)}, {layout}, {str(self.dtype)[6:]}"


def random_op(draw: random.Random, kind: str, channels: int) -> nn.Module:
    size, stride = draw.choice([1, 3, 3, 5, 7]), draw.choice([1, 1, 2])
    outputs = draw.choice([16, 32, 64, 128])
    if kind == "dense":
        convolution = draw.choice([nn.Conv2d] * 3 + [nn.ConvTranspose2d])
        return convolution(channels, outputs, size, stride, size // 2, bias=False)
    if kind == "depthwise":
        size = max(size, 3)
        return nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)
    if kind == "pool":
        window = draw.choice([(2,), (3, 2, 1), (5, 1, 2), ()])
        pool: Any = draw.choice([nn.MaxPool2d, nn.AvgPool2d])
        return pool(*window) if window else nn.AdaptiveAvgPool2d(1)
    if kind == "cat":
        return nn.Conv2d(channels, outputs, 1, bias=False)
    if kind == "group":
        return nn.GroupNorm(min(channels, 32) // draw.choice([1, 4]), channels)
    if kind == "instance":
        return nn.InstanceNorm2d(channels, affine=True)
    return Gate() if kind == "gate" else nn.BatchNorm2d(channels)


def random_case(draw: random.Random, kind: str) -> Case:
    shape = (MOST_VALUES, 2, 1, 1)
    while math.prod(shape) > MOST_VALUES:
        side = draw.choice([4, 7, 8, 14, 28, 56, 112])
        shape = (draw.choice([2, 8, 32]), draw.choice([16, 32, 64, 128, 512]), side, side)
    memory_format = draw.choice([torch.contiguous_format, torch.channels_last])
    dtype = (
        torch.float32 if kind in ("dense", "cat") else draw.choice([torch.float32, torch.bfloat16])
    )
    return Case(kind, random_op(draw, kind, shape[1]), shape, memory_format, dtype)


def step_of(model: nn.Module, case: Case) -> Callable[[], object]:
    x = torch.randn(case.shape).to(case.dtype)
    parts = x.split(16, 1) if isinstance(model, Joined) else [x]
    inputs = [part.clone(memory_format=case.memory_format).requires_grad_() for part in parts]
    model.to(memory_format=case.memory_format)  # type: ignore[call-overload]
    call = torch.autocast("cpu", enabled=case.dtype == torch.bfloat16)(model)
    gradient = torch.randn_like(call(*inputs))
    return lambda: torch.autograd.grad(call(*inputs), [*inputs, *model.parameters()], gradient)


def ratio(case: Case, fused: bool) -> float | None:
    """Our time over stock's, or None if none of it runs on our kernels."""
    model = case.op
    if fused:
        is_norm = case.kind in ("batch", "group", "instance")
        norm = case.op if is_norm else nn.BatchNorm2d(case.shape[1])
        model = nn.Sequential(norm, nn.ReLU(inplace=True), *[case.op] * (not is_norm))
        model = Joined(model) if case.kind == "cat" else model
    ours = mkldnn_bn.convert(copy.deepcopy(model)) if fused else model
    steps = {"stock": step_of(model, case), "ours": step_of(ours, case)}

    def prepare(name: str) -> None:
        process.switch(name == "ours", keep_idle=True)
        arena.serve_torch(True, keep_idle=True)  # so that stock faults no pages

    prepare("ours")
    with recording() as records:
        steps["ours"]()
    if all(record.engine == "torch" for record in records):
        return None
    times = interleave(steps, 0.1, 5, calls=2, prepare=prepare)
    return times["ours"].seconds / times["stock"].seconds


def summary(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f}x ({max(ratios):.2f}x)" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--count", type=int, default=40, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rows = [["our time over stock's: mean (worst)", "route", "1 MB or more", "smaller"]]
    slow = []
    for kind in progress(arguments.kinds):
        draw = random.Random(f"{kind}{arguments.seed}")
        cases = [random_case(draw, kind) for _ in range(arguments.count)]
        for route in ("fused", "enable()"):
            found = [(r, case) for case in cases if (r := ratio(case, route == "fused"))]
            slow += [(r, f"{route}: {case}") for r, case in found if r > SLOWER and case.is_large]
            sizes = ([r for r, case in found if case.is_large == large] for large in (True, False))
            rows += [[kind, route, *map(summary, sizes)]] if found else []
    print(format_table(rows), end="\n\n")
    for each, text in sorted(slow, reverse=True):
        print(f"{each:.2f}x {text}")


if __name__ == "__main__":
    main()
