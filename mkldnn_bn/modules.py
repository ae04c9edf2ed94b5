"""Drop-in replacements for torch's batch-norm layers."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import _compat, _routes
from ._core import activations
from ._core.call import Call
from ._routes import standard
from .layout import BlockedTensor

if TYPE_CHECKING:
    Input = TypeVar("Input", Tensor, BlockedTensor)
    Residual = Tensor | BlockedTensor | None
else:  # TorchScript reads the annotations, and knows only tensors
    Input = Tensor
    Residual = Tensor | None


class Fusion(NamedTuple):
    """What `convert` folded into a layer from the code that calls it."""

    activation: str
    residual: bool


class Layer(_compat.BatchNormBase):
    """What our layers add to torch's."""

    # The attributes that `convert` adds to a stock layer and `revert` takes away. A pickle from a
    # release that lacks one gets its default.
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "skip_nonfinite": False,
        "_activation": None,
        "_negative_slope": activations.DEFAULT_SLOPE,
        "_frozen": False,
        "_before_freeze": None,
        "_fusion": None,
        "_original_class": None,
    }
    __jit_unused_properties__: ClassVar[list[str]] = ["activation"]
    __jit_ignored_attributes__: ClassVar[list[str]] = [
        "_before_freeze",
        "_fusion",
        "_original_class",
    ]
    if TYPE_CHECKING:
        skip_nonfinite: bool
        _activation: str | None
        _negative_slope: float
        _frozen: bool
        _before_freeze: Any
        _fusion: Fusion | None
        _original_class: type[nn.Module] | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | nn.Module | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        self.__dict__.update(Layer.DEFAULTS)
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self._activation, self._negative_slope = activations.parse(activation)
        self.skip_nonfinite = bool(skip_nonfinite)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**Layer.DEFAULTS, **state})

    def __setattr__(self, name: str, value: Any) -> None:
        # Not a property setter: Module would first register an activation module as a child.
        if name == "activation":
            self._activation, self._negative_slope = activations.parse(value)
            self._fusion = None
        else:
            super().__setattr__(name, value)

    @property
    def activation(self) -> Any:
        """The name of the fused activation, or None.

        One that `convert` fused applies where the model called it before, not when the layer is
        called on its own.
        """
        return self._fusion.activation if self._fusion else self._activation

    def reset_running_stats(self) -> None:
        # swa_utils.update_bn resets every layer, and a frozen one would never fill them again.
        if not self._frozen:
            super().reset_running_stats()

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if self.activation is not None:
            parts.append(f"{'fused' if self._fusion else 'activation'}={self.activation!r}")
        if self._activation == "leaky_relu":
            parts.append(f"negative_slope={self._negative_slope}")
        if self.skip_nonfinite:
            parts.append("skip_nonfinite=True")
        if self._frozen:
            parts.append("frozen")
        return ", ".join(parts)

    def forward(self, input: Input, residual: Residual = None) -> Input:
        """`activation(batch_norm(input) + residual)`, of the same kind as `input`."""
        if not torch.jit.is_scripting():
            return self._run(input, residual, self._activation, self._negative_slope)  # type: ignore[no-any-return]
        return self._scripted(input, residual)  # type: ignore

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
            mean if keep else None,
            var if keep else None,
            self.num_batches_tracked if training and keep else None,
            weight,
            bias,
            training or (mean is None and var is None),
            None if self.momentum is None else float(self.momentum),
            float(self.eps),
            self.skip_nonfinite,
        )
        return activations.apply(output, residual, self._activation, self._negative_slope)

    def _check_scriptable(self, training: bool) -> None:
        pass

    def _run(self, input: Any, residual: Any, activation: str | None, negative_slope: float) -> Any:
        if not isinstance(input, (Tensor, BlockedTensor)):
            if isinstance(input, Proxy):
                return self._as_fx_leaf(input, residual)
            raise TypeError(
                f"input must be a Tensor or a BlockedTensor, got {type(input).__name__}."
            )
        self._check_input_dim(input)
        training = self.training
        weight, bias, mean, var, counter = _compat.layer_tensors(self)
        if self._frozen:
            training = False
            weight, bias = (None if p is None else p.detach() for p in (weight, bias))
        if not training:
            counter = None
        elif not self.track_running_stats:
            mean = var = counter = None
        call = Call(
            input,
            mean,
            var,
            weight,
            bias,
            training or (mean is None and var is None),
            self.momentum,
            self.eps,
            activation,
            negative_slope,
            residual,
            counter,
            self.skip_nonfinite,
            None,
            self,
        )
        return self._dispatch(call) if training else _routes.run(call)

    def _dispatch(self, call: Call) -> Any:
        """Runs a call in training mode."""
        return _routes.run(call)

    def _as_fx_leaf(self, input: Proxy, residual: Any) -> Any:
        tracer: Any = input.tracer
        args = (input,) if residual is None else (input, residual)
        path = tracer.path_of_module(self)
        if _compat.has_hooks(self):  # they are being traced, so the graph must not run them again
            layer = tracer.create_proxy("get_attr", path, (), {})
            return tracer.create_proxy("call_method", "forward", (layer, *args), {})
        return tracer.create_proxy("call_module", path, args, {})


class BatchNorm1d(Layer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on our kernels; see `BatchNorm2d` for the added arguments."""


class BatchNorm2d(Layer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on our kernels, with the same parameters, buffers and state dict.

    Args:
        activation: applied to the output, as in `batch_norm`.
        skip_nonfinite: a batch with inf or NaN leaves the running statistics and the batch counter
            as they were.
    """


class BatchNorm3d(Layer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on our kernels; see `BatchNorm2d` for the added arguments."""
