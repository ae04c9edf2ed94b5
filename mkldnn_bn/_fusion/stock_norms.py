"""torch's group and instance norm. They keep their classes, and their callers fuse them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _compat
from .._core import checks
from .._core.call import BATCH, INSTANCE, NO_MOMENTS, OF_SAMPLES, Operands, Options, Reduction
from .._native.geometry import is_ambiguous_slice, memory_format_of
from .._norm import small_samples
from ..layout import PLAIN_TYPES
from ..modules import FusionSettings, Norm
from . import originals

# The attribute that `convert` leaves. It is a plain tuple, so that a pickle names nothing of ours.
SETTINGS = "_mkldnn_bn_fusion"


class StockNorm(Norm):
    """One such module, for one call. Whatever is unusual goes to the module itself."""

    def __init__(self, module: Any) -> None:
        self.stock_layer = module
        settings = getattr(module, SETTINGS, None)
        self._fusion = None if settings is None else FusionSettings(None, *settings)

    def __call__(self, input: Any) -> Any:
        return self.stock_layer(input)

    def _is_usual(self, input: Any, *vectors: Tensor | None) -> bool:
        if self._fusion is None or type(input) not in PLAIN_TYPES or input.layout != torch.strided:
            return False
        if not input.is_cpu or input.dim() < 3 or input.dtype not in checks.DTYPES:
            return False
        given = [vector for vector in vectors if vector is not None]
        dtype = given[0].dtype if given else input.dtype
        mixed = dtype == torch.float32 and input.dtype in (torch.bfloat16, torch.float16)
        eps = self.stock_layer.eps
        return (
            (dtype == input.dtype or mixed)
            and all(type(v) in PLAIN_TYPES and v.is_cpu and v.dtype == dtype for v in given)
            and all(v.shape == input.shape[1:2] for v in given)
            and type(eps) is float
            and eps > 0
            and small_samples.is_profitable(input.shape)
            and not is_ambiguous_slice(input)
        )


class GroupNorm(StockNorm):
    def _accepts(self, input: Any) -> bool:
        layer = self.stock_layer
        groups = layer.num_groups
        usual = self._is_usual(input, *_compat.weight_and_bias(layer))
        # If an axis of length 1 leaves the layout in doubt, torch's group norm guesses otherwise.
        if usual and 1 in input.shape:
            usual = _compat.suggest_memory_format(input) == memory_format_of(input)
        return usual and type(groups) is int and groups > 0 and input.shape[1] % groups == 0

    def _call(self, input: Any) -> tuple[Operands, Options]:
        layer = self.stock_layer
        reduction = Reduction(1, input.shape[1] // layer.num_groups)
        options = Options(True, 0.0, layer.eps, layer=layer, reduction=reduction)
        return Operands(input, *_compat.weight_and_bias(layer)), options

    def _wanted_moments(self) -> int:
        return OF_SAMPLES


class InstanceNorm(StockNorm):
    def _measures(self) -> bool:
        return bool(self.stock_layer.training or not self.stock_layer.track_running_stats)

    def _accepts(self, input: Any) -> bool:
        layer = self.stock_layer
        weight, bias, mean, var, _ = _compat.layer_tensors(layer)
        return (
            self._is_usual(input, weight, bias, mean, var)
            and (input.dim(), input.shape[1]) == (_RANKS[type(layer)], layer.num_features)
            and (mean is None) == (var is None)
            and (mean is not None or self._measures())
            and math.prod(input.shape[2:]) > 1
        )

    def _call(self, input: Any) -> tuple[Operands, Options]:
        layer, measures = self.stock_layer, self._measures()
        weight, bias, mean, var, _ = _compat.layer_tensors(layer)
        if weight is not None and torch.is_grad_enabled():
            weight = weight.clone()  # torch saves a copy, so later code may change the weight
        momentum = 0.0 if layer.momentum is None else layer.momentum
        reduction = INSTANCE if measures else BATCH
        options = Options(measures, momentum, layer.eps, layer=layer, reduction=reduction)
        return Operands(input, weight, bias, None, mean, var), options

    def _wanted_moments(self) -> int:
        return OF_SAMPLES if self._measures() else NO_MOMENTS


_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
ADAPTERS: dict[type, type[StockNorm]] = {
    nn.GroupNorm: GroupNorm,
    **dict.fromkeys(_RANKS, InstanceNorm),
}
_RELIED_ON = {
    cls: originals.of(cls, "forward", "_apply_instance_norm")
    + originals.of(F, "group_norm", "instance_norm")
    + originals.of(torch, "group_norm", "instance_norm")
    for cls in ADAPTERS
}


def adapter(cls: type) -> type[StockNorm] | None:
    """It goes by exact type: a subclass may compute something else."""
    return ADAPTERS[cls] if cls in ADAPTERS and originals.intact(_RELIED_ON[cls]) else None
