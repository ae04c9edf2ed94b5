"""Under `torch.fx`, a call of ours is one node of the graph."""

from __future__ import annotations

import traceback
import warnings
from typing import Any

from torch import nn

from .. import _compat

# These trace a model to find layers of exactly torch's classes.
_FOLDING_TOOLS = ("torch.fx.experimental.optimization", "torch.ao.quantization")


def call_layer(layer: nn.Module, input: Any, residual: Any = None, mask: Any = None) -> Any:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(str(name).startswith(_FOLDING_TOOLS) for name in callers):
        warnings.warn(
            "torch folds and quantises only its own batch-norm classes, and passes converted "
            "layers by. Call mkldnn_bn.revert(model) first.",
            stacklevel=1,
        )
    tracer = input.tracer
    args = (input,) if residual is None else (input, residual)
    keywords = {} if mask is None else {"mask": mask}
    path = tracer.path_of_module(layer)
    if _compat.has_hooks(layer):  # they are being traced, so the graph must not run them again
        target = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "forward", (target, *args), keywords)
    return tracer.create_proxy("call_module", path, args, keywords)
