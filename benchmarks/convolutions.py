"""Single convolutions under `enable()`, beside torch's own. Both take their memory from the arena.

With `--random N` it draws that many of every kind, and lists those on which we are slower.
"""

import argparse
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mkldnn_bn import _overrides
from mkldnn_bn._core.settings import recording
from mkldnn_bn._core.table import format_table
from mkldnn_bn._native import arena
from mkldnn_bn.bench.timing import interleave

Case = tuple[Any, tuple[int, ...]]
CASES: dict[str, Case] = {
    "3 x 3; 64": (nn.Conv2d(64, 64, 3, 1, 1), (16, 64, 56, 56)),
    "3 x 3; 512": (nn.Conv2d(512, 512, 3, 1, 1), (32, 512, 7, 7)),
    "3 x 3, stride 2; 64 to 128": (nn.Conv2d(64, 128, 3, 2, 1), (16, 64, 56, 56)),
    "7 x 7, stride 2; 3 to 64": (nn.Conv2d(3, 64, 7, 2, 3), (16, 3, 224, 224)),
    "4 x 4, transposed; 256 to 128": (nn.ConvTranspose2d(256, 128, 4, 2, 1), (32, 256, 8, 8)),
    "3 x 3, dilation 4; 512": (nn.Conv2d(512, 512, 3, 1, 4, 4), (2, 512, 32, 32)),
    "3 x 3, groups of 16; 320": (nn.Conv2d(320, 320, 3, 1, 1, groups=20), (16, 320, 14, 14)),
    "1 x 1; 1024 to 256": (nn.Conv2d(1024, 256, 1), (16, 1024, 14, 14)),
    "3 x 3 x 3; 32": (nn.Conv3d(32, 32, 3, 1, 1), (2, 32, 32, 48, 48)),
    "1-D, 15 taps; 128": (nn.Conv1d(128, 128, 15, 1, 7), (32, 128, 250)),
    "1-D causal, 3 taps; 64": (nn.Conv1d(64, 64, 3), (32, 64, 1000)),
    "1-D causal, 15 taps; 64": (nn.Conv1d(64, 64, 15), (32, 64, 1000)),
    "vocoder, transposed, stride 8; 256 to 128": (
        nn.ConvTranspose1d(256, 128, 16, 8, 4),
        (4, 256, 256),
    ),
    "discriminator, 41 taps, 4 groups; 128": (
        nn.Conv1d(128, 128, 41, 2, 20, groups=4),
        (4, 128, 8192),
    ),
    "filter bank, 512 taps; 1 to 514": (nn.Conv1d(1, 514, 512, 64), (2, 1, 32000)),
    "1-D depthwise, 39 taps; 256": (nn.Conv1d(256, 256, 39, 1, 19, groups=256), (32, 256, 300)),
}
LAYOUTS = {
    3: {},
    4: {"channels-last": torch.channels_last},
    5: {"channels-last": torch.channels_last_3d},
}


def speed_up(
    module: nn.Module, x: Tensor, dy: Tensor | None = None, seconds: float = 1
) -> float | None:
    """Of forward and backward. None if `enable()` leaves it to torch."""
    leaves = [*module.parameters(), *[x] * (x.shape[1] > 3)]
    x.requires_grad_(x.shape[1] > 3)  # a stem's input needs no gradient
    gradient = torch.randn_like(module(x)) if dy is None else dy

    def step() -> None:
        torch.autograd.grad(module(x), leaves, gradient)

    def switch(name: str) -> None:
        _overrides.serve(convolutions=name == "ours")
        step()  # the first call after that is slow, and a program makes it once

    with recording() as records:
        switch("ours")
    if all(record.engine == "torch" for record in records):
        return None
    timings = interleave({"ours": step, "stock": step}, seconds, prepare=switch)
    return timings["stock"].seconds / timings["ours"].seconds


def in_each_layout(module: Any, shape: tuple[int, ...], seconds: float) -> dict[str, float | None]:
    formats: dict[str, Any] = {"NCHW": torch.contiguous_format, **LAYOUTS[len(shape)]}
    return {
        name: speed_up(
            module.to(memory_format=each), torch.randn(shape).to(memory_format=each), None, seconds
        )
        for name, each in formats.items()
    }


def random_cases(count: int) -> Iterator[Case]:
    draw = random.Random(0)
    while count:
        rank, transposed = draw.choice([1, 2, 2, 3]), draw.random() < 0.2
        size, stride = (
            draw.choice([[3, 5, 9, 31], [1, 3, 3, 4, 5], [1, 3]][rank - 1]),
            draw.choice([1, 1, 2]),
        )
        inputs, outputs = (draw.choice([3, 8, 16, 32, 64, 128, 256]) for _ in range(2))
        side = draw.choice([[64, 250, 4000], [7, 14, 28, 56], [8, 16]][rank - 1])
        shape = (draw.choice([1, 8, 32]), inputs, *[side] * rank)
        cls = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
        module = cls(inputs, outputs, size, stride if size > 1 else 1, (size - 1) // 2)
        if shape[0] * side**rank * module.weight.numel() < 2e9:
            count -= 1
            yield module, shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, metavar="N")
    count = parser.parse_args().random
    arena.serve_torch(True, keep_idle=False)
    drawn = {f"{module} on {shape}": (module, shape) for module, shape in random_cases(count or 0)}
    rows = [["filter; channels: speed-up of forward + backward", "NCHW", "channels-last"]]
    for title, case in (drawn or CASES).items():
        found = in_each_layout(*case, 0.1 if count else 1.5)
        cells = [f"{each:.2f}x" if each else "left to torch" for each in found.values()]
        if not count or any(each and each < 1 for each in found.values()):
            rows.append([title, *cells, ""][:3])
    print(format_table(rows))


if __name__ == "__main__":
    main()
