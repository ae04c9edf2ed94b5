"""How a frozen layer behaves. `conversion/freezing.py` freezes and unfreezes it."""

from __future__ import annotations

from typing import Any

from .. import _compat
from .call import Operands


class Freezable(_compat.BatchNormBase):
    def reset_running_stats(self) -> None:
        # swa_utils.update_bn resets every layer, and a frozen one would never fill them again.
        if not self._under_freeze:
            super().reset_running_stats()


def fixed(operands: Operands) -> Operands:
    """The operands of a frozen layer, whose parameters get no gradient whatever they ask for."""
    weight: Any = operands.weight
    bias: Any = operands.bias
    return operands._replace(
        weight=weight.detach() if weight is not None and weight.requires_grad else weight,
        bias=bias.detach() if bias is not None and bias.requires_grad else bias,
    )
