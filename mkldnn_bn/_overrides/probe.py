"""Tries the native gate on an op of our own, before it goes under any of torch's."""

from __future__ import annotations

from functools import cache

import torch

from .. import _compat
from .._native import gates
from .override import Override

_SCHEMA = "probe(Tensor a, Tensor? b, float c, SymInt d, bool e, SymInt[] f, bool[2] g) -> Tensor"
_SCALARS = (0.25, -3, True, (5, 1 << 40), (False, True))


@cache
def _library() -> torch.library.Library:
    """It must live as long as the gate that lies over its kernel."""
    library = torch.library.Library("mkldnn_bn", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("probe", _compat.never_compiled(lambda tensor, *_: tensor + 1), "CPU")
    return library


def check() -> None:
    """Raises RuntimeError unless the gate reads each kind of argument, and passes the call on."""
    gates.use_dispatcher()
    _library()
    seen: list[tuple[object, ...]] = []
    probe = Override("mkldnn_bn::probe", "TTdibLB", lambda *arguments: seen.append(arguments))
    probe.gate.install(probe.op)
    probe.gate.serve(True)
    with _compat.unobserved():
        given = torch.zeros((), device="cpu")
        result = torch.ops.mkldnn_bn.probe(given, None, *_SCALARS).item()
    if len(seen) != 1 or seen[0][0] is not given or (result, *seen[0][1:]) != (1, None, *_SCALARS):
        raise RuntimeError(
            "torch passes a kernel its arguments in another way than the one we know"
        )
