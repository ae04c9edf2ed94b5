"""Under `torch.fx`, a call of ours is one node of the graph."""

from __future__ import annotations

from typing import Any

from torch import nn

from .. import _compat


def call_layer(layer: nn.Module, input: Any, residual: Any = None) -> Any:
    tracer = input.tracer
    args = (input,) if residual is None else (input, residual)
    path = tracer.path_of_module(layer)
    if _compat.has_hooks(layer):  # they are being traced, so the graph must not run them again
        target = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "forward", (target, *args), {})
    return tracer.create_proxy("call_module", path, args, {})
