"""Pending values, and the table of what the kernels can do with one in a single call."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.activations import NONE, Activation
from ..modules import Layer


class Step(NamedTuple):
    """Something that the model does to a layer's output."""

    kind: str  # "add", or the name of an activation
    operand: Any = None  # the other tensor, or the `Activation`


ACTIVATION = "activation"  # in a pattern, any of them
# Only ReLU's backward can do without the residual, which later code may modify.
PATTERNS = ((ACTIVATION,), ("add", "relu"))


def _starts(pattern: tuple[str, ...], kinds: list[str]) -> bool:
    pairs = zip(pattern, kinds, strict=False)
    return len(kinds) <= len(pattern) and all(
        wanted == kind or (wanted == ACTIVATION and kind != "add") for wanted, kind in pairs
    )


def accepts(kinds: list[str]) -> bool:
    """Whether these steps are a pattern, or the start of one."""
    return any(_starts(pattern, kinds) for pattern in PATTERNS)


def is_complete(kinds: list[str]) -> bool:
    return not any(len(pattern) > len(kinds) and _starts(pattern, kinds) for pattern in PATTERNS)


class Pending:
    """`layer(input)` and then `steps`, not yet computed. Fused code uses each one exactly once."""

    def __init__(self, layer: Layer, input: Any, private: bool) -> None:
        self.layer = layer
        self.input = input
        self.private = private  # whether the input is out of other code's reach
        self.steps: list[Step] = []

    def takes(self, kind: str) -> bool:
        return accepts([*(step.kind for step in self.steps), kind])

    def then(self, step: Step) -> Any:
        """The value after a step that it takes: still pending, or else computed."""
        self.steps.append(step)
        return self.run() if is_complete([step.kind for step in self.steps]) else self

    def run(self) -> Any:
        residual, activation = None, NONE
        for step in self.steps:
            if isinstance(step.operand, Activation):
                activation = step.operand
            else:
                residual = step.operand
        return self.layer._normalize(self.input, residual, activation)
