"""Batch normalisation whose statistics are shared between processes."""

import copy
from typing import Any

import torch
from torch import Tensor, distributed, nn

from . import _norm
from ._core import checks
from ._core.call import Operands, Options
from .modules import Layer

_UNKNOWN = "a group that the compiler must not look at"


# Not a subclass of nn.SyncBatchNorm, which DistributedDataParallel refuses on CPU.
class SyncBatchNorm(Layer):
    """In training, normalises with the statistics of the batches of every rank in a group.

    The arguments are those of `torch.nn.SyncBatchNorm`, plus `BatchNorm2d`'s. In eval mode, or
    without a process group, it is an ordinary layer and does not communicate.

    Example:
        >>> y = mkldnn_bn.SyncBatchNorm(3)(torch.randn(8, 3, 4, 4))
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | nn.Module | None = None,
        skip_nonfinite: bool = False,
        ghost_batch_size: int | None = None,
        renorm: tuple[float, float] | None = None,
    ) -> None:
        self._check_options(ghost_batch_size, renorm)
        common = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*common, bias=bias, activation=activation, skip_nonfinite=skip_nonfinite)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _check_scriptable(self, training: bool) -> None:
        if training:
            raise NotImplementedError(
                "A scripted SyncBatchNorm cannot share statistics. Call eval(), or train the "
                "model without scripting it."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self.process_group)] = self.process_group  # which cannot be copied
        result = memo[id(self)] = object.__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result

    def _communicates(self) -> bool:
        return self.training and not self._under_freeze

    def _check_options(self, ghost_batch_size: int | None, renorm: object) -> None:
        if ghost_batch_size or renorm:
            name = "renorm" if renorm else "ghost_batch_size"
            raise checks.cannot_combine(name, "statistics that are shared between processes")

    def _call(self, input: Any, residual: Any = None, mask: Any = None) -> tuple[Operands, Options]:
        operands, options = super()._call(input, residual, mask)
        if not (
            self._communicates() and distributed.is_available() and distributed.is_initialized()
        ):
            return operands, options
        if torch.compiler.is_compiling():
            return operands, options._replace(group=_UNKNOWN)
        return operands, options._replace(group=self._group())

    def _group(self) -> Any:
        """None if there is no other rank in it."""
        group = distributed.group.WORLD if self.process_group is None else self.process_group
        ranks = distributed.get_world_size(group)
        if ranks < 0:
            raise ValueError("process_group must be a group that this rank belongs to.")
        return group if ranks > 1 else None

    def _run(self, operands: Operands, options: Options) -> Any:
        if options.group is _UNKNOWN:
            return torch.compiler.disable(self._run_uncompiled)(operands, options)
        return _norm.run(operands, options)

    def _run_uncompiled(self, operands: Operands, options: Options) -> Any:
        return _norm.run(operands, options._replace(group=self._group(), mode=None))


# A layer that `convert` synchronises stays an instance of its class. Pickles name these.
class SyncBatchNorm1d(SyncBatchNorm, nn.BatchNorm1d):
    pass


class SyncBatchNorm2d(SyncBatchNorm, nn.BatchNorm2d):
    pass


class SyncBatchNorm3d(SyncBatchNorm, nn.BatchNorm3d):
    pass
