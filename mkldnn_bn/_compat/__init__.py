"""Every private or version-dependent torch call, but those in `mkldnn`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["BatchNormBase", "profiler", "pytree", "suggest_memory_format"]

MKLDNN: torch.layout = torch._mkldnn  # type: ignore[attr-defined]

functorch_active = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
is_tracing = torch._C._is_tracing
increment_version = torch._C._increment_version
_has_key = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
is_legacy_batched = _functorch.is_legacy_batchedtensor


def transform_active() -> bool:
    """Whether tensors may carry tangents or batch dimensions that a pointer does not show."""
    return forward_ad._current_level >= 0 or functorch_active()


def mode() -> str:
    """What, besides autograd, is watching this thread's ops.

    "eager": nothing. "exporting": a tracer whose graph must run without this package.
    "transformed": `torch.func` or forward mode. "intercepted": the compiler or a dispatch mode.
    """
    if is_dynamo_compiling():
        return "exporting" if torch.compiler.is_exporting() else "intercepted"
    if is_tracing():
        return "exporting"
    intercepted = dispatch_modes() or _has_key(_PRE_DISPATCH)
    if intercepted and torch.compiler.is_exporting():
        return "exporting"
    if forward_ad._current_level >= 0 or functorch_active():
        return "transformed"
    return "intercepted" if intercepted else "eager"


def is_zero_tensor(tensor: Tensor) -> bool:
    """Some backward formulas return zeros that have no memory."""
    return tensor._is_zerotensor()


def is_vmapped(tensor: Tensor) -> bool:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    return False


def copy_beneath_transforms(destination: Tensor, source: Tensor) -> None:
    """`copy_` on the tensors inside `torch.func`'s wrappers. Neither may be vmapped."""
    with torch._C._DisableFuncTorch():
        torch.func.debug_unwrap(destination).copy_(torch.func.debug_unwrap(source))


def below_autograd() -> AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python prelude, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def profiled(name: str, function: Callable[..., Any], *args: Any) -> Any:
    if not profiler._is_profiler_enabled:
        return function(*args)
    with profiler.record_function(name):
        return function(*args)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def layer_tensors(layer: nn.Module) -> tuple[Any, ...]:
    """Weight, bias, running mean and variance, and counter, without `Module.__getattr__`'s cost."""
    parameters, state = layer._parameters, layer._buffers
    try:
        mean, var = state["running_mean"], state["running_var"]
        return parameters["weight"], parameters["bias"], mean, var, state["num_batches_tracked"]
    except KeyError:  # pruning and parametrisations move tensors elsewhere
        counter = getattr(layer, "num_batches_tracked", None)  # stock can do without, in eval mode
        return layer.weight, layer.bias, layer.running_mean, layer.running_var, counter


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this keeps a child that is registered twice."""
    return module._modules


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


@contextmanager
def outside_transforms() -> Iterator[None]:
    """New tensors are ordinary ones here, with memory that a pointer reaches."""
    with torch._C._DisableFuncTorch(), _disable_current_modes():
        yield
