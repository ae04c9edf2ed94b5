"""Our error beside stock's, against the formula in float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench.timing import progress

LARGE = (32, 16, 224, 224)
INPUTS: dict[str, Callable[[], Tensor]] = {
    "32x64x56x56": lambda: torch.randn(32, 64, 56, 56),
    "32x16x224x224, mean 3": lambda: torch.randn(LARGE) + 3,
    "32x16x224x224, mean 1000": lambda: torch.randn(LARGE) + 1000,
    "20 million per channel, mean 3": lambda: torch.randn(20, 2, 1000, 1000) + 3,
    "4x3x8x8 times 1e19": lambda: torch.randn(4, 3, 8, 8) * 1e19,
    "32x64x56x56 float64, mean 1000": lambda: torch.randn(32, 64, 56, 56).double() + 1000,
    "32x64x56x56 bfloat16, mean 3": lambda: (torch.randn(32, 64, 56, 56) + 3).bfloat16(),
    "32x64x56x56 float16, mean 3": lambda: (torch.randn(32, 64, 56, 56) + 3).half(),
}


def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean((0, 2, 3), keepdim=True)
    normalized = centred / (centred.square().mean((0, 2, 3), keepdim=True) + 1e-5).sqrt()
    return normalized * weight[:, None, None] + bias[:, None, None]


def contender(batch_norm: Callable[..., Any], layout: Callable[[Tensor], Any]) -> Any:
    return lambda x, *affine: mkldnn_bn.to_dense(batch_norm(layout(x), None, None, *affine, True))


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


CONTENDERS = {
    "ours NCHW": contender(mkldnn_bn.batch_norm, Tensor.contiguous),
    "ours channels-last": contender(mkldnn_bn.batch_norm, channels_last),
    "ours blocked": contender(mkldnn_bn.batch_norm, mkldnn_bn.to_blocked),
    "stock NCHW": contender(F.batch_norm, Tensor.contiguous),
    "stock channels-last": contender(F.batch_norm, channels_last),
}


def results(function: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, tensors[3])]


def main() -> None:
    torch.manual_seed(0)
    rows = [["input", *CONTENDERS]]
    for name in progress(list(INPUTS)):
        x = INPUTS[name]()
        affine = torch.randn(2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
        tensors = [x, *affine, torch.randn_like(x)]
        expected = results(formula, [tensor.double() for tensor in tensors])
        rows.append([name])
        for function in CONTENDERS.values():
            pairs = zip(results(function, tensors), expected, strict=True)
            errors = torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs])
            rows[-1].append(f"{errors.max():.0e}")
    print(format_table(rows))


if __name__ == "__main__":
    main()
