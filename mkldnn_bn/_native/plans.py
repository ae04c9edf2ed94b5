"""Plans: one per signature, cached. A native plan takes only tensors that lie as it expects, and
the functions here bring any others into that form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import activations, checks, settings
from .._core.call import BATCH, Gradients, Needs, Operands, Options, Reduction, Saved
from .geometry import Geometry, dtype_name, vector_spec
from .library import _C
from .memory import OpaqueResults, conform, conform_vector

NormState = _C.NormState
Graph = _C.Graph
Run = _C.Run
add_norm = _C.add_norm
# Gives a new state the batch's statistics, from the input as the plan reads it.
Measure = Callable[[NormState, Tensor], None] | None


class Signature(NamedTuple):
    geometry: Geometry
    vector_dtype: torch.dtype
    source: str  # of the statistics: "batch", "running" or "shared"
    eps: float
    activation: activations.Activation
    engine: str
    reduction: Reduction = BATCH
    masked: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    signature: Signature
    native: _C.Plan
    relu_bits_bytes: int

    def ran_forward(
        self,
        state: NormState,
        operands: Operands,
        output: Tensor,
        layer: object,
        branch: Any = None,
        run: Run | None = None,
    ) -> None:
        """Tells whoever is watching. With `branch`, the residual is that prepared call's input."""
        if settings.current.records is not None:
            own = None if layer is settings.STOCK else layer
            self.record("forward", state, operands.residual is not None, own)
        if (verifier := settings.current.verifier) is not None:
            if run is not None:
                run.flush()
            verifier.norm_forward(self, state, operands, output, layer, branch)

    def record(
        self, direction: str, state: NormState, residual: bool, layer: object = None
    ) -> None:
        if (records := settings.current.records) is not None:
            s = self.signature
            place = (direction, state.engine, s.geometry.layout, s.geometry.shape)
            name, kind = (
                activations.public_name(s.activation),
                settings.kind_of(s.reduction, s.masked),
            )
            records.append(settings.Record(*place, name, residual, layer, kind))


@lru_cache(maxsize=1024)
def plan_of(signature: Signature) -> Plan:
    geometry = signature.geometry
    problem = _C.Problem(
        geometry.native,
        vector_dtype=dtype_name(signature.vector_dtype),
        activation=signature.activation.name,
        parameter=signature.activation.parameter,
        source=signature.source,
        eps=signature.eps,
        reduction=(*signature.reduction, signature.masked),
    )
    native = _C.Plan(
        problem,
        engine=signature.engine,
        data=geometry.spec,
        vector=vector_spec(geometry.shape[1], signature.vector_dtype),
        relu_bits=vector_spec(problem.relu_bits_bytes(), torch.uint8),
    )
    return Plan(signature, native, problem.relu_bits_bytes())


@lru_cache(maxsize=1024)
def with_activation(plan: Plan, activation: activations.Activation) -> Plan:
    return plan_of(plan.signature._replace(activation=activation))


def plan_for(operands: Operands, options: Options, geometry: Geometry, engine: str) -> Plan:
    """The plan for a checked call."""
    vectors = (operands.weight, operands.bias, operands.running_mean)
    dtype = next((vector.dtype for vector in vectors if vector is not None), geometry.dtype)
    source = "shared" if options.group is not None else "batch" if options.training else "running"
    rest = (engine, options.reduction, operands.mask is not None)
    return plan_of(Signature(geometry, dtype, source, options.eps, options.activation, *rest))


def table(state: NormState, name: str) -> Tensor:
    """Two float64 rows of a state, with a column per channel, to read or to write.

    "parameters" are the weight and the bias as forward found them, "sums" the gradient's, and
    "slopes" PReLU's with their gradient. "statistics" has two rows for each segment: the mean and
    the biased variance.
    """
    rows = torch.frombuffer(state, dtype=torch.float64).view(-1, state.channels)
    start = _C.TABLE_ROWS[name]
    return rows[start:] if name == "statistics" else rows[start : start + 2]


def restore(state: NormState, statistics: Tensor, weight: Any, bias: Any) -> None:
    """Fills a new state as a forward pass would have."""
    table(state, "statistics").copy_(statistics.view(-1, state.channels))
    for row, parameter, default in zip(
        table(state, "parameters"), (weight, bias), (1, 0), strict=True
    ):
        row.fill_(default) if parameter is None else row.copy_(parameter)


def new_state(plan: Plan, mask: Tensor | None) -> NormState:
    state = NormState(plan.native)
    if mask is not None and mask.numel():
        positions = conform_vector(mask.reshape(-1).view(torch.uint8), mask.numel(), torch.uint8)
        state.restrict_to(positions)
    return state


def _start(plan: Plan, fitting: Operands, measure: Measure) -> NormState:
    state = new_state(plan, fitting.mask)
    if measure:
        measure(state, fitting.input)
    if plan.signature.source != "running" and not plan.signature.reduction.samples:
        checks.batch_size(int(state.count), plan.signature.geometry.shape)
    return state


def is_opaque(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_mkldnn


def conformed(plan: Plan, operands: Operands) -> Operands:
    """The operands of a checked call, or copies, as the native plan takes them."""
    geometry, dtype = plan.signature.geometry, plan.signature.vector_dtype
    changes: dict[str, Tensor | None] = {}
    for name in ("input", "residual"):
        if (tensor := getattr(operands, name)) is not None:
            changes[name] = conform(tensor, geometry)
    for name in ("weight", "bias", "running_mean", "running_var"):
        if (tensor := getattr(operands, name)) is None:
            continue
        if name.startswith("running"):
            if tensor.stride() == (0,) and len(tensor) > 1 and plan.signature.source != "running":
                raise RuntimeError(
                    f"{name} is updated in place, so it needs an element per channel, got an "
                    "expanded tensor. Clone it."
                )
            tensor = tensor.detach() if tensor.requires_grad else tensor
        changes[name] = conform_vector(tensor, geometry.shape[1], dtype)
    if operands.slope is not None:
        slopes = operands.slope.detach().to(dtype).expand(geometry.shape[1])
        changes["slope"] = conform_vector(slopes, geometry.shape[1], dtype)
    return operands._replace(**changes)


def _write_back(operands: Operands, fitting: Operands, options: Options) -> None:
    """Running statistics that had to be copied take their new values."""
    if options.training and operands.running_mean is not None:
        for name in ("running_mean", "running_var"):
            original, updated = getattr(operands, name), getattr(fitting, name)
            if updated.data_ptr() != original.data_ptr():
                original.data.copy_(updated)


def forward(
    plan: Plan,
    operands: Operands,
    options: Options,
    differentiated: bool = False,
    measure: Measure = None,
) -> tuple[Tensor, Tensor | None, NormState]:
    """Runs a checked call, and returns the output, ReLU's bits if there are any, and the state."""
    fitting = conformed(plan, operands)
    opaque = (
        OpaqueResults(operands.input, plan.signature.geometry) if operands.input.is_mkldnn else None
    )
    state = _start(plan, fitting, measure)
    result = plan.native.forward(fitting, options, differentiated, state, opaque)
    assert result is not None
    output, relu_bits, state = result
    _write_back(operands, fitting, options)
    return opaque.owner(output) if opaque else output, relu_bits, state  # type: ignore[return-value]


def prepare(plan: Plan, operands: Operands, options: Options, measure: Measure) -> NormState:
    """All of a checked call but its output."""
    fitting = conformed(plan, operands)
    state = plan.native.prepare(
        fitting, options, options.moments, _start(plan, fitting, measure), None
    )
    assert state is not None
    _write_back(operands, fitting, options)
    return state


def finish(
    plan: Plan,
    operands: Operands,
    prepared: NormState,
    differentiated: bool,
    branch: NormState | None = None,
) -> tuple[Tensor, Tensor | None, NormState]:
    """The rest of `forward`, for dense tensors."""
    result = plan.native.finish(conformed(plan, operands), prepared, differentiated, branch, None)
    assert result is not None
    return result


def backward(
    plan: Plan,
    run: Callable[..., Gradients | None],
    saved: Saved,
    grad_output: Tensor,
    needs: Needs,
) -> Gradients:
    """Calls `run`, one of a state's backward methods. Saved-tensor hooks may have changed anything
    about the saved tensors."""
    geometry = plan.signature.geometry
    opaque = OpaqueResults(saved.input, geometry, grad_output) if is_opaque(saved.input) else None
    fitting = Saved(
        None if saved.input is None else conform(saved.input, geometry),
        None if saved.residual is None else conform(saved.residual, geometry),
        conform_vector(saved.relu_bits, plan.relu_bits_bytes, torch.uint8),
    )
    dy = conform(grad_output, geometry)
    gradients = run(fitting, dy, needs, opaque)
    assert gradients is not None
    gradients = tuple(grad_output if gradient is dy else gradient for gradient in gradients)
    return tuple(map(opaque.owner, gradients)) if opaque else gradients
