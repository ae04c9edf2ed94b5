"""What `convert` mixes into other libraries' normalisation classes."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .._core.call import Operands, Options
from .._native.geometry import has_ambiguous_layout
from .._norm import fx
from ..layout import PLAIN_TYPES
from ..modules import Fusable, StandIn
from . import context, derived

DEFAULT_EPS = 1e-5  # of a frozen class that has no attribute for it


def _forward(layer: Fusable, input: Any) -> Tensor:
    fusion = context.FusionContext()
    return fusion.finish(fusion.layer(layer, input))  # type: ignore[no-any-return]


def _drop_and_act(layer: nn.Module) -> tuple[nn.Module, ...]:
    return tuple(getattr(layer, name) for name in ("drop", "act") if hasattr(layer, name))


class WithDropAndAct(StandIn):
    """timm's `BatchNormAct2d`: batch norm, then its children `drop` and `act`."""

    if TYPE_CHECKING:  # TorchScript cannot read these
        drop: nn.Module
        act: nn.Module

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_scripting():
            return fx.call_layer(self, x) if isinstance(x, Proxy) else _forward(self, x)
        return self.act(self.drop(self._scripted(x, None)))  # type: ignore[no-any-return]

    def _has_own_forward(self) -> bool:
        return type(self).forward is WithDropAndAct.forward

    def _followers(self) -> tuple[nn.Module, ...]:
        return _drop_and_act(self)


class Frozen(Fusable):
    """A layer whose four vectors are constants, such as torchvision's `FrozenBatchNorm2d`.

    These classes are written with broadcasting, so an input that ours would refuse, or would give
    other strides for, goes to their own `forward`.
    """

    DEFAULTS: ClassVar[dict[str, Any]] = {"_fusion": None, "_promotes": False}
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_fusion"]
    if TYPE_CHECKING:
        weight: Tensor
        bias: Tensor
        running_mean: Tensor
        running_var: Tensor
        eps: float
        drop: nn.Module
        act: nn.Module
        _promotes: bool  # whether its output has the wider of the input's dtype and its own

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)` gives an unconverted layer, since `convert` has yet to try it."""
        super().__init__(*args, **kwargs)
        self.__class__ = derived.base_class(self)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self._accepts(x):
                return _forward(self, x)
            return derived.original_class(self).forward(self, x)  # type: ignore[no-any-return]
        eps = 1e-5
        if hasattr(self, "eps"):
            eps = self.eps
        x = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        vectors = [self.running_mean, self.running_var, self.weight, self.bias]
        mean, var, weight, bias = [vector.to(x.dtype) for vector in vectors]
        x = F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)
        if hasattr(self, "act"):
            x = self.act(self.drop(x))
        return x

    def _vectors(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias, self.running_mean, self.running_var

    def _accepts(self, input: Any) -> bool:
        if type(input) not in PLAIN_TYPES or input.layout != torch.strided or input.dim() != 4:
            return False
        vectors = self._vectors()
        dtype = vectors[0].dtype
        return (
            input.is_cpu
            and input.is_floating_point()
            and (self._promotes or input.dtype == dtype)
            and all(v.shape == input.shape[1:2] and v.dtype == dtype and v.is_cpu for v in vectors)
            and not (vectors[2].requires_grad or vectors[3].requires_grad)
            and (input.is_contiguous() or input.movedim(1, -1).is_contiguous())
            and not has_ambiguous_layout(input)
        )

    def _call(self, input: Any) -> tuple[Operands, Options]:
        weight, bias, mean, var = vectors = self._vectors()
        if input.dtype != weight.dtype:
            input = input.to(torch.promote_types(input.dtype, weight.dtype))
            weight, bias, mean, var = (vector.to(input.dtype) for vector in vectors)
        options = Options(False, None, getattr(self, "eps", DEFAULT_EPS), layer=self)
        return Operands(input, weight, bias, None, mean, var), options

    def _has_own_forward(self) -> bool:
        return type(self).forward is Frozen.forward

    def _followers(self) -> tuple[nn.Module, ...]:
        return _drop_and_act(self)

    def _keeps_input(self, operands: Operands) -> bool:
        return False
