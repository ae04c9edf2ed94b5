"""Plans: one per signature, cached. A native plan takes only tensors that lie as it expects, and
the functions here bring any others into that form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import activations, settings
from .._core.call import Gradients, Needs, Operands, Options, Saved
from .geometry import Geometry, dtype_name, vector_spec
from .library import _C
from .memory import OpaqueResults, conform, conform_vector

NormState = _C.NormState
# Takes the input as the plan reads it, and returns a state that has the batch's statistics.
Measure = Callable[[Tensor], NormState] | None
FORWARD, BACKWARD = "mkldnn_bn::forward", "mkldnn_bn::backward"  # as the profiler shows them


class Signature(NamedTuple):
    geometry: Geometry
    vector_dtype: torch.dtype
    source: str  # of the statistics: "batch", "running" or "shared"
    eps: float
    activation: activations.Activation
    engine: str


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    signature: Signature
    native: _C.Plan

    def record(
        self, direction: str, state: NormState, residual: bool, layer: object = None
    ) -> None:
        if (records := settings.current.records) is not None:
            geometry, name = (
                self.signature.geometry,
                activations.public_name(self.signature.activation),
            )
            records.append(
                settings.Record(
                    direction, state.engine, geometry.layout, geometry.shape, name, residual, layer
                )
            )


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
    )
    native = _C.Plan(
        problem,
        engine=signature.engine,
        data=geometry.spec,
        vector=vector_spec(geometry.shape[1], signature.vector_dtype),
        relu_bits=vector_spec(geometry.native.relu_bits_bytes(), torch.uint8),
    )
    return Plan(signature, native)


@lru_cache(maxsize=1024)
def with_activation(plan: Plan, activation: activations.Activation) -> Plan:
    return plan_of(plan.signature._replace(activation=activation))


def plan_for(operands: Operands, options: Options, geometry: Geometry, engine: str) -> Plan:
    """The plan for a checked call."""
    vectors = (operands.weight, operands.bias, operands.running_mean)
    dtype = next((vector.dtype for vector in vectors if vector is not None), geometry.dtype)
    source = "shared" if options.group is not None else "batch" if options.training else "running"
    return plan_of(Signature(geometry, dtype, source, options.eps, options.activation, engine))


def table(state: NormState, name: str) -> Tensor:
    """Two float64 rows of a state, with a column per channel, to read or to write.

    "statistics" are the mean and the biased variance, "parameters" the weight and the bias as
    forward found them, "sums" the gradient's, and "slopes" PReLU's with their gradient.
    """
    rows = torch.frombuffer(state, dtype=torch.float64).view(2 * len(_C.TABLE_ROWS), -1)
    return rows.narrow(0, _C.TABLE_ROWS[name], 2)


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
    state = measure(fitting.input) if measure else None
    result = plan.native.forward(fitting, options, differentiated, state, opaque)
    assert result is not None
    output, relu_bits, state = result
    _write_back(operands, fitting, options)
    return opaque.owner(output) if opaque else output, relu_bits, state  # type: ignore[return-value]


def prepare(plan: Plan, operands: Operands, options: Options, measure: Measure) -> NormState:
    """All of a checked call but its output."""
    fitting = conformed(plan, operands)
    state = plan.native.prepare(fitting, options, measure(fitting.input) if measure else None)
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
    result = plan.native.finish(operands, prepared, differentiated, branch)
    result = result or plan.native.finish(
        conformed(plan, operands), prepared, differentiated, branch
    )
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
    opaque = OpaqueResults(saved.input, geometry) if is_opaque(saved.input) else None
    fitting = Saved(
        None if saved.input is None else conform(saved.input, geometry),
        None if saved.residual is None else conform(saved.residual, geometry),
        conform_vector(saved.relu_bits, geometry.native.relu_bits_bytes(), torch.uint8),
    )
    dy = conform(grad_output, geometry)
    gradients = run(fitting, dy, needs, opaque)
    assert gradients is not None
    gradients = tuple(grad_output if gradient is dy else gradient for gradient in gradients)
    return tuple(map(opaque.owner, gradients)) if opaque else gradients
