"""Every private or version-dependent torch call."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _module

from .private import missing, private

__all__ = ["BatchNormBase", "profiler", "pytree"]

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    (BatchNormBase,) = nn.BatchNorm2d.__bases__
(InstanceNormBase,) = nn.InstanceNorm2d.__bases__

Function = TypeVar("Function", bound=Callable[..., Any])
MKLDNN: torch.layout = private("torch._mkldnn")
pytree = private("torch.utils._pytree")
functorch_active: Callable[[], bool] = private("torch._C._are_functorch_transforms_active")
dispatch_modes: Callable[[], int] = private("torch._C._len_torch_dispatch_stack")
is_tracing = private("torch._C._is_tracing") or torch.jit.is_tracing
is_legacy_batched = private("torch._C._functorch.is_legacy_batchedtensor")
without_subclasses = private("torch._C.DisableTorchFunctionSubclass")
without_handlers = private("torch._C.DisableTorchFunction")
keeping_dispatch_keys = private("torch._C._PreserveDispatchKeyGuard")
zero_tensor: Callable[..., Tensor] = private("torch._efficientzerotensor")
_functorch = private("torch._C._functorch")
_has_key = private("torch._C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = private("torch._C.DispatchKey.PreDispatch")
_function_modes = private("torch._C._len_torch_function_stack")
_function_mode_at = private("torch._C._get_function_stack_at")
_disable_modes = private("torch.utils._python_dispatch._disable_current_modes")
_disable_functorch = private("torch._C._DisableFuncTorch")
_frames = private("torch._C._dynamo.eval_frame")
_keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph")
graph_task = private("torch._C._current_graph_task_id")
_will_execute = private("torch._C._will_engine_execute_node")
_is_whole_pass = private("torch.autograd._is_checkpoint_valid")
_below_autograd = private("torch._C._AutoDispatchBelowAutograd")

# What this torch lacks for the kernels to run. Unless it is empty, torch's own ops do the work.
LACKING: list[str] = []


def do_without(*lacking: str) -> None:
    LACKING.extend(lacking)
    if lacking:
        warnings.warn(
            "mkldnn_bn runs on torch's own kernels, because this torch lacks "
            f"{', '.join(lacking)}.",
            RuntimeWarning,
            stacklevel=3,
        )


# Without any of these we cannot tell when the kernels may run.
_NEEDED = (
    functorch_active,
    dispatch_modes,
    is_legacy_batched,
    zero_tensor,
    without_handlers,
    keeping_dispatch_keys,
    _has_key,
    _PRE_DISPATCH,
    _function_modes,
    _function_mode_at,
    _disable_modes,
    _disable_functorch,
    private("torch.autograd.forward_ad._current_level"),
    private("torch.autograd.profiler._is_profiler_enabled"),
)
do_without(*missing(*_NEEDED))
# Before 2.12, Dynamo takes `is_exporting()` as true whenever it compiles.
_TRUSTS_IS_EXPORTING = torch.__version__ >= "2.12"


def _is_exporting() -> bool:
    if _TRUSTS_IS_EXPORTING:
        return torch.compiler.is_exporting()
    return torch.compiler._is_exporting_flag


def transform_active() -> bool:
    """Whether tensors may carry tangents or batch dimensions that a pointer does not show."""
    return forward_ad._current_level >= 0 or functorch_active()


def mode() -> str:
    """What, besides autograd, is watching this thread's ops.

    "eager": nothing. "exporting": a tracer whose graph must run without this package.
    "transformed": `torch.func` or forward mode. "intercepted": the compiler or a dispatch mode.
    """
    if LACKING:
        return "exporting"
    if is_dynamo_compiling():
        return "exporting" if _is_exporting() else "intercepted"
    if is_tracing():
        return "exporting"
    intercepted = dispatch_modes() or _has_key(_PRE_DISPATCH)
    if intercepted and torch.compiler.is_exporting():
        return "exporting"
    if forward_ad._current_level >= 0 or functorch_active():
        return "transformed"
    return "intercepted" if intercepted else "eager"


def ops_are_watched() -> bool:
    """Whether a tracer or a function mode should see the model's ops as they were written."""
    if LACKING or (not is_dynamo_compiling() and is_tracing()) or _is_exporting():
        return True
    # The mode behind `torch.set_default_device` looks only at the functions that make tensors.
    for index in range(_function_modes()):  # quicker than a generator
        if type(_function_mode_at(index)).__name__ != "DeviceContext":
            return True
    return False


def suggest_memory_format(tensor: Tensor) -> torch.memory_format:
    """What torch's kernels take its layout for. torch's Python version differs from them in 2.10.

    It is channels-last if, in that layout's order of axes, each stride is at least the stride
    times the length of the axis before.
    """
    rank = tensor.dim()
    if rank not in (4, 5) or tensor.layout != torch.strided or 0 in tensor.shape:
        return torch.contiguous_format
    shape, strides, reach = tensor.shape, tensor.stride(), 1
    for axis in (1, *range(rank - 1, 1, -1)):
        if strides[axis] < reach:
            return torch.contiguous_format
        reach = strides[axis] * shape[axis]
    if strides[0] < reach or reach == strides[1]:  # N x 1 x 1 x 1 counts as NCHW
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def has_handler(tensor: Tensor) -> bool:
    """Whether a `__torch_function__` of its class would run now, and we could switch it off."""
    return bool(without_subclasses) and torch.overrides.has_torch_function_unary(tensor)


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
    with _disable_functorch():
        torch.func.debug_unwrap(destination).copy_(torch.func.debug_unwrap(source))


def below_autograd() -> AbstractContextManager[None]:
    return _below_autograd()  # type: ignore[no-any-return]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python prelude, which only `torch.func` needs.

    It also makes the function's nodes call `backward` directly, without first looking for a `vjp`.
    """
    if node_class := getattr(function, "_backward_cls", None):
        node_class.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def keeps_graph() -> bool:
    """Whether the backward pass that is running retains its graph."""
    return not _keeps_graph or bool(_keeps_graph())


def freeing_pass() -> int | None:
    """The number of the backward pass that is running, unless it retains its graph."""
    return None if not graph_task or keeps_graph() else graph_task()


def runs_every_node() -> bool:
    """Whether the backward pass that is running is one that names no inputs."""
    return bool(_is_whole_pass) and bool(_is_whole_pass())


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running needs a gradient for this node.

    `needs_input_grad` says only that some pass might, and not what `autograd.grad` asked for.
    """
    try:
        return not _will_execute or bool(_will_execute(node))
    except RuntimeError:  # for a leaf that `autograd.grad` asked for, or outside the engine
        return True


def version_of(tensor: Tensor) -> int | None:
    """How often it has been changed in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo out of a function that torch calls back, as `backward()` does from compiled
    code. Unlike `torch.compiler.disable`, this neither imports Dynamo nor costs a call."""
    if _frames:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def memory_changes(profile: Any) -> list[int]:
    """The bytes of each allocation, and less those of each release, in order."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or "_conv_forward" in module.__dict__
        or module._compiled_call_impl is not None
    )


# The attributes that hold a tensor's hooks. Each is None until it has had one.
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def layer_tensors(layer: nn.Module) -> tuple[Any, ...]:
    """Weight, bias, running mean and variance, and counter, without `Module.__getattr__`'s cost."""
    own, state = layer.__dict__, layer._buffers
    if "running_mean" not in own and "running_var" not in own and "num_batches_tracked" not in own:
        try:
            mean, var = state["running_mean"], state["running_var"]
            return *weight_and_bias(layer), mean, var, state["num_batches_tracked"]
        except KeyError:
            pass
    counter = getattr(layer, "num_batches_tracked", None)  # stock can do without, in eval mode
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, counter


def weight_and_bias(module: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Pruning and parametrisations move them elsewhere, and a plain attribute hides a parameter."""
    own, parameters = module.__dict__, module._parameters
    if "weight" in parameters and "bias" in parameters and not ("weight" in own or "bias" in own):
        return parameters["weight"], parameters["bias"]  # type: ignore[return-value]
    return module.weight, module.bias  # type: ignore[return-value]


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this keeps a child that is registered twice."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


@contextmanager
def outside_transforms() -> Iterator[None]:
    """New tensors are ordinary ones here, with memory that a pointer reaches."""
    with _disable_functorch(), _disable_modes():
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Ops run as they are written here, and neither autograd nor any mode sees them."""
    with (
        outside_transforms(),
        without_handlers(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def running_modules() -> list[nn.Module]:
    """Those whose call this thread is in, the innermost first."""
    modules, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "_call_impl" and isinstance(
            frame.f_locals.get("self"), nn.Module
        ):
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules
