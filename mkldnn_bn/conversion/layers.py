"""Turns one layer into ours and back, by changing its class and keeping the object."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat, converted
from .._fusion import derived
from .._fusion.foreign import WithDropAndAct
from ..distributed import SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d
from ..modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer
from .undo import Undo


class _Classes(NamedTuple):
    alone: type[Layer]
    synchronised: type[Layer]


# For each of torch's classes, those of a layer that was torch's, and of one that was built as ours.
_CONVERTED: dict[type[nn.Module], _Classes] = {
    nn.BatchNorm1d: _Classes(converted.BatchNorm1d, converted.SyncBatchNorm1d),
    nn.BatchNorm2d: _Classes(converted.BatchNorm2d, converted.SyncBatchNorm2d),
    nn.BatchNorm3d: _Classes(converted.BatchNorm3d, converted.SyncBatchNorm3d),
    nn.SyncBatchNorm: _Classes(converted.SyncBatchNorm, converted.SyncBatchNorm),
}
_BUILT: dict[type[nn.Module], _Classes] = {
    nn.BatchNorm1d: _Classes(BatchNorm1d, SyncBatchNorm1d),
    nn.BatchNorm2d: _Classes(BatchNorm2d, SyncBatchNorm2d),
    nn.BatchNorm3d: _Classes(BatchNorm3d, SyncBatchNorm3d),
    nn.SyncBatchNorm: _Classes(SyncBatchNorm, SyncBatchNorm),
}
_STOCK: dict[type[nn.Module], type[nn.Module]] = {
    ours: stock for table in (_CONVERTED, _BUILT) for stock, both in table.items() for ours in both
}


def _is_timm(cls: type) -> bool:
    names = ("BatchNormAct2d", "SyncBatchNormAct")
    return cls.__name__ in names and cls.__module__.split(".")[0] == "timm"


@cache
def _timm_class(base: Any, sync: bool) -> type[nn.Module]:
    if issubclass(base, nn.SyncBatchNorm):  # DistributedDataParallel refuses its subclasses on CPU
        return derived.stand_in(base, (WithDropAndAct, SyncBatchNorm2d), new_timm_layer, sync)

    @wraps(base.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:  # for `type(layer)(...)`
        vars(self).update(Layer.DEFAULTS, **{"process_group": None} if sync else {})
        base.__init__(self, *args, **kwargs)

    mixins = (WithDropAndAct, SyncBatchNorm) if sync else (WithDropAndAct,)
    return derived.derive(base, mixins, {"__init__": __init__}, new_timm_layer, sync)


def new_timm_layer(base: Any, sync: bool) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return object.__new__(_timm_class(base, sync))


def is_batch_norm(module: nn.Module) -> bool:
    """Of any kind, those that we cannot convert included."""
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in module.original_name
    return isinstance(module, _compat.BatchNormBase)


def is_synchronised(module: nn.Module) -> bool:
    return isinstance(module, SyncBatchNorm)


def _stock_class(module: nn.Module) -> type[nn.Module] | None:
    """The stock class that `module` has or stands in for; None if it is not one that we know."""
    cls = derived.base_class(module)
    if cls in _CONVERTED or _is_timm(cls):
        return cls
    if cls in _STOCK:
        return vars(module)["_original_class"] or _STOCK[cls]
    return None


def is_convertible(module: nn.Module) -> bool:
    if _stock_class(module) is None or derived.is_patched(derived.base_class(module)):
        return False
    # Our attributes of these names would hide the user's.
    names = (
        "activation",
        "ghost_batch_size",
        "renorm",
        *Layer.DEFAULTS.keys() - {"skip_nonfinite"},
    )
    return isinstance(module, Layer) or not any(hasattr(module, name) for name in names)


def adopt(module: nn.Module, sync: bool = False, process_group: Any = None) -> bool:
    """Makes a known layer ours, and says whether it is."""
    stock: Any = _stock_class(module)
    sync = sync or is_synchronised(module)
    if not is_convertible(module) or (issubclass(stock, nn.SyncBatchNorm) and not sync):
        return False
    state = vars(module)
    state.update({**Layer.DEFAULTS, **state})
    if state["_before_freeze"] is not None:
        state["_before_freeze"] = {**state["_before_freeze"], "stock": False}
    if sync:
        state["_original_class"] = stock
        if process_group is not None or "process_group" not in state:
            state["process_group"] = process_group
    if _is_timm(stock):
        module.__class__ = _timm_class(stock, sync)
    else:
        built = isinstance(module, Layer) and not isinstance(module, converted.Converted)
        module.__class__ = (_BUILT if built else _CONVERTED)[stock][bool(sync)]
    return True


def restore(module: nn.Module) -> None:
    """Makes one of our layers stock again."""
    stock = _stock_class(module)
    if stock is None or not isinstance(module, Layer):
        return
    if module._under_freeze:
        module.training = False
    if is_synchronised(module) and not issubclass(stock, nn.SyncBatchNorm):
        del module.process_group
    for name in Layer.DEFAULTS:
        del vars(module)[name]
    module.__class__ = stock  # type: ignore[assignment]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")


@contextmanager
def transaction(model: nn.Module) -> Iterator[None]:
    """Puts every module's class and attributes back after an error."""
    check_model(model)
    with Undo() as undo:
        for module in model.modules():
            undo.protect_attributes(module)
        yield
        undo.pop_all()
