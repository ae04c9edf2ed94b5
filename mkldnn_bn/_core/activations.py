"""The activations that can be fused, as names and as torch ops."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

# In the order of the native enumeration, where 0 is no activation.
MODULES: dict[type[nn.Module], str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
}
NAMES = tuple(MODULES.values())
DEFAULT_SLOPE = 0.01


def name_of(module: Any) -> str | None:
    """The activation that `module` computes. By exact type: a subclass may compute another."""
    if type(module) is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6):
        return None
    return MODULES.get(type(module))


def parse(activation: Any) -> tuple[str | None, float]:
    """The name and negative slope for an `activation=` argument."""
    if activation is None or (isinstance(activation, str) and activation in NAMES):
        return activation, DEFAULT_SLOPE
    if name := name_of(activation):
        return name, float(getattr(activation, "negative_slope", DEFAULT_SLOPE))
    raise ValueError(
        f"activation must be one of {', '.join(map(repr, NAMES))} or an instance of the matching "
        f"torch.nn class, got {activation!r}. Apply other activations as a separate layer."
    )


def apply(z: Tensor, residual: Tensor | None, name: str | None, negative_slope: float) -> Tensor:
    """`activation(z + residual)`. TorchScript compiles this."""
    if residual is not None:
        z = z + residual
    if name is None:
        return z
    if name == "relu":
        return F.relu(z)
    if name == "relu6":
        return F.relu6(z)
    if name == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if name == "silu":
        return F.silu(z)
    return F.hardswish(z)
