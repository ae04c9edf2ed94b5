"""SyncBatchNorm beside our unsynchronised layer, and beside a version in plain torch ops.

torchrun --nproc-per-node=2 benchmarks/synchronised.py
"""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.nn.functional import all_reduce

import mkldnn_bn
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench.cases import FORMATS, RESNET50, disagreement
from mkldnn_bn.bench.timing import interleave

BATCH = 16


class InTorchOps(nn.BatchNorm2d):
    """For equal batches, with one differentiable collective."""

    def forward(self, input: Tensor) -> Tensor:
        local = torch.stack([input.mean((0, 2, 3)), input.square().mean((0, 2, 3))])
        mean, square = all_reduce(local) / distributed.get_world_size()
        scale = self.weight * (square - mean.square() + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale)[:, None, None], input, scale[:, None, None])


def step(layer: nn.Module, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    y = layer(x)
    return y, torch.autograd.grad(y, [x, *layer.parameters()], dy)[0]


def measure(shape: tuple[int, ...], memory_format: torch.memory_format) -> dict[str, float]:
    x, dy = (torch.randn(shape).contiguous(memory_format=memory_format) for _ in range(2))
    layers = {"local": mkldnn_bn.BatchNorm2d, "sync": mkldnn_bn.SyncBatchNorm, "plain": InTorchOps}
    steps: dict[str, Callable[[], Any]] = {
        name: partial(step, cls(shape[1]), x.requires_grad_(), dy) for name, cls in layers.items()
    }
    if disagreement(steps["sync"](), steps["plain"]()) > 1e-4:
        raise SystemExit(f"The two synchronised layers disagree on {shape}.")
    # Every rank must make the same calls, so their number is fixed. Each sample follows a
    # barrier, or it would include the other rank's lag in the sample before.
    timings = interleave(steps, 0, rounds=12, calls=1, before=distributed.barrier)
    return {name: timing.seconds for name, timing in timings.items()}


def main() -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    rows = [["time over our unsynchronised layer's", "SyncBatchNorm", "the same in torch ops"]]
    for layout, memory_format in FORMATS.items():
        times = [measure((BATCH, *sizes), memory_format) for _, *sizes in RESNET50]
        means = (geometric_mean(t[name] / t["local"] for t in times) for name in ("sync", "plain"))
        rows.append([layout, *(f"{mean:.2f}x" for mean in means)])
    if distributed.get_rank() == 0:
        print(format_table(rows))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
