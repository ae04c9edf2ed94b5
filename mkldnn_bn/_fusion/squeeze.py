"""The mean in a squeeze-and-excite block, `x * gate(mean(x))`.

The gradient of a mean is a whole new tensor, always in NCHW, where that of a sum is only a view.
On the CPU, torch's mean is a sum and a division, so writing it that way changes no bit.
"""

from __future__ import annotations

from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _compat
from ..layout import is_plain
from . import originals

NAMES = ("mean", "adaptive_avg_pool2d")
_RELIED_ON = (
    originals.of(torch, "mean", "sum", "div")
    + originals.of(F, "adaptive_avg_pool2d")
    + originals.of(nn.AdaptiveAvgPool2d, "forward")
)


def suits(input: Any) -> bool:
    """In 16 bits, torch rounds a sum but not a mean's."""
    return (
        type(input) is Tensor
        and is_plain(input)
        and input.requires_grad
        and torch.is_grad_enabled()
        and input.layout == torch.strided
        and not input.is_nested
        and input.dtype in (torch.float32, torch.float64)
        and input.dim() == 4
        and input.numel() > 0
    )


def mean(input: Tensor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)` if that is a mean of `input`, and otherwise None."""
    if type(function) is BuiltinMethodType and function.__self__ is input:
        function, args = function.__name__ == "mean" and torch.mean, (input, *args)
    elif type(function) is nn.AdaptiveAvgPool2d:
        function, args = F.adaptive_avg_pool2d, (*args, function.output_size)
    if not (args and args[0] is input and suits(input) and originals.intact(_RELIED_ON)):
        return None
    if function is torch.mean and kwargs.keys() <= {"dim", "keepdim"}:
        return _divided_sum(*args, **kwargs)
    sizes = [*args[1:], *(value for name, value in kwargs.items() if name == "output_size")]
    whole = len(args) + len(kwargs) == 2 and repr(sizes) in ("[1]", "[(1, 1)]", "[[1, 1]]")
    if function is not F.adaptive_avg_pool2d or not whole:
        return None
    result, channels = _divided_sum(input, (2, 3), keepdim=True), input.shape[1]
    if _compat.suggest_memory_format(input) == torch.channels_last:
        return result.as_strided_(result.shape, (channels, 1, channels, channels))
    return result


def _divided_sum(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    total = torch.sum(input, *args, **kwargs)
    return torch.div(total, input.numel() // total.numel())
