"""`freeze` and `unfreeze`."""

from __future__ import annotations

from torch import nn

from .. import _compat
from ..modules import Layer
from . import layers
from .converting import Model


def _parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    candidates = {"weight": layer.weight, "bias": layer.bias}
    return {name: value for name, value in candidates.items() if isinstance(value, nn.Parameter)}


def freeze(model: Model) -> Model:
    """Makes every batch-norm layer use its running statistics and keep its parameters fixed.

    That holds through `model.train()`, until `unfreeze`. Stock layers are converted for that long.
    """
    frozen = []
    with layers.transaction(model):
        for name, module in model.named_modules():
            if not isinstance(module, _compat.BatchNormBase) or getattr(module, "_frozen", False):
                continue
            stock = not isinstance(module, Layer)
            if stock and not layers.adopt(module, sync=type(module) is nn.SyncBatchNorm):
                raise TypeError(
                    f"Layer {name!r} is a {type(module).__name__}, which freeze does not know. "
                    "Freeze the other parts of the model separately."
                )
            if module.running_mean is None or module.running_var is None:
                raise ValueError(
                    f"Layer {name!r} must have running statistics to be frozen, got "
                    "track_running_stats=False. Freeze the other parts of the model separately."
                )
            trainable = [key for key, value in _parameters(module).items() if value.requires_grad]
            vars(module).update(
                _frozen=True, _before_freeze={"stock": stock, "trainable": trainable}
            )
            frozen.append(module)
    for layer in frozen:
        for parameter in _parameters(layer).values():
            parameter.requires_grad_(False)
            parameter.grad = None  # or an optimiser would go on applying the last one
    return model


def unfreeze(model: Model) -> Model:
    """Gives every frozen layer back what it had before `freeze`."""
    layers.check_model(model)
    for module in model.modules():
        if isinstance(module, Layer) and module._frozen:
            before = module._before_freeze
            for name, parameter in _parameters(module).items():
                parameter.requires_grad_(name in before["trainable"])
            module._frozen, module._before_freeze = False, None
            if before["stock"]:
                layers.restore(module)
    return model
