"""`explain`: what each batch-norm layer of a model does with an example input."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat, _routes, process
from .._core import settings
from .._core.table import format_table
from .._fusion import runtime
from .._fusion.rewrite import chains, sites
from ..modules import Fusion, Layer
from . import layers


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # None if the layer was not called
    layout: str | None
    engine: str | None
    activation: str | None
    residual: bool
    reason: str  # why nothing was fused; empty if something was


@dataclass(frozen=True)
class Report:
    """A row per layer, and suggestions. `print` shows them as a table."""

    rows: tuple[Row, ...]
    suggestions: tuple[str, ...]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        table = [("layer", "shape", "layout", "engine", "fused")]
        for row in self.rows:
            parts = ["residual"] * row.residual + [row.activation] * (row.activation is not None)
            fused = " + ".join(map(str, parts)) or f"no: {row.reason}"
            shape = "-" if row.shape is None else str(row.shape)
            table.append(
                (row.name or "(model)", shape, row.layout or "-", row.engine or "-", fused)
            )
        count = sum(row.activation is not None for row in self.rows)
        summary = f"{len(self.rows)} batch-norm layers, {count} with a fused activation."
        return "\n".join([format_table(table), "", summary, *self.suggestions])


def explain(model: nn.Module, *example_inputs: Any) -> Report:
    """Runs the model forward once and reports on each batch-norm layer.

    The model, the inputs and the random state are left as they were.
    """
    layers.check_model(model)
    tensors = (*model.parameters(), *model.buffers())
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise ValueError("model has lazy layers that are not initialised. Run it once first.")
    calls = {record.layer: record for record in reversed(_observe(model, example_inputs))}
    outcomes = {layer: site.outcome for site in sites.plan(model) for layer in site.layers}
    for module in model.modules():
        if runtime.is_sequential(module) and (last := runtime.last_layer(module)):
            outcomes.setdefault(last, chains.NO_ACTIVATION)
    if isinstance(model, Layer):
        outcomes.setdefault(model, chains.NO_ACTIVATION)

    rows = []
    for name, module in model.named_modules():
        if not isinstance(module, _compat.BatchNormBase):
            continue
        if (call := calls.get(module)) is None:
            rows.append(Row(name, None, None, None, None, False, "it was not called"))
            continue
        fused = call.activation is not None or call.residual
        reason = "" if fused else _reason(module, outcomes)
        rows.append(
            Row(name, call.shape, call.layout, call.engine, call.activation, call.residual, reason)
        )
    return Report(tuple(rows), tuple(_suggestions(model, rows)))


def _reason(module: nn.Module, outcomes: dict[Layer, Fusion | str]) -> str:
    if not isinstance(module, Layer):
        return f"{type(module).__name__} is not converted"
    outcome = outcomes.get(module, sites.UNREADABLE)
    if isinstance(outcome, str):
        return outcome
    if module._fusion is None:
        return "convert(model) would fuse it"
    if module._communicates():
        return "it shares statistics, so it cannot wait for code that comes before its activation"
    return "it was not called in the way that convert fused"


def _undo_at_exit(stack: ExitStack, model: nn.Module) -> None:
    """Whatever a forward pass does to the model and to the global random generators."""
    stack.enter_context(layers.transaction(model, keep=False))
    stack.enter_context(torch.random.fork_rng(devices=[]))
    stack.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        stack.callback(numpy.random.set_state, numpy.random.get_state())
    for parameter in model.parameters():  # Embedding(max_norm=...) changes its own
        stack.callback(setattr, parameter, "data", parameter.data)
        parameter.data = parameter.data.clone()
    for module in model.modules():
        buffers = _compat.buffers(module)
        for name, buffer in list(buffers.items()):
            if buffer is not None:
                stack.callback(buffers.__setitem__, name, buffer)
                buffers[name] = buffer.detach().clone()


def _observe(model: nn.Module, inputs: tuple[Any, ...]) -> list[settings.Record]:
    def watch_stock(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(x := args[0], Tensor):
            layout = "contiguous" if x.is_contiguous() else "strided"
            if not x.is_contiguous() and x.dim() > 3 and x.movedim(1, -1).is_contiguous():
                layout = "channels_last"
            shape = tuple(x.shape)
            records.append(settings.Record("forward", "torch", layout, shape, None, False, module))

    with ExitStack() as stack:
        _undo_at_exit(stack, model)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        records = stack.enter_context(settings.recording())
        for module in model.modules():
            if layers.is_synchronised(module):
                # As an ordinary layer, so that one rank can call this alone.
                vars(module)["_share"] = _routes.run
            elif isinstance(module, _compat.BatchNormBase) and not isinstance(module, Layer):
                stack.enter_context(module.register_forward_pre_hook(watch_stock))
        model(*_compat.pytree.tree_map_only(Tensor, Tensor.clone, inputs))
    return records


def _suggestions(model: nn.Module, rows: list[Row]) -> Iterator[str]:
    if not process.is_enabled():
        yield "Call mkldnn_bn.enable(), so that convolutions too stop faulting in fresh memory."
    if any(row.engine == "torch" for row in rows) and not any(
        isinstance(module, Layer) for module in model.modules()
    ):
        yield "Call mkldnn_bn.convert(model) to use our kernels."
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
