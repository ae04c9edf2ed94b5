"""The table of what the kernels can do with a layer's output in a single call."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.activations import KINDS

ADD, DEPTHWISE = "add", "depthwise"


class Step(NamedTuple):
    """Something that the model does to a layer's output."""

    kind: str  # ADD, DEPTHWISE, or the name of an activation
    operand: Any = None  # the other term, the convolution, or the activation's `OpInfo`


_ANY = frozenset(KINDS)
_FIXED = frozenset(name for name, kind in KINDS.items() if not kind.learned)
# Each row gives the kinds that may come first, second and so on. The start of a row is a pattern
# too. The term that is added may be the output of another layer, which is then never written.
PATTERNS: tuple[tuple[frozenset[str], ...], ...] = (
    (_ANY,),
    (frozenset({ADD}), _ANY),
    (_FIXED, frozenset({DEPTHWISE})),
    (frozenset({DEPTHWISE}),),
)
# The backward of any other activation reads the term that was added, so that must be written.
WITHOUT_RESIDUAL = ("none", "relu")


def accepts(kinds: list[str]) -> bool:
    for row in PATTERNS:
        pairs = zip(kinds, row, strict=False)
        if len(kinds) <= len(row) and all(kind in allowed for kind, allowed in pairs):
            return True
    return False
