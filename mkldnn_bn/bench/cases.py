"""What is timed: a case, and the contenders that compute it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._core import activations, settings
from ..conversion import convert
from ..layout import BlockedTensor, to_blocked, to_dense
from ..modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer
from .stock import use_stock_ops

RESNET50 = tuple(
    (32, channels, size, size)
    for channels, size in (
        (64, 112),
        (64, 56),
        (256, 56),
        (128, 28),
        (512, 28),
        (256, 14),
        (1024, 14),
        (512, 7),
        (2048, 7),
    )
)
# Other ranks, a batch of one, few or odd channels, 1 x 1 images, and other networks' odd sizes.
OTHER_SHAPES = (
    (4096, 512),
    (64, 256, 1000),
    (8, 32, 16, 56, 56),
    (1, 64, 112, 112),
    (32, 3, 224, 224),
    (32, 257, 28, 28),
    (512, 2048, 1, 1),
    (32, 144, 56, 56),
    (32, 24, 75, 75),
    (32, 728, 19, 19),
    (32, 200, 35, 35),
)
# From 8 KiB to 2 MiB, where the cost of a call counts as much as its passes over memory.
SMALL_SHAPES = (
    (32, 64),
    (64, 256),
    (256, 128),
    (32, 2048),
    (512, 512),
    (32, 32, 64),
    (16, 64, 400),
    (8, 16, 8, 8),
    (32, 32, 8, 8),
    (8, 256, 7, 7),
    (16, 64, 14, 14),
    (4, 32, 56, 56),
    (32, 64, 16, 16),
)
# Those of diffusion models and of medical UNets, where group and instance norm are at home.
NORM_SHAPES = (
    (16, 128, 64, 64),
    (16, 256, 32, 32),
    (16, 512, 8, 8),
    (32, 256, 56, 56),
    (2, 32, 64, 64, 64),
    (2, 128, 16, 16, 16),
)
NORMS = ("batch", "group", "instance", "ghost", "masked", "renorm")
FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
LAYOUTS = (*FORMATS, "blocked")
MODES = ("train", "eval", "frozen")
PEERS = ("mkldnn", "onednn", "compile", "simd")
_LAYERS = {2: BatchNorm1d, 3: BatchNorm1d, 4: BatchNorm2d, 5: BatchNorm3d}

# Returns the output and, unless the mode is "eval", the input gradient.
Step = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    layout: str = "nchw"
    dtype: str = "float32"
    activation: str | None = None
    # "train" and "frozen" are forward + backward; "eval" is forward without a gradient.
    mode: str = "train"
    threads: int | None = None
    norm: str = "batch"

    def group(self) -> str:
        """All that describes the case but its shape."""
        parts = [self.norm != "batch" and self.norm, self.layout, self.dtype, self.activation]
        parts.append(self.mode != "train" and self.mode)
        return " ".join(filter(None, [*parts, self.threads and f"{self.threads}t"]))  # type: ignore[list-item]

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.group()}"

    def is_possible(self) -> bool:
        if self.norm in ("group", "instance") and (self.layout == "blocked" or len(self.shape) < 3):
            return False
        return self.layout != "channels_last" or len(self.shape) > 3


class Contenders:
    """The steps of one case, all on the same values."""

    def __init__(self, case: Case) -> None:
        self.case = case
        generator = torch.Generator().manual_seed(0)
        self.x, self.dy = (
            self._dense(torch.randn(case.shape, generator=generator)) for _ in range(2)
        )

    def _dense(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(getattr(torch, self.case.dtype))
        if self.case.layout == "channels_last":
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        return tensor

    def _step(self, layer: nn.Module, x: Any, dy: Any) -> Step:
        mode = self.case.mode
        layer.to(torch.promote_types(x.dtype, torch.float32))
        layer.train(mode == "train").requires_grad_(mode == "train")
        blocked = isinstance(x, BlockedTensor)
        leaf = (x.data if blocked else x).detach().requires_grad_(mode != "eval")
        input = BlockedTensor(leaf, x.shape) if blocked else leaf
        keywords = {"mask": self._mask()} if self.case.norm == "masked" else {}
        # Instance norm's output is NCHW whatever its input, and so is the gradient that it gets.
        dy = dy.contiguous() if self.case.norm == "instance" and not dy.is_mkldnn else dy
        leaves = [leaf, *(p for p in layer.parameters() if p.requires_grad)]

        def step() -> Sequence[Any]:
            y = layer(input, **keywords)
            if mode == "eval":
                return (y,)
            if not blocked:
                return y, torch.autograd.grad(y, leaves, dy)[0]
            return y, BlockedTensor(torch.autograd.grad(y.data, leaves, dy.data)[0], x.shape)

        return step

    def _mask(self) -> Tensor:
        """Padding: the samples' lengths lie evenly between a half and the whole."""
        batch, _, *spatial = self.case.shape
        size = math.prod(spatial)
        mask = torch.arange(size) < torch.linspace(size, size / 2, batch)[:, None]
        return mask.view(batch, *spatial)

    def _layer(self) -> Layer:
        """Ghost batches have a sixteenth of the samples, and at least two."""
        case = self.case
        return _LAYERS[len(case.shape)](
            case.shape[1],
            activation=case.activation,
            ghost_batch_size=max(case.shape[0] // 16, 2) if case.norm == "ghost" else None,
            renorm=(3.0, 5.0) if case.norm == "renorm" else None,
        )

    def _stock_layer(self) -> nn.Module:
        shape, name, norm = self.case.shape, self.case.activation, self.case.norm
        layer: nn.Module
        if norm == "group":
            layer = nn.GroupNorm(math.gcd(shape[1], 32), shape[1])
        elif norm == "instance":
            layer = getattr(nn, f"InstanceNorm{len(shape) - 2}d")(shape[1], affine=True)
        elif norm == "batch":
            layer = getattr(nn, _LAYERS[len(shape)].__name__)(shape[1])
        else:
            return use_stock_ops(self._layer())
        if name is None:
            return layer
        kind = activations.KINDS[name]
        in_place = {"inplace": True} if "inplace" in kind.arguments else {}
        return nn.Sequential(layer, kind.module(**(in_place or kind.fixed)))

    def stock(self) -> Step:
        """For a blocked case, on the contiguous tensor."""
        return self._step(self._stock_layer(), self.x, self.dy)

    def ours(self) -> Step:
        case = self.case
        fused = case.norm in ("group", "instance")
        layer = convert(nn.Sequential(self._stock_layer())) if fused else self._layer()
        if case.layout == "blocked":
            return self._step(layer, to_blocked(self.x), to_blocked(self.dy))
        return self._step(layer, self.x, self.dy)

    def floor(self) -> Step:
        """The memory traffic that no batch norm can avoid."""
        x, dy = self.x, self.dy
        y, dx = torch.empty_like(x), torch.empty_like(x)
        if self.case.mode == "eval":
            return lambda: (torch.mul(x, 2, out=y),)
        return lambda: (torch.mul(x, 2, out=y), torch.add(x, dy, out=dx))

    def _forced(self, engine: str) -> Step:
        ours = self.ours()

        def step() -> Sequence[Any]:
            with settings.engine(engine):
                return ours()

        return step

    def onednn(self) -> Step:
        return self._forced("onednn")

    def simd(self) -> Step:
        return self._forced("simd")

    def mkldnn(self) -> Step:
        """Stock on `to_mkldnn()` tensors, which for a blocked case come from a convolution."""
        return self._step(self._stock_layer(), self._opaque(self.x), self._opaque(self.dy))

    def ours_on_mkldnn(self) -> Step:
        return self._step(self._layer(), self._opaque(self.x), self._opaque(self.dy))

    def _opaque(self, tensor: Tensor) -> Tensor:
        opaque = tensor.to_mkldnn()
        if self.case.layout != "blocked":
            return opaque
        channels = tensor.shape[1]
        identity = torch.eye(channels, dtype=tensor.dtype).view(channels, channels, 1, 1)
        return torch.conv2d(opaque, identity)

    def compile(self) -> Step:
        torch.compiler.reset()
        layer: Any = torch.compile(self._stock_layer(), fullgraph=True, dynamic=False)
        return self._step(layer, self.x, self.dy)


def disagreement(
    results: Sequence[Any], expected: Sequence[Tensor], scales: Sequence[Tensor] = ()
) -> float:
    """The worst root-mean-square difference, relative to `scales` or the expected results.

    With two values per channel the input gradient is all rounding error, so it is no scale itself.

    Not the largest difference: among millions of values a few fall on either side of a kink.
    """
    worst = 0.0
    for result, reference, scale in zip(results, expected, scales or expected, strict=False):
        if isinstance(result, BlockedTensor) or result.layout == _compat.MKLDNN:
            result = to_dense(result)
        difference = (result.detach().double() - reference.detach().double()).norm()
        difference = float(difference / scale.detach().double().norm().clamp_min(1e-30))
        worst = max(worst, difference if math.isfinite(difference) else math.inf)
    return worst
