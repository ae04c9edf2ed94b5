"""`explain`: what each normalisation layer of a model does with an example input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat, process
from .._core import settings
from .._core.settings import Record
from .._fusion import reasons
from ..modules import Fusable
from . import frozen, fusion, layers, trial
from .forecast import Forecast
from .report import Report, Row


def explain(model: nn.Module, *example_inputs: Any, **keyword_inputs: Any) -> Report:
    """Runs the model forward once and reports on each layer that normalises.

    The model, the inputs and the random state are left as they were.

    Example:
        >>> model = mkldnn_bn.convert(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()))
        >>> mkldnn_bn.explain(model, torch.randn(8, 3, 4, 4)).fused_share
        1.0
    """
    trial.check_initialised(model)
    records, obstacles = _observe(model, example_inputs, keyword_inputs)
    convolutions: list[Any] = [r.layer for r in records if r.engine == "depthwise"]
    calls = {r.layer: r for r in reversed(records) if r.engine != "depthwise"}
    seen = fusion.foresee(model)
    rows = []
    for name, module in model.named_modules():
        if not normalises(module):
            continue
        if (call := calls.get(module)) is None:
            scripted = isinstance(module, torch.jit.ScriptModule)
            reason = (
                "it is in TorchScript; convert it before scripting"
                if scripted
                else "it was not called"
            )
            rows.append(Row(name, None, None, None, None, False, reason))
            continue
        fused = call.activation is not None or call.residual
        reason = "" if fused else obstacles.get(module) or _reason(module, seen)
        row = Row(
            name, call.shape, call.layout, call.engine, call.activation, call.residual, reason
        )
        row.before_depthwise = any(before is module for before, _ in convolutions)
        row.after_depthwise = any(after is module for _, after in convolutions)
        rows.append(row)
    return Report(tuple(rows), tuple(_suggestions(model, rows)))


def normalises(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return any(kind in module.original_name for kind in ("BatchNorm", "InstanceNorm"))
    kinds = (Fusable, _compat.BatchNormBase, _compat.InstanceNormBase)
    return isinstance(module, kinds) or frozen.looks_frozen(module)


def _reason(module: nn.Module, seen: Forecast) -> str:
    if not isinstance(module, Fusable):
        return f"{type(module).__name__} is not converted; {_remedy(module)}"
    outcomes = seen.outcomes.get(module, ())
    if plain := sorted(outcome.reason for outcome in outcomes if not outcome.steps):
        return plain[0]
    if not outcomes:
        return reasons.UNREADABLE
    if module._fusion is None:
        return "convert(model) would fuse it"
    return "it was not called in the way that convert fused; convert it again"


def _remedy(module: nn.Module) -> str:
    if isinstance(module, _compat.InstanceNormBase):
        return "enable() gives it our kernels, unfused"
    if not isinstance(module, _compat.BatchNormBase):
        known = frozen.is_known(type(module))
        return (
            "convert(model) takes it if it computes a batch norm"
            if known
            else "see register_frozen"
        )
    if isinstance(module, nn.SyncBatchNorm):
        return "call convert(model, sync=True)"
    if layers.is_convertible(module):
        return "call convert(model)"
    return "convert leaves subclasses and patched layers, and enable() gives them our kernels"


def _observe(model: nn.Module, args: Any, kwargs: Any) -> tuple[list[Record], dict[object, str]]:
    starts: list[int] = []

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        starts.append(len(records))

    def leave(
        module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        inside = [record for record in records[starts.pop() :] if record.layer is None]
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if x is not None:
            engine = inside[0].engine if inside else "torch"
            records.append(
                Record("forward", engine, _layout(x), tuple(x.shape), None, False, module)
            )

    with ExitStack() as stack:
        stack.enter_context(trial.undone(model))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        records = stack.enter_context(settings.recording())
        obstacles = stack.enter_context(settings.noting_obstacles())
        trial.isolate(model)
        for module in filter(normalises, model.modules()):
            if not isinstance(module, (Fusable, torch.jit.ScriptModule)):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        model(*trial.copied(args), **trial.copied(kwargs))
    return records, obstacles


def _layout(x: Tensor) -> str:
    if x.is_mkldnn:
        return "mkldnn"
    if x.is_contiguous():
        return "contiguous"
    return "channels_last" if x.dim() > 3 and x.movedim(1, -1).is_contiguous() else "strided"


def _suggestions(model: nn.Module, rows: list[Row]) -> Iterator[str]:
    if not process.is_enabled():
        yield "Call mkldnn_bn.enable(), so that convolutions too stop faulting in fresh memory."
    if rows and not any(isinstance(module, Fusable) for module in model.modules()):
        yield "Call mkldnn_bn.convert(model) to fuse what follows each layer."
    planar_ranks = {len(row.shape or ()) for row in rows if row.layout == "contiguous"}
    for rank, convolution, name in (
        (4, nn.Conv2d, "channels_last"),
        (5, nn.Conv3d, "channels_last_3d"),
    ):
        if rank in planar_ranks and any(isinstance(m, convolution) for m in model.modules()):
            yield (
                "Convolutions are usually faster in channels-last: try "
                f"model.to(memory_format=torch.{name}), and the same for the input."
            )
