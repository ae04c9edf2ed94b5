"""A layer's forward as TorchScript compiles it, in standard ops."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional as F

from .. import _compat
from . import standard


class Scriptable(_compat.BatchNormBase):
    __constants__ = [*_compat.BatchNormBase.__constants__, "skip_nonfinite"]  # noqa: RUF012
    if TYPE_CHECKING:
        skip_nonfinite: bool
        _under_freeze: bool
        _parameter: float
        _ghost_batch_size: int | None
        _renorm: tuple[float, float] | None
        _activate: Any

    def _scripted(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None = None
    ) -> Tensor:
        self._check_input_dim(input)
        training = self.training and not self._under_freeze
        self._check_scriptable(training)
        unusual = self._ghost_batch_size is not None or self._renorm is not None
        if mask is not None or (training and unusual):
            raise NotImplementedError(
                "A scripted layer takes no mask, and cannot train with ghost_batch_size or renorm. "
                "Use torch.compile or torch.export."
            )
        weight, bias = self.weight, self.bias
        if self._under_freeze:
            if weight is not None:
                weight = weight.detach()  # type: ignore[assignment]
            if bias is not None:
                bias = bias.detach()  # type: ignore[assignment]
        keep = self.track_running_stats or not training
        mean = self.running_mean if keep else None
        var = self.running_var if keep else None
        counter = self.num_batches_tracked if training and keep else None
        batch_statistics = training or (mean is None and var is None)
        # These are constants, so one branch is compiled. The first writes the running statistics
        # in the graph, and torch.jit.freeze then takes them for variables, and folds nothing.
        if self.skip_nonfinite or self.momentum is None:
            output = standard.batch_norm(
                input,
                weight=weight,
                bias=bias,
                running_mean=mean,
                running_var=var,
                counter=counter,
                training=batch_statistics,
                momentum=None if self.momentum is None else float(self.momentum),
                eps=float(self.eps),
                skip_nonfinite=self.skip_nonfinite,
            )
        else:
            momentum, eps = float(self.momentum), float(self.eps)
            output = F.batch_norm(input, mean, var, weight, bias, batch_statistics, momentum, eps)
            if counter is not None:
                counter.add_(1)
        if residual is not None:
            output = output + residual
        return self._activate(output, self._parameter)  # type: ignore[no-any-return]

    def _check_scriptable(self, training: bool) -> None:
        pass
