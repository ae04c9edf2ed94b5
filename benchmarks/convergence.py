"""Trains a small ResNet on the demo's MNIST digits under autocast, in stock and converted."""

import runpy
from pathlib import Path
from typing import Any

import torch
from families import basic_blocks, normed
from torch import Tensor, nn

from mkldnn_bn._core.table import format_table

DEMO = runpy.run_path(str(Path(__file__).parents[1] / "examples/demo.py"))
SEEDS, STEPS, BATCH = 4, 120, 32


class Network(nn.Sequential):
    def __init__(self) -> None:
        stem, blocks = normed(nn.Conv2d(1, 16, 3, 2, 1)), basic_blocks(nn.Conv2d, 3, 16, 16, 32)
        super().__init__(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


class Autocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast("cpu"):
            return self.model(images).float()  # type: ignore[no-any-return]


def main() -> None:
    train, held_out = DEMO["load_digits"]()
    rows: list[Any] = [["held-out accuracy, by seed"], ["stock"], ["converted"]]
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        runs = DEMO["train_both"](train, STEPS, Autocast(Network()), BATCH)
        cells = [str(seed), *(f"{DEMO['accuracy'](run.model, held_out):.1%}" for run in runs)]
        for row, cell in zip(rows, cells, strict=True):
            row.append(cell)
    print(format_table(rows))


if __name__ == "__main__":
    main()
