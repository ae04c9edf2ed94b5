"""What torch would do with a convolution on the CPU."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import Any

import torch

from .private import missing, private

_is_enabled = private("torch._C._get_mkldnn_enabled")
_precision = private("torch._C._get_fp32_precision_getter")
_select = private("torch._C._select_conv_backend")
_LACKING = missing(_is_enabled, _precision, _select)


@cache
def _is_faster_than_float32(precision: str) -> bool:
    """torch's own tests of whether the setting acts on this CPU."""
    if precision == "bf16":
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return precision == "tf32" and bool(torch.cpu._is_amx_fp16_supported())


def reason_to_leave() -> str | None:
    """A setting of torch's under which every convolution stays torch's."""
    if _LACKING:
        return f"this torch lacks {_LACKING[0]}"
    if not _is_enabled():
        return "torch.backends.mkldnn.enabled is off"
    if _is_faster_than_float32(precision := _precision("mkldnn", "conv")):
        return f"fp32_precision lets torch compute it in {precision}"
    return None


class Products(Enum):
    """What torch's convolutions in some half precision run on."""

    UNFOLDED = "a matrix product outside oneDNN"
    WIDENED = "oneDNN's kernels, which convert every value"
    PAIRS = "oneDNN's kernels, with instructions that take two terms at once"
    TILES = "oneDNN's kernels, with AMX"


# The caps on oneDNN's instruction set that lie below each kind. It ignores an unknown one.
_BELOW_PAIRS = (
    "SSE41",
    "AVX",
    "AVX2",
    "AVX2_VNNI",
    "AVX2_VNNI_2",
    "AVX512_CORE",
    "AVX512_CORE_VNNI",
)
_BELOW_TILES = ("AVX512_CORE_BF16", "AVX512_CORE_FP16", "AVX10_1_512", "AVX10_2_512", "AVX10_2")


@cache
def products_in(dtype: torch.dtype, is_depthwise: bool) -> Products:
    if dtype == torch.float16:  # which oneDNN runs only where it has instructions for it
        has_kernels = torch.ops.mkldnn._is_mkldnn_fp16_supported()
        return Products.TILES if has_kernels else Products.UNFOLDED
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return Products.UNFOLDED
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    if cap in _BELOW_PAIRS or not torch.cpu._is_avx512_bf16_supported():
        return Products.WIDENED
    has_tiles = cap not in _BELOW_TILES and torch.cpu._is_amx_tile_supported()
    # One channel cannot fill a tile.
    return Products.TILES if has_tiles and not is_depthwise else Products.PAIRS


def runs_depthwise_backward_as_dense(
    dtype: torch.dtype, spans: Sequence[int], stride: Sequence[int]
) -> bool:
    """Whether oneDNN gives each channel a whole vector, which takes 7 to 55 times our time. With
    instructions for bfloat16, it does so for a filter that is strided or more than 3 wide."""
    has_pairs = dtype == torch.bfloat16 and products_in(dtype, True) == Products.PAIRS
    return has_pairs and (max(stride) > 1 or spans[-1] > 3)


def overruns_in_channels_last(weight_shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether oneDNN's weight gradient may write out of bounds (its issue 6035). It does so for a
    strided 1 x 1 filter with fewer input channels than a vector."""
    widest_vector = 16
    return max(weight_shape[2:]) == 1 < max(stride) and weight_shape[1] < widest_vector


def steps_over_every_column(
    width: int, steps: int, size: int, stride: int, dilation: int, padding: int
) -> bool:
    """Whether a strided, dilated filter sees only padding. oneDNN's forward crashes on that in
    channels-last."""
    if min(stride, dilation) == 1 or padding == 0:
        return False
    for start in range(-padding, size * dilation - padding, dilation):
        step = max(-(start // stride), 0)  # the first that takes this tap out of the padding
        if step < steps and start + step * stride < width:
            return False
    return True


def loses_count_of_rows(rank: int, height: int, size: int, stride: int, padding: int) -> bool:
    """Whether oneDNN's weight gradient may be wrong, or write out of bounds, given the first axis.

    With AVX-512, it miscounts the rows of a filter that reaches the padding at both ends at once.
    Its loop for images takes only those with nine or more rows of output.
    """
    shortest = {2: 10, 3: 5}.get(rank, math.inf)
    return size >= shortest and padding > 0 and height < size + stride


def runs_on_onednn(
    shape: tuple[int, ...], weight_shape: tuple[int, ...], dtype: torch.dtype, *geometry: Any
) -> bool:
    """For a valid call, with the last arguments of `aten::convolution`."""
    value = torch.empty((), dtype=dtype, device="cpu")
    backend = _select(value.expand(shape), value.expand(weight_shape), None, *geometry)
    return not backend.name.startswith("Slow")  # its name for transposed ones is missing
