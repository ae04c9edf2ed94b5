"""A call of a convolution, as the back ends for convolutions see it."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _compat
from .._compat import convolutions
from .._core.call import Gradients, Needs
from .._native import stages
from .._native.geometry import CHANNELS_LAST, Geometry, Outline, outline_of
from . import winograd
from .interface import UNUSUAL, Sizes, StageOp

RANKS: dict[type, int] = {
    getattr(nn, f"{name}{rank}d"): rank for name in ("Conv", "ConvTranspose") for rank in (1, 2, 3)
}
CAST = "autocast changes its input's dtype"
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Convolution(StageOp):
    """Its padding is zeros."""

    weight: Geometry
    dilation: Sizes
    groups: int
    transposed: bool
    output_padding: Sizes
    uneven: Sizes  # the padding after the last position, beyond that before the first
    may_transform: bool

    @property
    def spans(self) -> Sizes:
        """The positions from the filter's first tap to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def is_depthwise(self) -> bool:
        """Of the kind for which we, and oneDNN, have kernels of their own."""
        one_each = self.groups == self.input.shape[1] == self.output.shape[1] > 1
        return one_each and not self.transposed and len(self.size) <= 2

    @property
    def breaks_torch(self) -> bool:
        overruns = convolutions.overruns_in_channels_last(self.weight.shape, self.stride)
        last_axis = (self.size, self.stride, self.dilation, self.padding)
        misses = not self.transposed and convolutions.steps_over_every_column(
            self.input.shape[-1], self.output.shape[-1], *(each[-1] for each in last_axis)
        )
        height = (self.output if self.transposed else self.input).shape[2]
        first_axis = (height, self.size[0], self.stride[0], self.padding[0])
        miscounts = not self.is_depthwise and convolutions.loses_count_of_rows(
            len(self.size), *first_axis
        )
        return miscounts or (not self.planar[1] and (overruns or misses))

    @property
    def needs_prologue(self) -> bool:
        """Where torch's output is NCDHW in spite of its input, so is the input's gradient."""
        return self.planar == (False, True)

    @property
    def saves_a_copy(self) -> bool:
        return any(self.uneven)

    def torch_backward(self, dy: Tensor, input: Tensor, weight: Any, needs: Needs) -> Gradients:
        extra = [n for after in reversed(self.uneven) for n in (0, after)]
        geometry = (self.stride, self.padding, self.dilation, self.transposed, self.output_padding)
        padded = F.pad(input, extra) if any(extra) else input
        # oneDNN has no kernels for float64.
        dtype = torch.float64 if self.breaks_torch else torch.float32
        operands = (each.to(dtype) for each in (dy, padded, weight))
        found = torch.ops.aten.convolution_backward(
            *operands, self.output.shape[1:2], *geometry, self.groups, needs
        )
        dx, dw, db = (each.float() if isinstance(each, Tensor) else each for each in found)
        return F.pad(dx, [-n for n in extra]) if any(extra) and needs[0] else dx, dw, db


class _Call(NamedTuple):
    """All that the decision depends on. Nothing in it has been checked."""

    shape: Sizes
    strides: Sizes
    as_planar: bool
    dtype: torch.dtype
    autocast: torch.dtype | None
    weight: Outline
    bias: Outline | None
    may_transform: bool
    is_serial: bool  # on one thread, torch has other kernels and so other layouts
    is_op: bool  # a call of `aten::convolution`, and not of a module
    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int


def settings_of(module: Any) -> tuple[object, ...] | str:
    """The arguments of `describe` that follow the input's, or why the module is torch's."""
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    weight, bias = _compat.weight_and_bias(module)
    of_weight, of_bias = outline_of(weight), None if bias is None else outline_of(bias)
    if of_weight is None or (of_bias is None) != (bias is None):
        return UNUSUAL
    if len(of_weight.shape) != RANKS[type(module)] + 2:
        return UNUSUAL
    transposed = type(module) in _TRANSPOSED
    geometry = (module.padding, module.dilation, transposed, module.output_padding, module.groups)
    return settings_for(weight, (of_weight, of_bias), (False, module.stride, *geometry))


def settings_for(
    weight: Tensor, outlines: tuple[Outline, Outline | None], last_fields: tuple[object, ...]
) -> tuple[object, ...] | str:
    """The same from the outlines of its weight and bias, and the last fields of `_Call`."""
    switches = (winograd.is_allowed(weight), torch.get_num_threads() == 1)
    return convolutions.reason_to_leave() or outlines + switches + last_fields


def describe(*fields: Any) -> Convolution | str:
    call = _Call._make(fields)
    if call.autocast not in (None, call.dtype):
        return CAST
    if call.dtype not in stages.DTYPES:
        return f"it runs in {str(call.dtype).removeprefix('torch.')}"
    size = call.weight.shape[2:]
    # torch takes one number for every axis.
    for name in ("stride", "padding", "dilation", "output_padding"):
        if len(setting := getattr(call, name)) == 1:
            call = call._replace(**{name: setting * len(size)})
    padding, uneven = call.padding, (0,) * len(size)
    if isinstance(padding, str):
        if padding not in ("same", "valid") or call.transposed:
            return UNUSUAL
        if padding == "same" and set(call.stride) != {1}:
            return UNUSUAL
        axes = zip(size, call.dilation, strict=False)
        totals = [d * (k - 1) * (padding == "same") for k, d in axes]
        padding, uneven = tuple(n // 2 for n in totals), tuple(n % 2 for n in totals)
    if not _is_valid(call, padding) or min(shape := _output_shape(call, padding, uneven)) < 1:
        return UNUSUAL
    input = torch.empty_strided(call.shape, call.strides, device="meta")
    weight = torch.empty_strided(call.weight.shape, call.weight.strides, device="meta")
    if len(size) == 1 and not (_is_planar_signal(input.contiguous()) and _is_planar_signal(weight)):
        return UNUSUAL
    source, target = _memory_formats(input, weight, call.as_planar)
    geometry = (call.stride, padding, call.dilation, call.transposed, call.output_padding)
    # torch adds uneven padding to the input itself, before it chooses a kernel.
    padded = (*call.shape[:2], *map(operator.add, call.shape[2:], uneven))
    if target == torch.channels_last_3d and not convolutions.runs_on_onednn(
        padded, call.weight.shape, call.dtype, *geometry, call.groups
    ):
        target = torch.contiguous_format  # which is all that torch's other kernels write
    strides = call.weight.strides
    if call.is_op:
        source, strides = target, Geometry.of(call.weight.shape, call.dtype, 0, target).strides
    return Convolution(
        input=Geometry.of(call.shape, call.dtype, 0, source),
        output=Geometry.of(shape, call.dtype, 0, target),
        weight=_weight_geometry(call.weight.shape, strides, call.dtype),
        size=size,
        stride=call.stride,
        padding=padding,
        dilation=call.dilation,
        groups=call.groups,
        transposed=call.transposed,
        output_padding=call.output_padding,
        uneven=uneven,
        may_transform=call.may_transform,
        is_op=call.is_op,
    )


def _is_valid(call: _Call, padding: Sizes) -> bool:
    """Any other call is left to torch, which knows what to raise."""
    steps = (call.stride, call.dilation)
    per_axis = (call.shape[2:], call.weight.shape[2:], padding, call.output_padding, *steps)
    numbers = [n for each in (*per_axis, [call.groups]) for n in each]
    if {len(each) for each in per_axis} not in ({1}, {2}, {3}) or type(call.transposed) is not bool:
        return False
    if not all(type(n) is int and 0 <= n < 2**31 for n in numbers):
        return False
    if min(*call.shape, *call.weight.shape, *call.stride, *call.dilation, call.groups) < 1:
        return False
    outer, inner = call.weight.shape[0], call.weight.shape[1] * call.groups
    inputs, outputs = (outer, inner) if call.transposed else (inner, outer)
    room = call.stride if call.transposed else (1,) * len(call.stride)
    return (
        call.shape[1] == inputs
        and outer % call.groups == 0
        and (
            call.bias is None
            or (call.bias.shape, call.bias.dtype) == ((outputs,), call.weight.dtype)
        )
        and all(extra < most for extra, most in zip(call.output_padding, room, strict=True))
        and (
            call.weight.dtype == call.dtype
            or (bool(call.autocast) and call.weight.dtype in stages.DTYPES)
        )
    )


def _output_shape(call: _Call, padding: Sizes, uneven: Sizes) -> Sizes:
    outer, inner, *size = call.weight.shape
    sides = []
    for axis, length in enumerate(call.shape[2:]):
        # How much longer the padded side is than the filter needs for one position.
        spare = 2 * padding[axis] + uneven[axis] - call.dilation[axis] * (size[axis] - 1) - 1
        if call.transposed:
            sides.append((length - 1) * call.stride[axis] - spare + call.output_padding[axis])
        else:
            sides.append((length + spare) // call.stride[axis] + 1)
    return call.shape[0], inner * call.groups if call.transposed else outer, *sides


def _memory_formats(input: Tensor, weight: Tensor, planar: bool) -> tuple[torch.memory_format, ...]:
    """That of the input as it lies, and that of torch's output."""
    own = _compat.suggest_memory_format(input)
    leads = own != torch.contiguous_format and not planar
    target = own if leads else _compat.suggest_memory_format(weight)
    return target if input.is_contiguous(memory_format=target) else own, target


def _is_planar_signal(tensor: Tensor) -> bool:
    """torch takes a signal for an image of one row. With one channel or one position, even a
    contiguous one may pass for channels-last."""
    return _compat.suggest_memory_format(tensor.unsqueeze(2)) == torch.contiguous_format


def _weight_geometry(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Geometry:
    """The kernels read a dense weight where it lies, and give its gradient the same strides."""
    weight = torch.empty_strided(shape, strides, device="meta")
    plain = torch.contiguous_format
    for memory_format in (plain, CHANNELS_LAST.get(len(shape), plain)):
        if weight.is_contiguous(memory_format=memory_format):
            return stages.with_strides(Geometry.of(shape, dtype, 0, memory_format), strides)
    return Geometry.of(shape, dtype, 0, plain)
