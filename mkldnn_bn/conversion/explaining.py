"""`explain`: what each normalisation layer of a model does with an example input."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat, process
from .._core import settings
from .._core.settings import Record
from .._fusion import derived, reasons, stock_norms
from ..layout import PLAIN_TYPES
from ..modules import Fusable, Layer
from . import convolution_rows, frozen, fusion, hazards, layers, time_shares, trial
from .convolution_rows import Call
from .report import Report, Row

_NOT_CONVERTED = "the module that calls it is not converted; call convert(model)"
_Obstacles = dict[nn.Module, str]
_NOT_CALLED = "it was not called"
_LARGE = 1 << 18  # the values of a tensor whose page faults the arena would save


def explain(model: nn.Module, *example_inputs: Any, **keyword_inputs: Any) -> Report:
    """Runs the model, and reports on each norm layer, each convolution, and where the time goes.

    The time is that of forward and backward, or under `torch.no_grad()` of forward alone.
    The model, the inputs and the random state are left as they were.

    Example:
        >>> model = mkldnn_bn.convert(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()))
        >>> mkldnn_bn.explain(model, torch.randn(8, 3, 4, 4)).fused_share
        1.0
    """
    trial.check_can_be_undone(model)
    inputs = (example_inputs, keyword_inputs)
    with trial.undone(model):  # merely reading a parametrised weight may change its state
        report = survey(model, inputs)
        # `measure` makes a like check of every call, but cannot see those on other threads.
        may_crash = torch.is_grad_enabled() and any(row.is_unsafe for row in report.convolutions)
        if may_crash or (shares := time_shares.measure(model, inputs)) is None:
            return report
        convolution_rows.add_shares(report.convolutions, model, shares)
    return replace(report, time_shares=shares.kinds, enabled_share=shares.enabled)


def survey(model: nn.Module, inputs: tuple[Any, Any]) -> Report:
    """All of a report but the time."""
    norms = [
        m for m in model.modules() if normalises(m) and not isinstance(m, torch.jit.ScriptModule)
    ]
    # A layer that torch runs leaves no record of its own, so a hook must watch it. That would stop
    # a group or instance norm from fusing, so those are watched only once they have left none.
    records, obstacles = _observe(model, inputs, [m for m in norms if not _is_converted(m)])
    seen = {record.layer for record in records if not record.is_stage}
    if missed := [m for m in norms if hasattr(m, stock_norms.SETTINGS) and m not in seen]:
        records += [r for r in _observe(model, inputs, missed)[0] if r.layer in missed]
    seen_by_hooks = _calls(model, inputs, norms)
    stages: list[Any] = [(r.engine, *r.layer) for r in records if r.is_stage]  # type: ignore[misc]
    # A copy stands for no module. A layer's last reader comes first, and so not a gate's pool.
    stages = [each for each in reversed(stages) if each[2] is not None]
    readers: list[Any] = [r for r in records if r.is_stage]
    calls = {r.layer: r for r in reversed(records) if not r.is_stage}
    callers = _caller_obstacles(model)
    is_stock = norms and not any(map(_is_converted, norms))
    otherwise = _NOT_CONVERTED if is_stock else "no norm layer is near it to fuse with"
    rows, convolutions = [], []
    for name, module in model.named_modules():
        call = seen_by_hooks.get(module)
        met = _watcher(call) or obstacles.get(module)
        if isinstance(module, convolution_rows.CLASSES):
            stage = next((each[0] for each in stages if each[2] is module), None)
            why = met or convolution_rows.unfused_reason(module) or callers.get(module)
            convolutions.append(convolution_rows.row(name, stage, call, why or otherwise))
        elif normalises(module):
            row = _row(name, module, calls.get(module), met, callers)
            row.stage_after = next((each[0] for each in stages if each[1] is module), None)
            row.stage_before = next((each[0] for each in stages if each[3] is module), None)
            row.gate = any(r.gated for r in readers if r.layer[0] is module)
            row.concatenation = any(r.parts for r in readers if r.layer[0] is module)
            row.kind = _kind(module, calls.get(module))
            rows.append(row)
    return Report(tuple(rows), tuple(_suggestions(model, seen_by_hooks)), tuple(convolutions))


def _watcher(call: Call | None) -> str | None:
    """What must see each op, and so keeps even fused code from fusing."""
    if _compat.has_global_hooks() or _compat.ops_are_watched():
        return reasons.WATCHED
    if call is not None and call.cls not in PLAIN_TYPES:
        return f"its input is a {call.cls.__name__}, which must see each op; pass a plain tensor"
    return None


def _calls(
    model: nn.Module, inputs: tuple[Any, Any], norms: list[nn.Module]
) -> dict[nn.Module, Call]:
    """The first call of each norm and convolution, in a run that hooks keep from fusing."""
    calls: dict[nn.Module, Call] = {}

    def note(module: nn.Module, x: Tensor, inside: list[Record]) -> None:
        is_convolution = isinstance(module, convolution_rows.CLASSES)
        engine = next((r.engine for r in inside if r.is_convolution), "torch")
        plan = convolution_rows.plan_alone(module, x) if is_convolution else ""
        calls.setdefault(module, Call(tuple(x.shape), type(x), _layout(x), engine, plan))

    watched = [m for m in model.modules() if isinstance(m, convolution_rows.CLASSES)]
    _run(model, inputs, [*watched, *norms], note, [])
    return calls


def _is_converted(layer: nn.Module) -> bool:
    return isinstance(layer, Fusable) or hasattr(layer, stock_norms.SETTINGS)


def _row(
    name: str, layer: nn.Module, call: Record | None, met: str | None, callers: _Obstacles
) -> Row:
    if call is None:
        scripted = isinstance(layer, torch.jit.ScriptModule)
        reason = "it is in TorchScript; convert it before scripting" if scripted else _NOT_CALLED
        return Row(name, None, None, None, None, False, reason)
    fused = call.activation is not None or call.residual
    reason = "" if fused else _reason(layer, met, callers)
    return Row(name, call.shape, call.layout, call.engine, call.activation, call.residual, reason)


def _kind(layer: nn.Module, call: Record | None) -> str:
    if isinstance(layer, (nn.GroupNorm, _compat.InstanceNormBase)):
        return "group" if isinstance(layer, nn.GroupNorm) else "instance"
    kind = call.kind if call else "batch"
    if call and isinstance(layer, Layer) and layer.renorm and layer._wanted_moments():
        return "renorm" if kind == "batch" else f"{kind} renorm"
    return kind


def normalises(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return any(
            kind in module.original_name for kind in ("BatchNorm", "InstanceNorm", "GroupNorm")
        )
    kinds = (Fusable, _compat.BatchNormBase, _compat.InstanceNormBase, nn.GroupNorm)
    return isinstance(module, kinds) or frozen.looks_frozen(module)


def _caller_obstacles(model: nn.Module) -> _Obstacles:
    """For each module, what keeps the nearest code above it from running fused, if anything."""
    result: _Obstacles = {}
    for module, why in fusion.obstacles(model).items():  # parents first
        if why is not None:
            reason = reasons.not_rewritten(type(module).__name__, why)
        elif not derived.is_derived(module):
            reason = _NOT_CONVERTED
        elif _compat.has_hooks(module) and module is not model:
            reason = reasons.HOOKED
        else:
            continue
        result.update(dict.fromkeys(list(module.modules())[1:], reason))
    return result


def _reason(layer: nn.Module, met: str | None, callers: _Obstacles) -> str:
    """`met` is what the fused code found in the way, if any got that far."""
    if not _is_converted(layer):
        return f"{type(layer).__name__} is not converted; {_remedy(layer)}"
    if isinstance(layer, Fusable) and layer._fusion is None:
        return "fusion is off for it; convert(model) turns that on"
    if met not in (None, reasons.RETURNED):
        return met
    return (
        reasons.HOOKED if _compat.has_hooks(layer) else callers.get(layer, met or reasons.GUARDED)
    )


def _remedy(module: nn.Module) -> str:
    if type(module) in stock_norms.ADAPTERS:
        return "call convert(model) on a model that contains it"
    if isinstance(module, (_compat.InstanceNormBase, nn.GroupNorm)):
        return "convert leaves subclasses, and enable() gives them our kernels"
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


def _observe(
    model: nn.Module, inputs: tuple[Any, Any], watched: list[nn.Module]
) -> tuple[list[Record], dict[object, str]]:
    records: list[Record] = []

    def note(module: nn.Module, x: Tensor, inside: list[Record]) -> None:
        engines = [r.engine for r in inside if r.layer is None and r.is_norm]
        place = (engines[0] if engines else "torch", _layout(x), tuple(x.shape))
        records.append(Record("forward", *place, None, False, module))

    return records, _run(model, inputs, watched, note, records)


def _run(
    model: nn.Module,
    inputs: tuple[Any, Any],
    watched: list[nn.Module],
    note: Callable[[nn.Module, Tensor, list[Record]], None],
    records: list[Record],
) -> dict[object, str]:
    """One forward pass, which adds to `records`. `note` gets each watched module's input, and what
    ran inside the module. Returns the obstacles that fused code met."""
    starts: list[int] = []

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        starts.append(len(records))

    def leave(
        module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        inside = records[starts.pop() :]
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if x is not None:
            note(module, x, inside)

    with ExitStack() as stack:
        args, kwargs = stack.enter_context(trial.alone(model, inputs))
        stack.enter_context(torch.no_grad())
        stack.enter_context(settings.recording(records))
        obstacles = stack.enter_context(settings.noting_obstacles())
        for module in watched:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        model(*args, **kwargs)
    return obstacles


def _layout(x: Tensor) -> str:
    if x.is_mkldnn:
        return "mkldnn"
    if x.is_contiguous():
        return "contiguous"
    return "channels_last" if x.dim() > 3 and x.movedim(1, -1).is_contiguous() else "strided"


def _would_gain_from_enable(model: nn.Module, calls: dict[nn.Module, Call]) -> bool:
    for module, call in calls.items():
        if isinstance(module, convolution_rows.CLASSES) and not call.alone:
            return True
        if (normalises(module) and not _is_converted(module)) or math.prod(call.shape) > _LARGE:
            return True
    # Hooks cannot see into TorchScript, or into a function.
    return not calls or any("Dropout" in type(each).__name__ for each in model.modules())


def _suggestions(model: nn.Module, calls: dict[nn.Module, Call]) -> Iterator[str]:
    if any(map(_compat.is_compiled, model.modules())):
        yield "This report is of the model without torch.compile, under which less is fused."
    if not process.is_enabled() and _would_gain_from_enable(model, calls):
        yield "Call mkldnn_bn.enable(), to run torch's own ops on our kernels and to reuse memory."
    stock = [module for module in model.modules() if not _is_converted(module)]
    if any(layers.is_convertible(m) or (m is not model and fusion.is_fusable(m)) for m in stock):
        yield (
            "Call mkldnn_bn.convert(model) to fuse what follows each layer. A small model may not "
            "gain by it, which mkldnn_bn.compare would show."
        )
    if hazards.channels_last_hazard(model):
        return
    # With one channel or one position, the two layouts are the same.
    shapes = [call.shape for call in calls.values() if call.layout == "contiguous"]
    planar_ranks = {len(shape) for shape in shapes if min(*shape[1:2], math.prod(shape[2:])) > 1}
    for rank, cls, name in (
        (4, nn.Conv2d, "channels_last"),
        (5, nn.Conv3d, "channels_last_3d"),
    ):
        layouts = {_layout(m.weight) for m in model.modules() if isinstance(m, cls)}
        if rank in planar_ranks and layouts and "channels_last" not in layouts:
            yield (
                "Convolutions are usually faster in channels-last: try "
                f"model.to(memory_format=torch.{name}), and the same for the input. "
                "Code that flattens an image with .view() then needs .reshape()."
            )
