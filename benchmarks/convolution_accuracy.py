"""The errors of a fused convolution between two norm layers, beside stock's, against float64."""

import copy

import torch
from torch import Tensor, nn

import mkldnn_bn
from mkldnn_bn._core.table import format_table

# The filter's size, and the input's shape and mean.
CASES = {
    "Winograd, 32x64x56x56": (3, (32, 64, 56, 56), 0),
    "Winograd, 32x64x56x56, mean 1000": (3, (32, 64, 56, 56), 1000),
    "Winograd, 32x512x7x7": (3, (32, 512, 7, 7), 0),
    "Winograd, 2x32x16x24x24": (3, (2, 32, 16, 24, 24), 0),
    "Winograd, 5 x 5, 16x64x28x28": (5, (16, 64, 28, 28), 0),
    "Winograd, 15 taps, 32x128x250": (15, (32, 128, 250), 0),
    "pointwise, 32x256x28x28": (1, (32, 256, 28, 28), 0),
}


def chain(size: int, shape: tuple[int, ...]) -> nn.Module:
    """The activations are smooth, so that float32 and float64 cannot disagree about a kink."""
    conv, norm = (getattr(nn, f"{name}{len(shape) - 2}d") for name in ("Conv", "BatchNorm"))
    middle = conv(shape[1], shape[1], size, padding=size // 2, bias=False)
    return nn.Sequential(norm(shape[1]), nn.SiLU(), middle, norm(shape[1]), nn.SiLU())


def results(model: nn.Module, x: Tensor) -> list[list[Tensor]]:
    """One list for each column of the table."""
    x = x.detach().requires_grad_()
    y = model(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    dx, *gradients = torch.autograd.grad(y, [x, *model.parameters()], dy)
    return [[y.detach()], [dx], [gradients.pop(2)], gradients]


def error(actual: list[Tensor], expected: list[Tensor]) -> str:
    pairs = zip(actual, expected, strict=True)
    return f"{max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs):.0e}"


def main() -> None:
    torch.manual_seed(0)
    rows = [["ours / stock", "output", "input gradient", "filter gradient", "norm gradients"]]
    for name, (size, shape, mean) in CASES.items():
        stock, x = chain(size, shape), torch.randn(shape) + mean
        ours = mkldnn_bn.convert(copy.deepcopy(stock))
        (row,) = mkldnn_bn.explain(ours, x).convolutions
        assert name.lower().startswith(row.engine)
        expected = results(copy.deepcopy(stock).double(), x.double())
        columns = zip(results(ours, x), results(stock, x), expected, strict=True)
        rows.append([name, *(f"{error(a, e)} / {error(b, e)}" for a, b, e in columns)])
    print(format_table(rows))


if __name__ == "__main__":
    main()
