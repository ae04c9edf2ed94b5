"""The route of a `__torch_function__` subclass, such as MONAI's `MetaTensor`.

Its handler sees `F.batch_norm`, as it would in stock. When it passes that call on, we make it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._core import activations
from .._core.call import Operands, Options
from ..layout import PLAIN_TYPES

_KEYWORDS = ("input", "running_mean", "running_var", "weight", "bias")


def suits(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor with a handler, rather than a wrapper around others."""
    cls = type(tensor)
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and _compat.has_handler(tensor)


class _Kernels(TorchFunctionMode):
    def __init__(self, run: Callable[[dict[str, Any]], Tensor]) -> None:
        super().__init__()
        self._run = run
        self.ran = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        self.ran = True
        given = {**dict(zip(_KEYWORDS, args, strict=False)), **(kwargs or {})}
        with _compat.without_subclasses():
            return self._run({name: _plain(given.get(name)) for name in _KEYWORDS})


def _plain(tensor: Any) -> Any:
    return tensor if tensor is None or type(tensor) in PLAIN_TYPES else tensor.as_subclass(Tensor)


def run(operands: Operands, options: Options) -> Any:
    from . import run as run_plain

    plain = options._replace(activation=activations.NONE)
    kernels = _Kernels(lambda given: run_plain(Operands(**given, counter=operands.counter), plain))
    args = (operands.input, operands.running_mean, operands.running_var)
    keywords: dict[str, Any] = {
        "weight": operands.weight,
        "bias": operands.bias,
        "training": options.training,
    }
    keywords |= {"momentum": options.momentum or 0.0, "eps": options.eps}
    with kernels:
        cls = type(operands.input)
        output = cls.__torch_function__(F.batch_norm, (cls,), args, keywords)
    if output is NotImplemented:
        raise TypeError(f"{cls.__name__} does not implement torch.nn.functional.batch_norm.")
    if not kernels.ran and operands.counter is not None:
        operands.counter.add_(1)
    return activations.apply(output, operands.residual, options.activation)
