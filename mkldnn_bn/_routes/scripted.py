"""A layer's forward as TorchScript compiles it, in standard ops."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import _compat
from . import standard


class Scriptable(_compat.BatchNormBase):
    if TYPE_CHECKING:
        skip_nonfinite: bool
        _frozen: bool
        _parameter: float
        _activate: Any

    def _scripted(self, input: Tensor, residual: Tensor | None) -> Tensor:
        self._check_input_dim(input)
        training = self.training and not self._frozen
        self._check_scriptable(training)
        mean, var, weight, bias = self.running_mean, self.running_var, self.weight, self.bias
        if self._frozen:
            if weight is not None:
                weight = weight.detach()  # type: ignore[assignment]
            if bias is not None:
                bias = bias.detach()  # type: ignore[assignment]
        keep = self.track_running_stats or not training
        output = standard.batch_norm(
            input,
            weight=weight,
            bias=bias,
            running_mean=mean if keep else None,
            running_var=var if keep else None,
            counter=self.num_batches_tracked if training and keep else None,
            training=training or (mean is None and var is None),
            momentum=None if self.momentum is None else float(self.momentum),
            eps=float(self.eps),
            skip_nonfinite=self.skip_nonfinite,
        )
        if residual is not None:
            output = output + residual
        return self._activate(output, self._parameter)  # type: ignore[no-any-return]

    def _check_scriptable(self, training: bool) -> None:
        pass
