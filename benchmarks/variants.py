"""Every variant of a norm layer's kernels, on each instruction set, beside the memory floor.

The floor is torch's `add` on tensors of the same size and dtype, scaled to the number of tensors
that a forward and a backward pass must read and write. It lists the variants that are far from it.
"""

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

import mkldnn_bn
from mkldnn_bn._core.activations import KINDS, NAMES
from mkldnn_bn._core.table import format_table
from mkldnn_bn._native.library import _C, ISAS
from mkldnn_bn.bench.timing import interleave, progress

SHAPE = (16, 64, 56, 56)
FAR = 3  # times the floor
FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Variant(NamedTuple):
    dtype: str
    layout: str
    norm: str  # batch norm in one of its modes, or another kind
    activation: str
    residual: bool


class Unit(nn.Module):
    def __init__(self, variant: Variant) -> None:
        super().__init__()
        channels, kind = SHAPE[1], variant.norm
        self.norm: nn.Module = nn.BatchNorm2d(channels).train(kind != "eval")
        if kind in ("group", "instance"):
            self.norm = nn.GroupNorm(8 if kind == "group" else channels, channels)
        options = {"approximate": "tanh"} if variant.activation == "gelu_tanh" else {}
        self.activation = KINDS[variant.activation].module(**options)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        y = self.norm(x)
        if residual is not None:
            y = y + residual
        return self.activation(y)  # type: ignore[no-any-return]


def variants() -> Iterator[Variant]:
    """The other kinds of norm and modes share the activations' code, so they take only two."""
    for dtype, layout, residual in itertools.product(DTYPES, FORMATS, (False, True)):
        for norm in ("train", "eval", "group", "instance"):
            for activation in ("none", *NAMES) if norm == "train" else ("none", "relu"):
                yield Variant(dtype, layout, norm, activation, residual)


def ratios(variant: Variant) -> tuple[float, float]:
    """Our time over the floor, and over stock's."""
    memory_format, dtype = FORMATS[variant.layout], DTYPES[variant.dtype]
    x, other, dy = torch.randn(1).expand(3, *SHAPE).to(dtype)
    x, other, dy = (t.clone(memory_format=memory_format).uniform_(-2, 2) for t in (x, other, dy))
    residual = other.requires_grad_() if variant.residual else None
    leaves = [x.requires_grad_(), *[other] * variant.residual]

    def step(unit: nn.Module) -> Callable[[], object]:
        return lambda: torch.autograd.grad(unit(x, residual), [*leaves, *unit.parameters()], dy)

    steps = {"ours": step(mkldnn_bn.convert(Unit(variant))), "stock": step(Unit(variant))}
    times = interleave({**steps, "add": lambda: x.detach() + dy}, 0, 7, calls=1)
    tensors = 8 + 2 * variant.residual  # the input is read twice in each direction
    floor = times["add"].seconds * tensors / 3
    return times["ours"].seconds / floor, times["ours"].seconds / times["stock"].seconds


def sweep() -> None:
    mkldnn_bn._native.arena.serve_torch(True, keep_idle=False)  # so that stock faults no pages
    found = {variant: ratios(variant) for variant in progress(list(variants()))}
    rows = [[*Variant._fields, "over the floor", "over stock"]]
    for variant, (floor, stock) in sorted(found.items(), key=lambda item: -item[1][0]):
        if floor > FAR or stock > 1:
            rows.append([*map(str, variant), f"{floor:.1f}x", f"{stock:.2f}x"])
    print(f"{_C.current_isa()}: {len(rows) - 1} of {len(found)} are far from the floor, or slower")
    print(format_table(rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    available = [name for name in _C.available_isas() if name in ISAS]
    parser.add_argument("--isas", nargs="+", choices=available, default=available)
    isas = parser.parse_args().isas
    if os.environ.get("MKLDNN_BN_MAX_ISA"):
        return sweep()
    for isa in isas:  # torch chooses its kernels once for a process
        caps = {"MKLDNN_BN_MAX_ISA": isa, "ATEN_CPU_CAPABILITY": isa.replace("baseline", "default")}
        caps["ONEDNN_MAX_CPU_ISA"] = {"baseline": "SSE41", "avx2": "AVX2"}.get(isa, "ALL")
        subprocess.run([sys.executable, __file__], env={**os.environ, **caps}, check=True)


if __name__ == "__main__":
    main()
