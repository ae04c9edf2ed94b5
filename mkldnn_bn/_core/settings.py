"""Settings that hold for one thread inside a `with` block."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from typing import Any, NamedTuple

import torch

from .._native import gates
from .activations import public_name
from .call import Operands, Options, Reduction

ENGINES = ("auto", "simd", "onednn")
MASK = "mask"  # the kind of a call of `bernoulli_`
STOCK = "stock"  # stands for the module of a call that came through torch's own op


class Record(NamedTuple):
    """What ran one direction of one call."""

    direction: str
    # "simd" or "onednn"; "reference" or "standard" for routes made of torch ops. For a stage, the
    # name of its back end.
    engine: str
    layout: str
    shape: tuple[int, ...]
    activation: str | None
    residual: bool
    layer: object  # for a stage, a tuple: the layer fused before it, its module, the layer after
    kind: str = "batch"  # of its statistics, or "convolution", "pool" or "mask"
    gated: bool = False  # a stage scaled its input for each sample and channel
    parts: int = 0  # of the concatenation that a stage read
    is_unsafe: bool = False  # torch ran a convolution on which it can crash or be wrong

    @property
    def is_stage(self) -> bool:
        return type(self.layer) is tuple

    @property
    def is_convolution(self) -> bool:
        return self.kind == "convolution"

    @property
    def is_norm(self) -> bool:
        return self.kind not in ("convolution", "pool", MASK)


class _Settings(threading.local):
    records: list[Record] | None = None
    verifier: Any = None  # is told of each call of the kernels, with its tensors

    def __init__(self) -> None:
        self.engine = "auto"
        self.update_statistics = True
        self.obstacles: dict[object, str] | None = None  # to fusion, by module
        self.previous: list[Any] = []


current = _Settings()
_INHERITED = object()  # from the class, which holds what is set for every thread


class _Override(ContextDecorator):
    # Not a generator: checkpointing enters the same context once per backward pass.
    def __init__(self, name: str, value: object) -> None:
        self._name = name
        self._value = value

    def __enter__(self) -> None:
        current.previous.append(vars(current).get(self._name, _INHERITED))
        setattr(current, self._name, self._value)

    def __exit__(self, *error: object) -> None:
        if (previous := current.previous.pop()) is _INHERITED:
            delattr(current, self._name)
        else:
            setattr(current, self._name, previous)


class _Watching(_Override):
    """The kernels under torch's ops then report this thread's calls."""

    def __enter__(self) -> None:
        super().__enter__()
        gates.watch_thread(1)

    def __exit__(self, *error: object) -> None:
        gates.watch_thread(-1)
        super().__exit__(*error)


def check_engine(name: object) -> None:
    if name not in ENGINES:
        raise ValueError(f"engine must be one of 'auto', 'simd', 'onednn', got {name!r}.")


def engine(name: str) -> AbstractContextManager[None]:
    """Runs this thread's native calls on `"simd"`, on `"onednn"`, or on the better (`"auto"`).

    A forced engine raises `RuntimeError` for a call that it cannot run. Backward uses the engine
    that forward used.

    Example:
        >>> with mkldnn_bn.engine("simd"):
        ...     y = mkldnn_bn.BatchNorm2d(8)(mkldnn_bn.to_blocked(torch.randn(4, 8, 5, 5)))
    """
    check_engine(name)
    return _Override("engine", name)


def no_stats_update() -> AbstractContextManager[None]:
    """Makes this thread's training calls leave running statistics and batch counters alone.

    They still normalise with the batch's statistics.

    Example:
        >>> layer = mkldnn_bn.BatchNorm1d(3)
        >>> with mkldnn_bn.no_stats_update():
        ...     y = layer(torch.randn(8, 3))
        >>> int(layer.num_batches_tracked)
        0
    """
    return _Override("update_statistics", False)


@contextmanager
def recording(records: list[Record] | None = None) -> Iterator[list[Record]]:
    """Collects a record of each call that this thread makes."""
    records = [] if records is None else records
    with _Watching("records", records):
        yield records


def record_everywhere(records: list[Record]) -> None:
    _Settings.records = records
    gates.watch_everywhere()


def verifying(verifier: Any) -> AbstractContextManager[None]:
    return _Watching("verifier", verifier)


def verify_everywhere(verifier: Any) -> None:
    _Settings.verifier = verifier
    gates.watch_everywhere()


@contextmanager
def noting_obstacles() -> Iterator[dict[object, str]]:
    obstacles: dict[object, str] = {}
    with _Override("obstacles", obstacles):
        yield obstacles


def kind_of(reduction: Reduction, masked: bool) -> str:
    if masked or not reduction.samples:
        return "masked" if masked else "batch"
    return "instance" if reduction.averaged else "group" if reduction.channels > 1 else "ghost"


def record_torch_ops(route: str, operands: Operands, options: Options) -> None:
    if not torch.compiler.is_compiling() and current.records is not None:
        shape, residual = tuple(operands.input.shape), operands.residual is not None
        name = public_name(options.activation)
        kind = kind_of(options.reduction, operands.mask is not None)
        current.records.append(
            Record("forward", route, "dense", shape, name, residual, options.layer, kind)
        )
