"""`convert` and `revert`."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._core import checks
from .._fusion import derived
from .._stages.winograd import allow_for as allow_winograd
from ..modules import FusionSettings, Layer
from . import frozen, fusion, layers

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    *,
    fuse: bool = True,
    sync: bool = False,
    process_group: Any = None,
    save_memory: bool = False,
    winograd: bool = True,
    ghost_batch_size: int | None = None,
) -> Model:
    """Moves a model's batch-norm layers to our kernels, in place, and returns the model.

    Each layer stays the same object, with the same parameters, buffers, hooks and mode. Subclasses
    of torch's layers are left alone, except timm's. Group and instance norms keep their classes,
    and the code that calls them fuses them. Frozen layers of the classes that
    `register_frozen` describes are converted too.

    Args:
        fuse: also fold activations, adds and convolutions into the layers, wherever
            that provably changes nothing. `explain` shows what was fused, or why not.
        sync: make every layer a `SyncBatchNorm`, `torch.nn.SyncBatchNorm` layers included.
        process_group: the group for `sync`. By default a layer keeps its own, or takes the world.
        save_memory: do not keep a layer's output for the convolution or pool that reads it, but
            write it again in backward.
        winograd: if False, none of the model's convolutions is computed through Winograd's
            transforms, here or under `enable()`.
        ghost_batch_size: in training, batch norm takes each run of this many samples on its own.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> isinstance(mkldnn_bn.convert(model)[1], mkldnn_bn.BatchNorm2d)
        True
    """
    if save_memory and not fuse:
        raise ValueError("save_memory needs fuse=True, which finds what reads each output.")
    if process_group is not None and not sync:
        raise ValueError(f"process_group needs sync=True, got {process_group!r} with sync=False.")
    ghost_batch_size = checks.ghost_batch_size(ghost_batch_size)
    with layers.transaction(model):
        fusion.unfuse(model)
        for name, module in model.named_modules():
            if sync and "forward" in vars(module) and _is_stock(module):
                raise TypeError(
                    f"Layer {name!r} has a forward of its own, as accelerate's hooks give it, "
                    "which would not share its statistics. Convert it before that is attached."
                )
            known = layers.adopt(module, sync, process_group) or frozen.adopt(module)
            if isinstance(module, Layer):
                _set_ghost_batch_size(module, ghost_batch_size)
            elif ghost_batch_size and not known and layers.is_batch_norm(module):
                raise TypeError(
                    f"Layer {name!r} is a {type(module).__name__}, which convert does not know, so "
                    "it cannot have ghost batches. Convert the other parts of the model separately."
                )
            if not known and sync and _is_foreign(module):
                warnings.warn(
                    f"Layer {name!r} is a {type(module).__name__}, which convert does not know, so "
                    "it will not share its statistics.",
                    stacklevel=2,
                )
        allow_winograd(model, bool(winograd))
        if fuse:
            fusion.fuse(model, FusionSettings(None, bool(save_memory)))
    return model


def _set_ghost_batch_size(layer: Layer, size: int | None) -> None:
    """A size that the layer was built with stays, unless `convert` is given another."""
    if size is not None or layer._ghost_from_convert:
        layer.ghost_batch_size = size
        layer._ghost_from_convert = size is not None
    layer._check_options(layer.ghost_batch_size, layer.renorm)


def _is_stock(module: nn.Module) -> bool:
    return layers.is_convertible(module) and not isinstance(module, Layer)


def _is_foreign(module: nn.Module) -> bool:
    return layers.is_batch_norm(module) and not layers.is_synchronised(module)


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns a model that no longer needs this package.

    A frozen layer is left in eval mode, with its parameters fixed.

    Example:
        >>> type(mkldnn_bn.revert(mkldnn_bn.convert(nn.BatchNorm2d(8)))) is nn.BatchNorm2d
        True
    """
    with layers.transaction(model):
        fusion.unfuse(model)
        allow_winograd(model, True)
        for name, module in model.named_modules():
            if isinstance(module, Layer):
                _set_ghost_batch_size(module, None)
                _check_is_stock(name, module)
            if is_parametrized(module) and (
                isinstance(module, Layer) or derived.is_derived(module)
            ):
                raise ValueError(
                    f"Module {name!r} was parametrised after convert, which hides the class that "
                    "revert must restore. Remove its parametrisations first."
                )
            layers.restore(module)
            frozen.restore(module)
    return model


def _check_is_stock(name: str, layer: Layer) -> None:
    for option in ("activation", "ghost_batch_size", "renorm"):
        if (value := getattr(layer, f"_{option}")) is not None:
            raise ValueError(
                f"Layer {name!r} was built with {option}={value!r}, which no stock layer can "
                f"apply. Set its {option} to None"
                + " and add a separate activation layer" * (option == "activation")
                + " first."
            )
