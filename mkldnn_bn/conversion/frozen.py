"""The frozen batch-norm classes that `convert` knows."""

from __future__ import annotations

import copy
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .. import _compat
from .._fusion import derived
from .._fusion.foreign import DEFAULT_EPS, Frozen

_LIBRARIES = ("timm", "torchvision", "transformers")
_ENDINGS = ("FrozenBatchNorm2d", "FrozenBatchNormAct2d")
_VECTORS = ("weight", "bias", "running_mean", "running_var")
_registered: WeakSet[type] = WeakSet()


def register_frozen(cls: type[nn.Module]) -> None:
    """Declares that modules of exactly this class are batch norms with fixed statistics.

    They must have the tensors `weight`, `bias`, `running_mean` and `running_var`, and an `eps`
    unless that is 1e-5. `convert` tries each on a small image, and leaves one that computes
    anything else.

    Example:
        >>> class Fixed(nn.BatchNorm2d):
        ...     def forward(self, x):
        ...         vectors = (self.running_mean, self.running_var, self.weight, self.bias)
        ...         return nn.functional.batch_norm(x, *vectors, eps=self.eps)
        >>> mkldnn_bn.register_frozen(Fixed)
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, got {cls!r}.")
    if cls.__module__.startswith(("torch.nn.", "mkldnn_bn.")) or derived.obstacle(cls):
        raise ValueError(
            f"cls must be your own class, and allow a subclass and plain copying, got {cls!r}."
        )
    _registered.add(cls)


def is_known(cls: type) -> bool:
    ours = str(cls.__module__).split(".")[0] in _LIBRARIES and cls.__name__.endswith(_ENDINGS)
    return ours or cls in _registered


def looks_frozen(module: nn.Module) -> bool:
    return all(isinstance(getattr(module, name, None), Tensor) for name in _VECTORS)


@cache
def _frozen_class(base: Any) -> type[nn.Module]:
    return derived.derive(base, (Frozen,), {}, new_frozen_layer)


def new_frozen_layer(base: Any) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return object.__new__(_frozen_class(base))


def _probe(module: Any) -> bool | None:
    """Whether it promotes a narrower input. None unless it computes what `Frozen` does."""
    trial = copy.copy(module)
    vars(trial).update(_parameters={}, _buffers={}, _modules={})
    followers = ("drop", "act") if type(module).__name__.endswith(_ENDINGS[1]) else ()
    if set(_compat.children(module)) != set(followers) or (
        not followers and hasattr(module, "act")
    ):
        return None
    channels = module.weight.numel()
    # Not `sin`, which would start OpenMP's threads: a child that the program forks would hang.
    values = torch.arange(1, 1 + 8 * channels, dtype=torch.float64, device="cpu") * 1.236 % 2 - 1
    weight, bias, mean, var = values[: 4 * channels].view(4, channels)
    var = var.square() * 1e-4  # small enough for eps to count
    vars(trial).update(zip(_VECTORS, (weight, bias, mean, var), strict=True))
    vars(trial).update(dict.fromkeys(followers, nn.Identity()))
    x = values[4 * channels :].view(1, channels, 2, 2)
    try:
        scale = weight * (var + getattr(module, "eps", DEFAULT_EPS)).rsqrt()
        expected = ((x.movedim(1, -1) - mean) * scale + bias).movedim(-1, 1)
        for trial.training in (True, False):
            if not torch.allclose(trial.forward(x.clone()), expected, rtol=1e-9, atol=1e-9):
                return None
    except Exception:  # whatever it is, we do not compute that
        return None
    try:
        return bool(trial.forward(x.float()).dtype == torch.float64)
    except RuntimeError:
        return False


def adopt(module: nn.Module) -> bool:
    if isinstance(module, Frozen):
        return True
    if not is_known(type(module)) or not looks_frozen(module) or "forward" in vars(module):
        return False
    if derived.obstacle(type(module)) or (promotes := _probe(module)) is None:
        return False
    vars(module).update(Frozen.DEFAULTS, _promotes=promotes)
    base: Any = type(module)
    module.__class__ = _frozen_class(base)
    return True


def restore(module: nn.Module) -> None:
    if isinstance(module, Frozen):
        for name in Frozen.DEFAULTS:
            del vars(module)[name]
        module.__class__ = derived.base_class(module)  # type: ignore[assignment]
