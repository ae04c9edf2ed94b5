"""`convert` and `revert`."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._fusion import derived
from ..modules import Layer
from . import fusion, layers

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model, *, fuse: bool = True, sync: bool = False, process_group: Any = None
) -> Model:
    """Moves a model's batch-norm layers to our kernels, in place, and returns the model.

    Each layer stays the same object, with the same parameters, buffers, hooks and mode. Subclasses
    of torch's layers are left alone, except timm's `BatchNormAct2d`.

    Args:
        fuse: also fold activations and residual adds into the layers, wherever that provably
            changes nothing. `explain` shows what was fused, or why not.
        sync: make every layer a `SyncBatchNorm`, `torch.nn.SyncBatchNorm` layers included.
        process_group: the group for `sync`. By default a layer keeps its own, or takes the world.
    """
    if process_group is not None and not sync:
        raise ValueError(f"process_group needs sync=True, got {process_group!r} with sync=False.")
    with layers.transaction(model):
        fusion.unfuse(model)
        for name, module in model.named_modules():
            if not layers.adopt(module, sync, process_group) and sync and _is_foreign(module):
                warnings.warn(
                    f"Layer {name!r} is a {type(module).__name__}, which convert does not know, so "
                    "it will not share its statistics.",
                    stacklevel=2,
                )
        if fuse:
            fusion.fuse(model)
    return model


def _is_foreign(module: nn.Module) -> bool:
    return layers.is_batch_norm(module) and not layers.is_synchronised(module)


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns a model that no longer needs this package.

    A frozen layer is left in eval mode, with its parameters fixed.
    """
    with layers.transaction(model):
        fusion.unfuse(model)
        for name, module in model.named_modules():
            if isinstance(module, Layer) and module.activation is not None:
                raise ValueError(
                    f"Layer {name!r} was built with activation={module.activation!r}, which no "
                    "stock layer can apply. Set its activation to None and add a separate "
                    "activation layer first."
                )
            if is_parametrized(module) and (
                isinstance(module, Layer) or derived.is_derived(module)
            ):
                raise ValueError(
                    f"Module {name!r} was parametrised after convert, which hides the class that "
                    "revert must restore. Remove its parametrisations first."
                )
            layers.restore(module)
    return model
