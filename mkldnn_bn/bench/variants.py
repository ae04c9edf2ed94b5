"""The copies of a user's model that `compare` times, and one training step of each."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat, process
from .._compat import profiling
from .._stages import winograd
from ..conversion import convert, fusion, revert, trial
from ..modules import Layer
from . import stock

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Recipe(NamedTuple):
    name: str
    enabled: bool = False
    converted: bool = False
    memory_format: torch.memory_format | None = None
    save_memory: bool = False
    exact: bool = False  # in float64, and in the layout that torch gets right most often
    keeps_layers: bool = False  # of ours, because torch's lack an option that they use
    ghost: int | None = None  # the size that `convert` was given
    winograd: bool = True  # as `convert` was given
    loss_of: Callable[[Any], Tensor] | None = None

    def lines(self) -> list[str]:
        """What a user writes to have it."""
        options = ", save_memory=True" * self.save_memory
        options += f", ghost_batch_size={self.ghost}" * bool(self.ghost)
        options += ", winograd=False" * (not self.winograd)
        refusal = "winograd=False" * (not (self.winograd or self.converted))
        lines = [f"mkldnn_bn.enable({refusal})"] * self.enabled
        if self.memory_format is not None:
            lines.append(f"model.to(memory_format={self.memory_format})  # and each image batch")
        return lines + [f"mkldnn_bn.convert(model{options})"] * self.converted


def _independent_copy(model: nn.Module) -> nn.Module:
    # Pruning and `weight_norm` leave a computed weight behind, which deepcopy refuses.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = [each for each in attributes if isinstance(each, Tensor) and not each.is_leaf]
    result = copy.deepcopy(model, {id(each): each.detach().clone() for each in computed})
    for parameter in result.parameters():
        if not parameter.is_leaf:  # TorchScript's copies lead back to the originals
            parameter.detach_().requires_grad_()
    return result


def _exact(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    wide = x.detach().to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    return wide.requires_grad_(x.requires_grad)


class Results(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]

    def are_finite(self) -> bool:
        """An output may mask some of its values with infinities."""
        outputs = (
            each.isnan().any() or each.isinf().all() for each in self.outputs if each.numel()
        )
        return not any(outputs) and all(each.isfinite().all() for each in self.gradients)

    def differences(self, expected: Results) -> tuple[float, float]:
        """Root-mean-square, and relative: a few values always fall on either side of a kink."""
        return difference(self.outputs, expected.outputs), difference(
            self.gradients, expected.gradients
        )


def difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return math.inf
    error = size = 0.0
    for a, b in zip(actual, expected, strict=True):
        alike = (a == b) | (a.isnan() & b.isnan())  # masks hold infinities
        error += float(torch.where(alike, 0, a.double() - b.double()).square().sum())
        size += float(b.double().nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(error / max(size, 1e-300)) if math.isfinite(error) else math.inf


class Variant:
    def __init__(self, recipe: Recipe, model: nn.Module, inputs: tuple[Any, Any]) -> None:
        self.recipe = recipe
        self.model = _independent_copy(model)
        if not recipe.keeps_layers:
            revert(self.model)
        elif not recipe.converted:
            fusion.unfuse(self.model)
            for layer in self.model.modules():
                if isinstance(layer, Layer):
                    stock.use_stock_ops(layer)
        self._inputs = inputs
        if (memory_format := recipe.memory_format) is not None:
            self.model.to(memory_format=memory_format)  # type: ignore[call-overload]
            planar = memory_format == torch.contiguous_format

            def rearranged(x: Tensor) -> Tensor:
                fits = (
                    x.dim() in CHANNELS_LAST
                    if planar
                    else CHANNELS_LAST.get(x.dim()) == memory_format
                )
                return (
                    x.detach()
                    .contiguous(memory_format=memory_format)
                    .requires_grad_(x.requires_grad)
                    if fits
                    else x
                )

            self._inputs = _compat.pytree.tree_map_only(Tensor, rearranged, inputs)
        if recipe.exact:
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                tensor.data = _exact(tensor)
            self._inputs = _compat.pytree.tree_map_only(Tensor, _exact, inputs)
        if recipe.converted:
            convert(self.model, save_memory=recipe.save_memory, ghost_batch_size=recipe.ghost)
        winograd.allow_for(self.model, recipe.winograd)
        trial.isolate(self.model)
        self._weights: dict[Any, Tensor] = {}

    def _weight(self, output: Tensor) -> Tensor:
        """The output's gradient: the same in every variant, and with no sum that cancels."""
        key = (output.shape, output.stride(), output.dtype)
        if key not in self._weights:
            values = torch.randn(
                output.shape, generator=torch.Generator().manual_seed(0), device="cpu"
            )
            self._weights[key] = torch.empty_like(output).copy_(values)
        return self._weights[key]

    def step(self) -> list[Tensor]:
        """Forward and backward, with `enable()` as the caller set it. Returns the outputs."""
        self.model.zero_grad()
        torch.clear_autocast_cache()  # as a new `with` block would, and so must count
        with torch.enable_grad(), trial.lent(self._inputs) as (args, kwargs):
            result, loss_of = self.model(*args, **kwargs), self.recipe.loss_of
            outputs = [x for x in trial.tensors_in(result) if x.is_floating_point()]
            if loss_of is not None:
                loss = loss_of(result)
                with torch.autocast("cpu", enabled=False):
                    loss.backward()
                return [*outputs, loss]
            if differentiable := [x for x in outputs if x.requires_grad]:
                with torch.autocast("cpu", enabled=False):
                    torch.autograd.backward(differentiable, list(map(self._weight, differentiable)))
        return outputs

    def results(self) -> Results:
        """Those of a step from the caller's random state."""
        process.switch(self.recipe.enabled, keep_idle=True)
        with trial.same_random_state():
            outputs = [output.detach() for output in self.step()]
        if not outputs:
            raise ValueError("its output holds no floating-point tensor to compare")
        # A second derivative that is zero may be None in one variant only.
        trained = [p for p in self.model.parameters() if p.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        return Results(outputs, gradients)

    def disturb(self) -> None:
        """Changes each parameter by about one rounding, which shows how far rounding can carry."""
        generator = torch.Generator().manual_seed(0)
        for parameter in self.model.parameters():
            if parameter.is_floating_point():
                cast = torch.is_autocast_enabled("cpu")
                eps = torch.finfo(torch.get_autocast_dtype("cpu") if cast else parameter.dtype).eps
                noise = torch.randn(parameter.shape, generator=generator, device="cpu")
                parameter.data += parameter.data * (noise * eps).to(parameter)

    def peak_bytes(self) -> int:
        """The most that the tensors made in one step hold at once."""
        if _compat.profiler._is_profiler_enabled:  # a second one would end the caller's
            return 0
        self.model.zero_grad()
        torch.clear_autocast_cache()  # or the profiler warns as it sees those tensors freed
        with profiling.profile(profile_memory=True) as profile:
            self.step()
            self.model.zero_grad()
            torch.clear_autocast_cache()
        peak = held = 0
        for change in _compat.memory_changes(profile):
            held += change
            peak = max(peak, held)
        return peak
