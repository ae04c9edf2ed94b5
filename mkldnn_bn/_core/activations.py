"""The activations that can be fused. Each has one record here, and a struct in the kernels."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Activation(NamedTuple):
    """An activation with its parameter, such as a slope."""

    name: str
    parameter: float = 0.0


NONE = Activation("none")
PRELU = Activation("prelu")
KINDS: dict[str, type["Kind"]] = {}


class Kind:
    """What the package knows of one activation. A subclass enters the table by being defined."""

    name: ClassVar[str]
    module: ClassVar[type[nn.Module]]
    # Its names in torch, torch.nn.functional and Tensor. One that ends in _ works in place.
    functions: ClassVar[tuple[str, ...]] = ()
    # Other functions of torch.nn.functional that the module calls.
    also_calls: ClassVar[tuple[str, ...]] = ()
    # What its functions take after the input, with defaults. The module has such attributes.
    arguments: ClassVar[dict[str, Any]] = {"inplace": False}
    # Which of the arguments is the parameter.
    parameter: ClassVar[str | None] = None
    # Arguments or attributes that must have these values, to compute this.
    fixed: ClassVar[dict[str, Any]] = {}
    # Whether its parameter is a tensor that is trained, and so travels as `Operands.slope`.
    learned: ClassVar[bool] = False

    # `apply(z, parameter)` is torch's own op, in a form that TorchScript compiles.
    apply: Callable[[Tensor, float], Tensor]
    # `gradient(z, dy, parameter)` is made of ops that have every derivative.
    gradient: Callable[[Tensor, Tensor, Any], Tensor]

    def __init_subclass__(cls) -> None:
        KINDS[cls.name] = cls

    @classmethod
    def value(cls, z: Tensor, parameter: Any) -> Tensor:
        """`apply` with every derivative, which the backward ops of some of torch's lack."""
        return cls.apply(z, parameter)

    @classmethod
    def given(cls, arguments: dict[str, Any]) -> Activation | None:
        """The activation that these arguments or attributes make, if it is of this kind."""
        arguments = {**cls.fixed, **cls.arguments, **arguments}
        if any(arguments[name] != value for name, value in cls.fixed.items()):
            return None
        if cls.parameter is None:
            return Activation(cls.name)
        value = arguments[cls.parameter]
        return Activation(cls.name, float(value)) if isinstance(value, (int, float)) else None


class Identity(Kind):
    name, module, arguments = "none", nn.Identity, {}

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return z

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        return dy


class Relu(Kind):
    name, module, functions = "relu", nn.ReLU, ("relu", "relu_")

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.relu(z)

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        return torch.ops.aten.threshold_backward(dy, z.detach(), 0)  # type: ignore[no-any-return]


class Relu6(Kind):
    name, module, functions = "relu6", nn.ReLU6, ("relu6",)
    also_calls = ("hardtanh",)
    fixed: ClassVar = {"min_val": 0, "max_val": 6}

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.relu6(z)

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        return torch.where((z > 0) & (z < 6), dy, 0)


class LeakyRelu(Kind):
    name, module, functions = "leaky_relu", nn.LeakyReLU, ("leaky_relu", "leaky_relu_")
    arguments: ClassVar = {"negative_slope": 0.01, "inplace": False}
    parameter = "negative_slope"

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.leaky_relu(z, parameter)

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        return torch.ops.aten.leaky_relu_backward(dy, z.detach(), parameter, False)  # type: ignore[no-any-return]


class Silu(Kind):
    name, module, functions = "silu", nn.SiLU, ("silu",)

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.silu(z)

    @classmethod
    def value(cls, z: Tensor, parameter: float) -> Tensor:
        return z * z.sigmoid()

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        sigmoid = z.sigmoid()
        return dy * (sigmoid * (1 + z * (1 - sigmoid)))


class Hardswish(Kind):
    name, module, functions = "hardswish", nn.Hardswish, ("hardswish",)

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.hardswish(z)

    @classmethod
    def value(cls, z: Tensor, parameter: float) -> Tensor:
        return z * F.relu6(z + 3) / 6

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        return torch.where(z <= -3, 0, torch.where(z >= 3, dy, dy * (z / 3 + 0.5)))


class Gelu(Kind):
    name, module, functions = "gelu", nn.GELU, ("gelu",)
    arguments: ClassVar = {"approximate": "none"}
    fixed: ClassVar = {"approximate": "none"}

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.gelu(z)

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        density = (-z * z / 2).exp() / math.sqrt(2 * math.pi)
        return dy * ((-z / math.sqrt(2)).erfc() / 2 + z * density)


class GeluTanh(Gelu):
    name = "gelu_tanh"
    fixed: ClassVar = {"approximate": "tanh"}

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.gelu(z, approximate="tanh")

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
        sigmoid = (z * (linear + cubic * z * z)).sigmoid()
        return dy * sigmoid * (1 + z * (1 - sigmoid) * (linear + 3 * cubic * z * z))


class Mish(Kind):
    name, module, functions = "mish", nn.Mish, ("mish",)

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.mish(z)

    @classmethod
    def value(cls, z: Tensor, parameter: float) -> Tensor:
        return z * F.softplus(z).tanh()

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        gate = F.softplus(z).tanh()
        return dy * (gate + z * (1 - gate * gate) * z.sigmoid())


class Elu(Kind):
    name, module, functions = "elu", nn.ELU, ("elu", "elu_")
    arguments: ClassVar = {"alpha": 1.0, "inplace": False}
    parameter = "alpha"

    @staticmethod
    def apply(z: Tensor, parameter: float) -> Tensor:
        return F.elu(z, parameter)

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: float) -> Tensor:
        return torch.where(z > 0, dy, dy * parameter * z.clamp(max=0).exp())


class Prelu(Kind):
    """Only the kernels take its slope. On the other routes, `_norm.run` applies it."""

    name, module, functions, learned = "prelu", nn.PReLU, ("prelu",), True
    arguments: ClassVar = {"weight": None}

    @staticmethod
    def gradient(z: Tensor, dy: Tensor, parameter: Tensor) -> Tensor:
        return torch.where(z > 0, dy, dy * parameter)


NAMES = tuple(name for name, kind in KINDS.items() if name != NONE.name and not kind.learned)


def of_module(module: Any) -> Activation | None:
    """The activation that `module` computes. By exact type: a subclass may compute another."""
    for kind in KINDS.values():
        if type(module) is kind.module and (activation := kind.given(vars(module))):
            return activation
    return None


def named(name: str) -> Activation | None:
    """With its default parameter."""
    return KINDS[name].given(KINDS[name].fixed)


def parse(activation: Any) -> Activation:
    """The meaning of an `activation=` argument."""
    if activation is None:
        return NONE
    known = isinstance(activation, str) and activation in NAMES
    result = named(activation) if known else of_module(activation)
    if result is not None and KINDS[result.name].learned:
        raise ValueError(
            f"activation cannot be {activation!r}, whose weight the layer's state dict has no "
            "place for. Make it a separate layer, which convert(model) fuses."
        )
    if result is None or result.name == NONE.name:
        raise ValueError(
            f"activation must be one of {', '.join(map(repr, NAMES))} or an instance of the "
            f"matching torch.nn class, got {activation!r}. Apply other activations as a separate "
            "layer."
        )
    return result


def public_name(activation: Activation) -> str | None:
    return None if activation.name == NONE.name else activation.name


def apply(
    z: Tensor, residual: Tensor | None, activation: Activation, slope: Tensor | None = None
) -> Tensor:
    """`activation(z + residual)`, in torch's own ops."""
    z = z if residual is None else z + residual
    if slope is not None:
        return F.prelu(z, slope)
    return KINDS[activation.name].apply(z, activation.parameter)
