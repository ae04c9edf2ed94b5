"""Batch normalisation whose statistics are shared between processes."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from . import _routes
from ._core.call import Operands, Options
from .modules import Layer


# Not a subclass of nn.SyncBatchNorm, which DistributedDataParallel refuses on CPU.
class SyncBatchNorm(Layer):
    """In training, normalises with the statistics of the batches of every rank in a group.

    The arguments are those of `torch.nn.SyncBatchNorm`, plus `BatchNorm2d`'s. In eval mode, or
    without a process group, it is an ordinary layer and does not communicate.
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
    ) -> None:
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

    def _communicates(self) -> bool:
        return self.training and not self._frozen

    def _train(self, operands: Operands, options: Options) -> Any:
        if not (distributed.is_available() and distributed.is_initialized()):
            return _routes.run(operands, options)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._share)(operands, options)
        return self._share(operands, options)

    def _share(self, operands: Operands, options: Options) -> Any:
        group = distributed.group.WORLD if self.process_group is None else self.process_group
        ranks = distributed.get_world_size(group)
        if ranks < 0:
            raise ValueError("process_group must be a group that this rank belongs to.")
        return _routes.run(operands, options._replace(group=group) if ranks > 1 else options)
