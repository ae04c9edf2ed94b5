"""Is told of each call of our kernels, computes it again, and finds out whose it was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from .. import _compat
from .._core import settings
from .._core.call import Gradients, Operands
from .._native import plans
from .._native.stages import Leaves, Results
from .._norm.higher_order import Forward
from .._stages.interface import AppliedNorm, StagePlan
from . import limits, norms, stages
from .limits import Result
from .report import Row, Verification


class _Call(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    engine: str
    # Its weight or else its input, by which its backward is recognised.
    tensor: Any


class _Owner(NamedTuple):
    name: str
    switch: str


def _tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values.to_dense()
    elif isinstance(values, list | tuple):
        for each in values:
            yield from _tensors_in(each)


def _first(*tensors: Any) -> Any:
    return next((each for each in tensors if each is not None), None)


class Verifier:
    def __init__(self, calls_of_each_shape: int | None = None) -> None:
        self.found = Verification()
        self._most = calls_of_each_shape
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._owners: dict[tuple[object, ...], _Owner] = {}

    def norm_forward(
        self,
        plan: plans.Plan,
        state: plans.NormState,
        operands: Operands,
        output: Tensor,
        layer: Any,
        branch: Any,
    ) -> None:
        call = self._norm_call(plan, state, _first(operands.weight, operands.input))
        switch = "revert(model)" if layer is not settings.STOCK else "enable(norms=False)"
        results = norms.forward(plan, state, operands, output, branch)
        self._check(call, "forward", results, (layer, switch))

    def norm_backward(self, forward: Forward, grad_output: Tensor, gradients: Gradients) -> None:
        tensor = _first(forward.weight, forward.saved.input)
        call = self._norm_call(forward.plan, forward.state, tensor)
        results = norms.backward(forward, grad_output, gradients)
        self._check(call, "backward", results)

    def stage_forward(
        self,
        plan: StagePlan,
        leaves: Leaves,
        norm: AppliedNorm | None,
        slope: float | None,
        results: Results,
        module: Any,
    ) -> None:
        option = "winograd" if plan.name == "winograd" else None
        switch = f"convert(model, {option or 'fuse'}=False)"
        if module is settings.STOCK:
            switch = f"enable({option or 'convolutions'}=False)"
        found = stages.forward(plan.op, leaves, norm, slope, results)
        call = self._stage_call(plan, leaves)
        self._check(call, "forward", found, (module, switch), leaves.weight)

    def passed_on(self, input: Tensor, weight: Tensor) -> None:
        """Of a convolution whose forward is torch's, since its backward may yet be ours."""
        key = ("convolution", tuple(input.shape), weight.data_ptr())
        self._owners[key] = _Owner(self._name_of(None) or key[0], "enable(convolutions=False)")

    def stage_backward(self, plan: StagePlan, leaves: Leaves, *rest: Any) -> None:
        """Takes the arguments of `stages.backward`."""
        found = stages.backward(plan.op, leaves, *rest)
        self._check(self._stage_call(plan, leaves), "backward", found, None, (leaves, rest))

    @staticmethod
    def _norm_call(plan: plans.Plan, state: plans.NormState, tensor: Any) -> _Call:
        kind = settings.kind_of(plan.signature.reduction, plan.signature.masked)
        return _Call(f"{kind} norm", plan.signature.geometry.shape, state.engine, tensor)

    @staticmethod
    def _stage_call(plan: StagePlan, leaves: Leaves) -> _Call:
        kind = "convolution" if plan.op.weight else "pool"
        return _Call(kind, plan.op.input.shape, plan.name, _first(leaves.weight, leaves.input))

    @_compat.never_compiled
    def _check(
        self,
        call: _Call,
        direction: str,
        results: Iterator[Result],
        caller: tuple[Any, str] | None = None,
        factors: Any = None,
    ) -> None:
        """`results` is a generator, so none of its formulas has run yet."""
        with _compat.unobserved():
            tensor = call.tensor
            is_dense = isinstance(tensor, Tensor) and not tensor.is_mkldnn
            weight_shape = tensor.shape if is_dense else None
            self._counts[kind := (*call[:3], weight_shape, direction)] += 1
            if 0 in call.shape or (self._most is not None and self._counts[kind] > self._most):
                return
            key = (call.kind, call.shape, tensor.data_ptr() if is_dense else None)
            if caller is not None:
                self._owners[key] = _Owner(self._name_of(caller[0]) or call.kind, caller[1])
            name, switch = self._owners.get(key, (call.kind, "disable() and revert(model)"))
            rows = []
            for result in results:
                limit = result.limit(call.engine, call.shape)
                error = limits.error_of(result, limit, _tensors_in(factors))
                place = (name, call.shape, direction)
                rows.append(Row(*place, error, limit, result.name, call.engine, switch))
        self.found.rows += sorted(rows, key=lambda row: row.error / row.limit)[-1:]

    def _name_of(self, module: Any) -> str | None:
        """Its name in the outermost module that is running. Without one, the innermost's."""
        module, running = getattr(module, "stock_layer", module), _compat.running_modules()
        if not isinstance(module, nn.Module):
            if not running:
                return None
            module = running[0]
        if module not in self._names and running:
            for name, each in running[-1].named_modules():
                self._names.setdefault(each, name)
        return self._names.get(module) or type(module).__name__


@contextmanager
def verify() -> Iterator[Verification]:
    """Checks each call that this thread makes of our kernels, against the same inputs in float64.

    The same kernels run as ever, and no result changes. A step takes many times as long.

    Example:
        >>> model = mkldnn_bn.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> with mkldnn_bn.verify() as found:
        ...     model(torch.randn(4, 3, 16, 16)).square().mean().backward()
        >>> found.ok
        True
    """
    with settings.verifying(verifier := Verifier()):
        yield verifier.found
