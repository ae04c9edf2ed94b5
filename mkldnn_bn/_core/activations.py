"""The activations that can be fused. Each has one record here, and a struct in the kernels."""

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
KINDS: dict[str, type["Kind"]] = {}


class Kind:
    """What the package knows of one activation. A subclass enters the table by being defined."""

    name: ClassVar[str]
    module: ClassVar[type[nn.Module]]
    # Its names in torch, torch.nn.functional and Tensor. One that ends in _ works in place.
    functions: ClassVar[tuple[str, ...]] = ()
    # What those take after the input, with the defaults. The module has attributes to match.
    arguments: ClassVar[dict[str, Any]] = {"inplace": False}
    # Which of the arguments is the parameter.
    parameter: ClassVar[str | None] = None
    # Attributes that the module must have, to compute this.
    fixed: ClassVar[dict[str, Any]] = {}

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
        if any(arguments.get(name, value) != value for name, value in cls.fixed.items()):
            return None
        if cls.parameter is None:
            return Activation(cls.name)
        value = arguments.get(cls.parameter, cls.arguments[cls.parameter])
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
        return torch.where(z <= 0, 0, dy)


class Relu6(Kind):
    name, module, functions = "relu6", nn.ReLU6, ("relu6",)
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
        return torch.where(z > 0, dy, dy * parameter)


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


NAMES = tuple(name for name in KINDS if name != NONE.name)


def of_module(module: Any) -> Activation | None:
    """The activation that `module` computes. By exact type: a subclass may compute another."""
    for kind in KINDS.values():
        if type(module) is kind.module and (activation := kind.given(vars(module))):
            return activation
    return None


def parse(activation: Any) -> Activation:
    """The meaning of an `activation=` argument."""
    if activation is None:
        return NONE
    named = isinstance(activation, str) and activation in NAMES
    result = KINDS[activation].given({}) if named else of_module(activation)
    if result is None or result.name == NONE.name:
        raise ValueError(
            f"activation must be one of {', '.join(map(repr, NAMES))} or an instance of the "
            f"matching torch.nn class, got {activation!r}. Apply other activations as a separate "
            "layer."
        )
    return result


def public_name(activation: Activation) -> str | None:
    return None if activation.name == NONE.name else activation.name


def apply(z: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """`activation(z + residual)`, in torch's own ops."""
    z = z if residual is None else z + residual
    return KINDS[activation.name].apply(z, activation.parameter)
