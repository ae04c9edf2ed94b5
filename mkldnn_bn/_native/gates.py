"""The native kernels that go under torch's own ops: see src/overrides/gate.h."""

from __future__ import annotations

import torch

from .library import _C, TORCH_LIBRARY

Gate = _C.Gate
Route = _C.Route
Transforms = _C.Transforms
norm_route, bernoulli_route = _C.norm_route, _C.bernoulli_route
allow_transforms = _C.allow_transforms
hide_inner_ops, let_idle_gates_report = _C.hide_inner_ops, _C.let_idle_gates_report
# While anyone watches, the gates report each call.
watch_thread, watch_everywhere = _C.watch_thread, _C.watch_everywhere


def use_dispatcher() -> None:
    """Raises RuntimeError if this torch lacks what that takes. So does `use_generator`."""
    keys = torch.DispatchKey
    _C.use_dispatcher(TORCH_LIBRARY, keys.CPU.value, keys.CompositeExplicitAutograd.value)


def use_generator() -> None:
    _C.use_generator(TORCH_LIBRARY)
