"""`freeze` and `unfreeze`."""

from __future__ import annotations

import re

import torch
from torch import nn

from .._fusion.foreign import Frozen
from ..modules import Layer
from . import layers
from .converting import Model


def _role(name: str) -> str:
    """Pruning and parametrisations make a weight or a bias from parameters with longer names."""
    return re.split("[._]", name.removeprefix("parametrizations."))[0]


def _parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in layer.named_parameters() if _role(name) in ("weight", "bias")}


def freeze(model: Model) -> Model:
    """Makes every batch-norm layer use its running statistics and keep its parameters fixed.

    That holds through `model.train()`, until `unfreeze`. Stock layers are converted for that long.

    Example:
        >>> model = mkldnn_bn.freeze(nn.Sequential(nn.BatchNorm2d(8))).train()
        >>> model[0].weight.requires_grad
        False
    """
    frozen = []
    with layers.transaction(model):
        for name, module in model.named_modules():
            if not layers.is_batch_norm(module) or getattr(module, "_under_freeze", False):
                continue
            if isinstance(module, Frozen):
                continue
            if "forward" in vars(module):
                raise TypeError(
                    f"Layer {name!r} has a forward of its own, as accelerate's hooks give it, "
                    "which may go on updating its statistics. Freeze it before that is attached."
                )
            stock = not isinstance(module, Layer)
            if stock and not layers.adopt(module, sync=isinstance(module, nn.SyncBatchNorm)):
                raise TypeError(
                    f"Layer {name!r} is a {type(module).__name__}, which freeze does not know. "
                    "Freeze the other parts of the model separately."
                )
            if module.running_mean is None or module.running_var is None:
                raise ValueError(
                    f"Layer {name!r} must have running statistics to be frozen, got "
                    "track_running_stats=False. Freeze the other parts of the model separately."
                )
            parameters = _parameters(module).items()
            before = {
                "stock": stock,
                "trainable": [_role(key) for key, value in parameters if value.requires_grad],
                "fixed": [key for key, value in parameters if not value.requires_grad],
            }
            vars(module).update(_under_freeze=True, _before_freeze=before)
            frozen.append(module)
    for layer in frozen:
        for parameter in _parameters(layer).values():
            parameter.requires_grad_(False)
            parameter.grad = None  # or an optimiser would go on applying the last one
    return model


def unfreeze(model: Model) -> Model:
    """Gives every frozen layer back what it had before `freeze`.

    Example:
        >>> mkldnn_bn.unfreeze(mkldnn_bn.freeze(nn.BatchNorm2d(8))).weight.requires_grad
        True
    """
    layers.check_model(model)
    for module in model.modules():
        if isinstance(module, Layer) and module._under_freeze:
            before = module._before_freeze
            for name, parameter in _parameters(module).items():
                fixed = name in before.get("fixed", ())
                with torch.inference_mode(parameter.is_inference()):  # or torch may refuse
                    parameter.requires_grad_(_role(name) in before["trainable"] and not fixed)
            module._under_freeze, module._before_freeze = False, None
            if before["stock"]:
                layers.restore(module)
    return model
