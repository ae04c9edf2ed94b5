"""The mean in a squeeze-and-excite block, `x * gate(mean(x))`.

The gradient of a mean is a whole new tensor, always in NCHW, where that of a sum is only a view.
On the CPU, torch's mean is a sum and a division, so writing it that way changes no bit.
"""

from __future__ import annotations

import weakref
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _compat
from ..layout import is_dense_cpu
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
        is_dense_cpu(input)
        and input.dtype in (torch.float32, torch.float64)
        and input.dim() == 4
        and input.numel() > 0
    )


class Sum:
    """Keeps a sum's gradient a view only if the product's is already there to be added to.

    Otherwise that view, whose elements overlap, could become the input's gradient.
    """

    def __init__(self, input: Tensor, total: Any) -> None:
        self._input = weakref.ref(input)
        self._preceded = False
        total.grad_fn.register_hook(self._spread)

    def follow(self, product: Any, *operands: Any) -> bool:
        """Whether `product` is one of the input."""
        places = [place for place, operand in enumerate(operands) if operand is self._input()]
        if not places or type(product) is not Tensor or product.grad_fn is None:
            return False

        def note(gradients: tuple[Any, ...], _: object) -> None:
            self._preceded = gradients[places[0]] is not None

        if product.grad_fn.name() == "MulBackward0":
            product.grad_fn.register_hook(note)
        return True

    def _spread(self, gradients: tuple[Any, ...], _: object) -> tuple[Tensor] | None:
        preceded, self._preceded = self._preceded, False
        # A division lays its result out as the mean's own backward does.
        return None if preceded or gradients[0] is None else (gradients[0] / 1,)


def mean(
    input: Tensor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, Sum] | None:
    """`function(*args, **kwargs)` if that is a mean of `input`, which suits, and otherwise None."""
    if type(function) is BuiltinMethodType and function.__self__ is input:
        function, args = function.__name__ == "mean" and torch.mean, (input, *args)
    elif type(function) is nn.AdaptiveAvgPool2d:
        function, args = F.adaptive_avg_pool2d, (*args, function.output_size)
    differentiated = input.requires_grad and torch.is_grad_enabled()
    if not (args and args[0] is input and differentiated and originals.intact(_RELIED_ON)):
        return None
    if function is torch.mean and kwargs.keys() <= {"dim", "keepdim"}:
        return _divided_sum(*args, **kwargs)
    if function is not F.adaptive_avg_pool2d or len(args) + len(kwargs) != 2:
        return None
    if repr(kwargs.get("output_size") if kwargs else args[1]) not in ("1", "(1, 1)", "[1, 1]"):
        return None
    (result, total), channels = _divided_sum(input, (2, 3), keepdim=True), input.shape[1]
    if _suggested_format(input.shape, input.stride()) == torch.channels_last:
        result.as_strided_(result.shape, (channels, 1, channels, channels))
    return result, total


@lru_cache(maxsize=1024)
def _suggested_format(shape: torch.Size, strides: tuple[int, ...]) -> torch.memory_format:
    return _compat.suggest_memory_format(torch.empty_strided(shape, strides, device="meta"))


def _divided_sum(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Sum]:
    total = torch.sum(input, *args, **kwargs)
    return torch.div(total, input.numel() // total.numel()), Sum(input, total)
