"""Blocked tensors, and conversion between them and dense ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _compat, _native
from ._core import blocking, checks
from ._native.geometry import Geometry, dense_geometry, outline_of
from ._native.memory import relayout

BLOCKS = (8, 16)
PLAIN_TYPES = (Tensor, nn.Parameter)
_FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


class BlockedTensor:
    """A tensor whose channels are stored in blocks, made by `to_blocked`.

    Attributes:
        data: an ordinary tensor `[N, ceil(C / block), *spatial, block]` whose padding is zero.
        shape: the logical shape, `[N, C, *spatial]`.
        block: 8 or 16. By default, the size of `data`'s last dimension.

    Example:
        >>> mkldnn_bn.BlockedTensor(torch.zeros(4, 3, 5, 5, 8), (4, 20, 5, 5)).block
        8
    """

    def __init__(self, data: Tensor, shape: Sequence[int], block: int | None = None) -> None:
        # Checked on use instead of here, since pytree functions put any object in `data`.
        if block is None:
            checks.tensor("data", data)
            block = data.shape[-1] if data.dim() else 0
        self.data = data
        self.shape = torch.Size(shape)
        self.block = block

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def requires_grad(self) -> bool:
        return self.data.requires_grad

    def dim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"BlockedTensor(shape={list(self.shape)}, block={self.block}, data={self.data!r})"


_register = _compat.pytree.register_pytree_node or (lambda *_, **__: None)
_register(
    BlockedTensor,
    lambda blocked: ([blocked.data], (tuple(blocked.shape), blocked.block)),
    lambda leaves, context: BlockedTensor(next(iter(leaves)), *context),
    serialized_type_name="mkldnn_bn.BlockedTensor",
    flatten_with_keys_fn=lambda blocked: (
        [(_compat.pytree.GetAttrKey("data"), blocked.data)],
        (tuple(blocked.shape), blocked.block),
    ),
)


def _check_block(block: object) -> None:
    if type(block) is not int or block not in BLOCKS:
        raise ValueError(f"block must be 8 or 16, got {block!r}.")


def _check_rank(shape: Sequence[int]) -> None:
    if len(shape) < 2 or any(size < 0 for size in shape):
        raise ValueError(f"A blocked tensor must have a shape (N, C, ...), got {list(shape)}.")


def check_blocked(blocked: BlockedTensor) -> None:
    checks.tensor("BlockedTensor.data", blocked.data)
    _check_block(blocked.block)
    _check_rank(blocked.shape)
    batch, channels, *spatial = blocked.shape
    expected = (batch, -(-channels // blocked.block), *spatial, blocked.block)
    if blocked.data.layout != torch.strided or blocked.data.shape != expected:
        raise RuntimeError(
            f"BlockedTensor.data must be a dense tensor of shape {list(expected)} for shape "
            f"{list(blocked.shape)} and block {blocked.block}, got {list(blocked.data.shape)} "
            f"with layout {blocked.data.layout}."
        )
    checks.dtype(blocked.data.dtype)


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether the kernels can use `tensor`'s memory with no tracer or transform missing it."""
    is_plain = _compat.mode() == "eager" and type(tensor) in PLAIN_TYPES
    return is_plain and tensor.is_cpu and not _compat.is_legacy_batched(tensor)


def is_dense_cpu(value: Any) -> bool:
    """Whether it is a tensor, and no parameter or subclass, with strides into CPU memory."""
    return type(value) is Tensor and outline_of(value) is not None


def blocked_geometry(shape: Sequence[int], dtype: torch.dtype, block: int) -> Geometry:
    return Geometry.of(tuple(shape), dtype, block, torch.contiguous_format)


class MkldnnBnReorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, source: Geometry, target: Geometry) -> Tensor:
        ctx.source = source
        return _reorder(input, source, target)  # with gradients off

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        source: Geometry = ctx.source
        if source.block:
            return from_dense(gradient, source.block), None, None
        # Batched gradients support no other format.
        memory_format = source.memory_format if is_eager_cpu(gradient) else torch.contiguous_format
        return to_dense(BlockedTensor(gradient, source.shape), memory_format), None, None


def _reorder(input: Tensor, source: Geometry, target: Geometry) -> Tensor:
    result: Tensor
    if input.requires_grad and torch.is_grad_enabled():
        result = MkldnnBnReorder.apply(input, source, target)
    else:
        result = relayout(input, source, target)
    return result


def from_dense(input: Tensor, block: int) -> Tensor:
    """The `data` of a dense tensor's blocked form."""
    if not is_eager_cpu(input):
        return blocking.to_blocked(input, block)
    source = dense_geometry(input.shape, input.stride(), input.dtype)
    return _reorder(input, source, blocked_geometry(input.shape, input.dtype, block))


def to_blocked(input: Tensor | BlockedTensor, block: int | None = None) -> BlockedTensor:
    """Copies `input`, of shape (N, C, ...), into blocks of 8 or 16 channels. Differentiable.

    `block=None` picks the best for this CPU. A `BlockedTensor` that has the block asked for is
    returned as it is.

    Example:
        >>> mkldnn_bn.to_blocked(torch.randn(4, 20, 5, 5), 8).data.shape
        torch.Size([4, 3, 5, 5, 8])
    """
    if block is None:
        block = _native.best_block()
    _check_block(block)
    if isinstance(input, BlockedTensor) and input.block == block:
        check_blocked(input)
        return input
    dense = as_dense(input)
    _check_rank(dense.shape)
    checks.dtype(dense.dtype)
    return BlockedTensor(from_dense(dense, block), dense.shape, block)


def to_dense(
    input: Tensor | BlockedTensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """A blocked, `to_mkldnn()` or dense tensor as a dense one in that format. Differentiable.

    Example:
        >>> mkldnn_bn.to_dense(mkldnn_bn.to_blocked(torch.randn(4, 20, 5, 5))).shape
        torch.Size([4, 20, 5, 5])
    """
    if not isinstance(input, BlockedTensor):
        input = as_dense(input)
    if memory_format != torch.contiguous_format and _FORMAT_RANKS.get(memory_format) != input.dim():
        raise RuntimeError(
            "memory_format must be torch.contiguous_format, torch.channels_last (rank 4) or "
            f"torch.channels_last_3d (rank 5), got {memory_format!r} for rank {input.dim()}."
        )
    if not isinstance(input, BlockedTensor):
        return input.contiguous(memory_format=memory_format)
    check_blocked(input)
    if not is_eager_cpu(input.data):
        dense = blocking.to_dense(input.data, input.shape[1])
        if memory_format == torch.contiguous_format:
            return dense
        # By permuting, since vmap has no rule for other memory formats.
        return dense.movedim(1, -1).contiguous().movedim(-1, 1).clone()
    source = blocked_geometry(input.shape, input.dtype, input.block)
    target = Geometry.of(source.shape, input.dtype, 0, memory_format)
    return _reorder(input.data, source, target)


def check_kind(value: Any, name: str) -> None:
    """Raises unless `value` is a valid tensor of one of the three kinds."""
    if isinstance(value, BlockedTensor):
        return check_blocked(value)
    checks.tensor(name, value)
    if value.is_nested or value.layout not in (torch.strided, _compat.MKLDNN):
        raise NotImplementedError(
            f"{name} must be a dense, blocked or to_mkldnn() tensor, got layout {value.layout}"
            f"{' (nested)' if value.is_nested else ''}."
        )


def as_dense(input: Any, name: str = "input") -> Tensor:
    """Like `to_dense`, but a dense tensor keeps its strides."""
    if isinstance(input, BlockedTensor):
        return to_dense(input)
    check_kind(input, name)
    tensor: Tensor = input
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def like(model: Any, value: Any) -> Any:
    """`value`, which is dense or of `model`'s kind, in `model`'s kind."""
    if isinstance(model, BlockedTensor):
        return to_blocked(value, model.block)
    return value if value.layout == model.layout else value.contiguous().to_mkldnn()
