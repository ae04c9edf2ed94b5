"""`compare`: will this package help a model?"""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import process
from .._core import checks
from .._stages import winograd
from ..conversion import explaining, hazards, trial
from ..modules import Layer
from . import blame, harness, timing
from .comparison import NOT_FINITE, Comparison, Row
from .variants import CHANNELS_LAST, Recipe, Results, Variant

_MIN_ROUNDS, _MAX_ROUNDS = 3, 200
# A variant disagrees if it differs by this much, and by more than rounding can account for.
_AGREEMENT = 1e-3
_ROUNDINGS = 30
_PROBE_SECONDS = 120


def compare(
    model: nn.Module, *inputs: Any, seconds: float = 60, **keyword_inputs: Any
) -> Comparison:
    """Times forward + backward on copies of a model: stock, and with each thing that we offer.

    It follows autocast and the model's mode, and takes about `seconds`, or less for a small model.
    With the keyword `loss_of`, a function from the model's output to the loss, each step starts its
    backward pass from that. If `forward` has a parameter of that name, it gets the keyword instead.
    The model, its gradients, the random state and `enable`'s state are left as they were.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> report = mkldnn_bn.compare(model, torch.randn(8, 3, 32, 32), seconds=1)
        >>> [row.name for row in report][:3]
        ['stock', 'enable()', '+ convert']
    """
    trial.check_can_be_undone(model)
    if not 0 <= checks.number("seconds", seconds) < math.inf:
        raise ValueError(f"seconds must be a time of 0 or more, got {seconds}.")
    deadline, loss_of = time.perf_counter() + seconds, None
    if callable(keyword_inputs.get("loss_of")) and not _takes(model, "loss_of"):
        loss_of = keyword_inputs.pop("loss_of")
        if type(loss_of).__module__ == nn.MSELoss.__module__:
            raise TypeError(
                f"loss_of gets only the model's output, got a {type(loss_of).__name__}, which "
                "needs a target too. Write loss_of=lambda output: criterion(output, target)."
            )
    with ExitStack() as stack:
        stack.enter_context(process.switch(process.is_enabled()))
        stack.enter_context(torch.inference_mode(False))
        # A copy may still reach the original, through a closure.
        stack.enter_context(trial.undone(model))
        layers = sum(map(explaining.normalises, model.modules()))
        race = _Race(model, (inputs, keyword_inputs), loss_of)
        race.enter_all()
        race.time(deadline)
        rows = race.rows
        del race  # before the arena is given back
    return Comparison(harness.environment(), rows, layers)


def _takes(model: nn.Module, name: str) -> bool:
    try:
        return name in inspect.signature(model.forward).parameters
    except ValueError:  # as for TorchScript
        return False


def _other_layout(model: nn.Module, inputs: Any) -> tuple[str, torch.memory_format] | None:
    """The one that the model is not in, with its name, if it takes images or volumes."""
    tensors = [each for each in trial.tensors_in(inputs) if each.layout == torch.strided]
    weights = list(model.parameters())
    ranks = {x.dim() for x in tensors} & {x.dim() for x in weights} & CHANNELS_LAST.keys()
    if not ranks:
        return None
    last = CHANNELS_LAST[rank := max(ranks)]
    images = [each for each in (*tensors, *weights) if each.dim() == rank]
    if all(each.is_contiguous(memory_format=last) for each in images) and not all(
        each.is_contiguous() for each in images
    ):
        return "NCHW", torch.contiguous_format
    return "channels-last", last


@contextmanager
def _blamed(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the model's code may raise anything
        first_line = str(error).strip().partition("\n")[0]
        row.problem = f"it failed with {type(error).__name__}: {first_line}"


def _common_settings(model: nn.Module, inputs: tuple[Any, Any]) -> dict[str, Any]:
    """The fields that every recipe needs to compute what the model does."""
    ours = [layer for layer in model.modules() if isinstance(layer, Layer)]
    keeps = any(layer._activation or layer.ghost_batch_size or layer.renorm for layer in ours)
    keeps = keeps or (bool(ours) and _passes_our_arguments(model, inputs))
    ghost = next((layer.ghost_batch_size for layer in ours if layer._ghost_from_convert), None)
    attributes = (each for module in model.modules() for each in vars(module).values())
    refuses = any(type(each) is winograd.Refusal for each in attributes)
    return {"keeps_layers": keeps, "ghost": ghost, "winograd": not refuses}


def _passes_our_arguments(model: nn.Module, inputs: tuple[Any, Any]) -> bool:
    """Whether it calls a layer with a mask or a residual, which torch's would refuse."""
    try:
        stock = Variant(Recipe("stock"), model, inputs).model
        with trial.alone(stock, inputs) as (args, kwargs), torch.enable_grad():
            stock(*args, **kwargs)
    except Exception as error:  # stock's row will show any other
        return isinstance(error, TypeError)
    return False


class _Race:
    def __init__(self, model: nn.Module, inputs: tuple[Any, Any], loss_of: Any) -> None:
        self._model, self._inputs = model, inputs
        self._common = {**_common_settings(model, inputs), "loss_of": loss_of}
        self.rows: list[Row] = []
        self._running: dict[str, Variant] = {}
        self._expected: Results | None = None
        self._exact: Results | None = None
        self._limits = [_AGREEMENT] * 2
        self._is_random = False

    def _variant(self, recipe: Recipe) -> Variant:
        process.switch(recipe.enabled, keep_idle=True)
        return Variant(recipe._replace(**self._common), self._model, self._inputs)

    def enter_all(self) -> None:
        if not self._enter(Recipe("stock")):
            return
        disturbed = self._variant(Recipe("stock"))
        disturbed.disturb()
        assert self._expected is not None
        if not self._expected.are_finite():
            self.rows[0].note = NOT_FINITE
        noise = disturbed.results().differences(self._expected)
        self._limits = [max(_AGREEMENT, _ROUNDINGS * each) for each in noise]
        with trial.same_random_state():
            before = torch.get_rng_state()
            disturbed.step()
            self._is_random = not torch.equal(before, torch.get_rng_state())
        del disturbed

        self._enter(Recipe("enable()", enabled=True))
        recipe = Recipe("+ convert", enabled=True, converted=True)
        self._enter(recipe)
        if (other := _other_layout(self._model, self._inputs)) is None:
            self._enter(recipe._replace(name="+ save_memory", save_memory=True))
            return
        name, layout = other
        rearranged = recipe._replace(name=f"+ {name}", memory_format=layout)
        hazard = layout != torch.contiguous_format and hazards.channels_last_hazard(self._model)
        if hazard:
            self.rows.append(Row(rearranged.name, problem=f"it was not tried: {hazard}"))
        elif self._enter(rearranged):
            recipe = rearranged
        self._enter(recipe._replace(name="+ save_memory", save_memory=True))
        if not hazard:
            self._enter(Recipe(f"stock, {name}", memory_format=layout))
            self._enter(Recipe(f"enable(), {name}", enabled=True, memory_format=layout))

    def _enter(self, recipe: Recipe) -> bool:
        """Adds a row. Returns whether the variant runs, and agrees with stock."""
        from . import probe  # `run` must not import modules that torch has not

        timing.show(f"checking {recipe.name}")
        self.rows.append(row := Row(recipe.name, recipe._replace(**self._common).lines()))
        with _blamed(row), trial.same_random_state():
            variant = self._variant(recipe)
            if crash := probe.crash_of(variant.step, _PROBE_SECONDS):
                row.problem = f"it crashed with {crash}, in a process of its own; do not use it"
                return False
            results = variant.results()
            if any(parameter.grad is not None for parameter in self._model.parameters()):
                raise ValueError("a copy of the model calls the original, through a closure")
            self._expected = self._expected or results
            differences = results.differences(self._expected)
            reordered = recipe.memory_format is not None and self._is_random
            if not self._agree(differences) and reordered:
                # Dropout draws its numbers in the order of memory.
                stock = self._variant(Recipe("stock", memory_format=recipe.memory_format))
                differences = min(differences, results.differences(stock.results()))
            row.output_difference, row.gradient_difference = differences
            if not self._agree(differences):
                self._settle(row, results)
            if row.problem:
                self._name_a_layer(row, variant)
            process.switch(recipe.enabled, keep_idle=True)
            row.peak_bytes = variant.peak_bytes()
            self._running[row.name] = variant
        return not row.problem

    def _settle(self, row: Row, results: Results) -> None:
        """Stock may be the one that is wrong."""
        row.problem = "it disagrees with stock by more than rounding explains; do not use it"
        assert self._expected is not None
        with suppress(Exception), torch.autocast("cpu", enabled=False):  # the model may refuse
            self._exact = self._exact or self._variant(Recipe("float64", exact=True)).results()
            ours, theirs = (each.differences(self._exact) for each in (results, self._expected))
            if self._agree(ours):
                row.problem = ""
                row.note = (
                    f"it differs from stock, but is within {max(ours):.0e} of float64, where stock "
                    f"is off by {max(theirs):.0e}"
                )

    def _name_a_layer(self, row: Row, variant: Variant) -> None:
        layout = variant.recipe.memory_format if self._is_random else None
        with suppress(Exception):  # TorchScript, for one, takes no hooks
            stock = self._variant(Recipe("stock", memory_format=layout))
            if name := blame.first_layer(variant, stock, self._agree):
                kind = type(stock.model.get_submodule(name)).__name__
                row.problem += f". The first layer that differs is {name!r}, a {kind}"

    def _agree(self, differences: tuple[float, float]) -> bool:
        return all(each <= limit for each, limit in zip(differences, self._limits, strict=True))

    def _step(self, row: Row) -> None:
        """A variant that fails leaves the race."""
        if variant := self._running.pop(row.name, None):
            with _blamed(row):
                variant.step()
                self._running[row.name] = variant

    def time(self, deadline: float) -> None:
        shown = 0.0
        enabled = {name: variant.recipe.enabled for name, variant in self._running.items()}

        def prepare(name: str) -> None:
            nonlocal shown
            process.switch(enabled[name], keep_idle=True)
            if (now := time.perf_counter()) > shown + 5:
                timing.show(f"timing, at most about {max(deadline - now, 1):.0f} s more")
                shown = now

        rows = {row.name: row for row in self.rows if row.name in self._running}
        steps = {name: partial(self._step, row) for name, row in rows.items()}
        if steps:
            seconds = deadline - time.perf_counter()
            times = timing.interleave(
                steps, seconds, _MIN_ROUNDS, 1, prepare=prepare, max_rounds=_MAX_ROUNDS
            )
            for name in self._running if "stock" in self._running else ():
                rows[name].timing = times[name]
        timing.show(None)
