"""Why a layer or a convolution is not fused, and what would change that. `explain` shows these."""

from __future__ import annotations

import inspect
from pathlib import Path
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling

from .._core import settings

CONTEXT = "_mkldnn_bn_context"  # the variable that every rewritten method has

USED_ELSEWHERE = "its output is used more than once; only a single use can be fused"
HOOKED = "a hook or a patch would see other values; remove it"
EXPOSED = "code that runs before the next step could modify its input; move that code before it"
SYNCHRONISED = "it shares statistics, so it cannot wait for other code; move that code before it"
UNFIT_SLOPE = "the PReLU after it has another dtype or number of channels"
WATCHED = "a global hook, a function mode, a debugger or detect_anomaly is watching the model"
ADDED_IN_PLACE = "it is added in place to another tensor; write `a = a + b`"
DROPPED = "dropout or stochastic depth follows it; it fuses in eval mode or with a rate of 0"
RETURNED = "its output is the model's, so nothing follows that could be fused"
GUARDED = "a try block, a nested function or unreadable code calls it or takes its output"
WRITTEN = "the layer that it is added to fuses the sum, and needs this output for its backward"
UNUSUAL_INPUT = "its input is unusual, or its samples are very small, so it runs as written"
SMALL_SAMPLES = "its channels are short and nothing follows that could be fused, so torch runs it"
# Of a convolution.
ALONE = "it could not save a pass of a norm layer on either side"
NO_STAGES = "the engine is 'onednn', or a transform or dispatch mode is active"
NOT_DENSE = "its input is not an ordinary CPU tensor"


def misfit(what: str) -> str:
    return f"what is added to it has another {what}; make them alike"


def goes_to(what: str) -> str:
    return f"its output goes to {what}, which has nothing to fuse"


def goes_to_callee(function: object) -> str:
    if is_dynamo_compiling():
        return ""
    if not isinstance(function, torch.nn.Module):
        return goes_to(f"`{getattr(function, '__name__', type(function).__name__)}`")
    advice = "; if it computes an activation that we fuse, such as SiLU, call register_activation"
    is_own = not type(function).__module__.startswith("torch.nn.")  # it refuses torch's classes
    is_leaf = next(function.children(), None) is None
    return goes_to(type(function).__name__) + advice * (is_own and is_leaf)


def not_rewritten(name: str, why: str) -> str:
    return f"{name} cannot be rewritten: {why}"


def line() -> str:
    """The place in the user's code that rewritten code has got to."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and CONTEXT not in frame.f_code.co_varnames:
        frame = frame.f_back
    return "" if frame is None else f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def note(module: object, reason: str, line: str = "") -> None:
    """Keeps the first obstacle that a module meets while `explain` runs the model."""
    if reason and not is_dynamo_compiling() and settings.current.obstacles is not None:
        is_about_code = line and reason not in (RETURNED, HOOKED, WATCHED)
        reason = f"{reason} ({line})" if is_about_code else reason
        settings.current.obstacles.setdefault(module, reason)
