"""The functional form of batch normalisation."""

from __future__ import annotations

from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.fx import Proxy

from . import _norm
from ._core import activations, checks
from ._core.call import Operands, Options
from .layout import BlockedTensor

Input = TypeVar("Input", Tensor, BlockedTensor)


def batch_norm(
    input: Input,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | nn.Module | None = None,
    residual: Tensor | BlockedTensor | None = None,
    mask: Tensor | None = None,
) -> Input:
    """`activation(torch.nn.functional.batch_norm(input, ...) + residual)`.

    Args:
        input: a dense tensor, a `BlockedTensor` or a `to_mkldnn()` tensor, of shape (N, C, ...).
            The output is of the same kind.
        activation: `"relu"`, `"relu6"`, `"leaky_relu"`, `"silu"`, `"hardswish"`, `"gelu"`,
            `"gelu_tanh"`, `"mish"` or `"elu"`, or an instance of the matching `torch.nn` class,
            which is how a parameter is given. An `nn.PReLU` gets its weight's gradient.
        residual: added before the activation, with torch's broadcasting and type promotion.
        mask: a boolean tensor of the input's shape without its channels. Only true positions count
            in the statistics, and the output and the gradients are zero elsewhere.

    The other arguments are those of `torch.nn.functional.batch_norm`.

    Example:
        >>> x = torch.randn(8, 3, 4, 4)
        >>> y = mkldnn_bn.batch_norm(x, None, None, training=True, activation="relu", residual=x)
    """
    if isinstance(proxy := cast(Any, input), Proxy):  # torch.fx records the call as one node
        args = (input, running_mean, running_var, weight, bias, training, momentum, eps)
        keywords = {"activation": activation, "residual": residual, "mask": mask}
        return cast(Input, proxy.tracer.create_proxy("call_function", batch_norm, args, keywords))
    if type(momentum) is not float:
        momentum = checks.number("momentum", momentum)
    operands = Operands(input, weight, bias, residual, running_mean, running_var, mask=mask)
    if type(activation) is nn.PReLU:
        operands, fused = operands._replace(slope=activation.weight), activations.PRELU
    else:
        fused = activations.parse(activation)
    return cast(Input, _norm.run(operands, Options(training, momentum, eps, fused)))
