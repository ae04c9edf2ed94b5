"""Drop-in replacements for torch's batch-norm layers."""

import sys
from collections.abc import Iterator
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import _compat, _norm
from ._core import activations, checks, freezing
from ._core.activations import Activation
from ._core.call import NO_MOMENTS, OF_BATCH, Operands, Options, Reduction
from ._norm import fx
from ._norm.scripted import Scriptable
from .layout import BlockedTensor

if TYPE_CHECKING:
    Input = TypeVar("Input", Tensor, BlockedTensor)
    Residual = Tensor | BlockedTensor | None
else:  # TorchScript reads the annotations, and knows only tensors
    Input = Tensor
    Residual = Tensor | None


class FusionSettings(NamedTuple):
    """What `convert` leaves on a layer that its callers may fuse."""

    activation: str | None  # unused, but pickles give the fields by position
    save_memory: bool = False
    disabled: tuple[str, ...] = ()  # "winograd" in a pickle that predates `winograd.Refusal`


class Fusion(NamedTuple):
    """The same in a pickle from release 0.2, which names this class."""

    activation: str | None
    residual: bool
    convolved: bool = False
    save_memory: bool = False
    rearranged: bool = False


class Norm:
    """A normalisation layer, as fusion sees it."""

    if TYPE_CHECKING:
        _fusion: FusionSettings | Fusion | None

    def _call(self, input: Any) -> tuple[Operands, Options]:
        """What `forward(input)` computes, with the layer's state as it is now."""
        raise NotImplementedError

    _run = staticmethod(_norm.run)

    def _normalize(self, input: Any) -> Any:
        return self._run(*self._call(input))

    def _accepts(self, input: Any) -> bool:
        """Whether `_call` takes this input."""
        return True

    def _keeps_input(self, operands: Operands) -> bool:
        """Whether the class that it stands in for saves its input for this call's backward."""
        return _norm.eager.is_differentiated(operands)

    def _followers(self) -> tuple[nn.Module, ...]:
        return ()

    def _wanted_moments(self) -> int:
        """Those of its input that a call would use."""
        return NO_MOMENTS

    def _communicates(self) -> bool:
        """Whether a call may wait for other ranks, and so must keep its place in the order."""
        return False


class Fusable(Norm, nn.Module):
    """One that is a module of ours."""

    def _has_own_forward(self) -> bool:
        """Whether `forward` is `_normalize` and then the followers."""
        return type(self).forward is Layer.forward


class Layer(Fusable, Scriptable, freezing.Freezable):
    """What our layers add to torch's."""

    # The attributes that `convert` adds to a stock layer and `revert` takes away. A pickle from a
    # release that lacks one gets its default.
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "skip_nonfinite": False,
        "_activation": None,
        "_parameter": 0.0,
        "_activate": activations.Identity.apply,  # for TorchScript
        "_under_freeze": False,
        "_before_freeze": None,
        "_fusion": None,
        "_original_class": None,
        "_ghost_batch_size": None,
        "_ghost_from_convert": False,
        "_renorm": None,
    }
    __jit_unused_properties__: ClassVar[list[str]] = ["activation", "ghost_batch_size", "renorm"]
    __jit_ignored_attributes__: ClassVar[list[str]] = [
        "_before_freeze",
        "_fusion",
        "_original_class",
    ]
    if TYPE_CHECKING:
        _activation: str | None
        _ghost_from_convert: bool
        _before_freeze: Any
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
        ghost_batch_size: int | None = None,
        renorm: tuple[float, float] | None = None,
    ) -> None:
        self.__dict__.update(Layer.DEFAULTS)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.bias = None  # type: ignore[assignment]
        self._set_activation(activations.parse(activation))
        self.skip_nonfinite = bool(skip_nonfinite)
        self.ghost_batch_size, self.renorm = ghost_batch_size, renorm

    def _set_activation(self, activation: Activation) -> None:
        self._activation, self._parameter = (
            activations.public_name(activation),
            activation.parameter,
        )
        self._activate = activations.KINDS[activation.name].apply

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:  # before 2.12, torch takes a bias for granted
                nn.init.constant_(parameter, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_activate"]  # so that a pickle names no private function
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        was_frozen = "_under_freeze" not in state and state.pop("_frozen", False)  # up to 0.2.0
        state = {**Layer.DEFAULTS, "_under_freeze": was_frozen, **state}
        parameter = state.pop("_negative_slope", state["_parameter"])  # its name in release 0.1
        super().__setstate__(state)
        self._set_activation(Activation(self._activation or activations.NONE.name, parameter))

    def __setattr__(self, name: str, value: Any) -> None:
        # Not a property setter: Module would first register an activation module as a child.
        if name == "activation":
            self._set_activation(activations.parse(value))
            self._fusion = None
        else:
            super().__setattr__(name, value)

    @property
    def activation(self) -> Any:
        """The name of the activation that the layer applies itself, or None."""
        return self._activation

    @property
    def ghost_batch_size(self) -> int | None:
        return self._ghost_batch_size

    @ghost_batch_size.setter
    def ghost_batch_size(self, value: int | None) -> None:
        size = checks.ghost_batch_size(value)
        self._check_options(size, self._renorm)
        self._ghost_batch_size, self._ghost_from_convert = size, False

    @property
    def renorm(self) -> tuple[float, float] | None:
        return self._renorm

    @renorm.setter
    def renorm(self, value: tuple[float, float] | None) -> None:
        limits = checks.renorm(value)
        self._check_options(self._ghost_batch_size, limits)
        self._renorm = limits

    def _check_options(self, ghost_batch_size: int | None, renorm: object) -> None:
        if renorm and ghost_batch_size:
            raise checks.cannot_combine("renorm", "ghost_batch_size")
        if renorm and not self.track_running_stats:
            raise checks.cannot_combine("renorm", "track_running_stats=False")

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """`nn.SyncBatchNorm.convert_sync_batchnorm` puts a stock layer in the place of ours, and
        this is the only call by which we can tell."""
        options = ("activation", "ghost_batch_size", "renorm", "frozen", "skip_nonfinite")
        values = (self._activation, self._ghost_batch_size, self._renorm, self._under_freeze)
        if lost := list(compress(options, (*values, self.skip_nonfinite))):  # noqa: SIM102
            if sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
                raise ValueError(
                    f"convert_sync_batchnorm would drop this layer's {' and '.join(lost)} setting, "
                    "which torch's SyncBatchNorm lacks. Use mkldnn_bn.convert(model, sync=True), "
                    "or first remove the setting and call mkldnn_bn.revert(model)."
                )
        return super().named_children()

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if self._activation is not None:
            parts.append(f"activation={self._activation!r}")
        if self._activation and (name := activations.KINDS[self._activation].parameter):
            parts.append(f"{name}={self._parameter}")
        if self.skip_nonfinite:
            parts.append("skip_nonfinite=True")
        for option in ("ghost_batch_size", "renorm"):
            if value := getattr(self, option):
                parts.append(f"{option}={value}")
        if self._under_freeze:
            parts.append("frozen")
        return ", ".join(parts)

    # TorchScript has no arguments that go by keyword only.
    def forward(self, input: Input, residual: Residual = None, mask: Tensor | None = None) -> Input:
        """`activation(batch_norm(input) + residual)`, of the same kind as `input`.

        See `batch_norm` for `mask`.
        """
        if not torch.jit.is_scripting():
            return self._normalize(input, residual, mask)  # type: ignore[no-any-return]
        return self._scripted(input, residual, mask)  # type: ignore

    def _normalize(self, input: Any, residual: Any = None, mask: Any = None) -> Any:
        if not isinstance(input, (Tensor, BlockedTensor)):
            if isinstance(input, Proxy):
                return fx.call_layer(self, input, residual, mask)
            raise TypeError(
                f"input must be a Tensor or a BlockedTensor, got {type(input).__name__}."
            )
        return self._run(*self._call(input, residual, mask))

    def _call(self, input: Any, residual: Any = None, mask: Any = None) -> tuple[Operands, Options]:
        self._check_input_dim(input)
        name = self._activation
        activation = activations.NONE if name is None else Activation(name, self._parameter)
        weight, bias, mean, var, counter = _compat.layer_tensors(self)
        training = self.training and not self._under_freeze
        if not training:
            counter = None
        elif not self.track_running_stats:
            mean = var = counter = None
        operands = Operands(input, weight, bias, residual, mean, var, counter, None, mask)
        batch_statistics = training or (mean is None and var is None)
        options = Options(
            batch_statistics, self.momentum, self.eps, activation, self.skip_nonfinite, None, self
        )
        size = self._ghost_batch_size
        if training and self._renorm is not None:
            options = options._replace(renorm=self._renorm)
        elif training and size is not None and (mask is not None or input.shape[0] >= 2 * size):
            options = options._replace(reduction=Reduction(size))
        return freezing.fixed(operands) if self._under_freeze else operands, options

    def _wanted_moments(self) -> int:
        whole = self.training and not self._under_freeze and self._ghost_batch_size is None
        return OF_BATCH if whole else NO_MOMENTS


class _OwnActivation:
    """Absent unless the layer applies an activation itself, as one from an old pickle may."""

    def __get__(self, layer: Layer | None, cls: type | None = None) -> Any:
        if layer is None:
            return self
        if layer._activation is None:
            raise AttributeError("activation")  # so that `Module` looks among the children
        return layer._activation


class StandIn(Layer):
    """A layer that `convert` made. Containers probe their layers for an `activation`, so like the
    stock layer it has none, and one that a user sets is an ordinary attribute."""

    activation = _OwnActivation()

    def __setattr__(self, name: str, value: Any) -> None:
        super(Layer, self).__setattr__(name, value)


class BatchNorm1d(Layer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on our kernels; see `BatchNorm2d` for the added arguments.

    Example:
        >>> y = mkldnn_bn.BatchNorm1d(3)(torch.randn(8, 3))
    """


class BatchNorm2d(Layer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on our kernels, with the same parameters, buffers and state dict.

    Args:
        activation: applied to the output, as in `batch_norm`.
        skip_nonfinite: a batch with inf or NaN leaves the running statistics and the batch counter
            as they were.
        ghost_batch_size: in training, each run of this many samples is normalised on its own.
        renorm: `(r_max, d_max)`, the limits of batch renormalisation.

    Example:
        >>> layer = mkldnn_bn.BatchNorm2d(3, activation="relu")
        >>> x = torch.randn(8, 3, 4, 4)
        >>> y = layer(x, residual=x)
    """


class BatchNorm3d(Layer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on our kernels; see `BatchNorm2d` for the added arguments.

    Example:
        >>> y = mkldnn_bn.BatchNorm3d(3)(torch.randn(8, 3, 4, 4, 4))
    """
