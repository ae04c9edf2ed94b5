"""timm's layers that hold their own activation."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._routes import fx
from ..modules import Layer
from . import runtime


class WithDropAndAct(Layer):
    """timm's `BatchNormAct2d`: batch norm, then its children `drop` and `act`."""

    if TYPE_CHECKING:  # TorchScript cannot read these
        drop: nn.Module
        act: nn.Module

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_scripting():
            if isinstance(x, Proxy):
                return fx.call_layer(self, x)
            value = runtime.call(self.act, runtime.call(self.drop, runtime.hold(self, x)))
            return runtime.force(value)  # type: ignore[no-any-return]
        return self.act(self.drop(self._scripted(x, None)))  # type: ignore[no-any-return]
