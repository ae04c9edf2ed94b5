from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from torch import Tensor

from ._core.call import Gradients, Operands, Options
from ._native.stages import Leaves

ACTIVATIONS: list[str]
ARENA_MIN_BYTES: int
PRIMITIVE_CACHE_CAPACITY: int
TABLE_ROWS: dict[str, int]

_Make = Callable[[], Tensor] | None

class TensorSpec:
    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: str, /) -> None: ...
    def fits(self, tensor: object, /) -> bool: ...
    def make(self) -> Tensor: ...

class Box:
    size: list[int]
    stride: list[int]
    offset: int

class Share:
    work: int
    writes: list[Box]
    has_shared_products: bool

class Shape:
    def __init__(
        self, *, batch: int, channels: int, spatial: int, layout: str, block: int, dtype: str
    ) -> None: ...
    def chunks(self) -> int: ...
    def split(self, threads: int, with_sums: bool, /) -> list[Share]: ...

class Problem:
    def __init__(
        self,
        shape: Shape,
        *,
        vector_dtype: str,
        activation: str,
        parameter: float,
        source: str,
        eps: float,
        reduction: tuple[int, int, bool, bool],
    ) -> None: ...
    def relu_bits_bytes(self) -> int: ...

class Queue:
    def flush(self) -> None: ...

class Run(Queue):
    def __init__(
        self, join: Callable[..., object], differentiates: bool, is_single: bool, /
    ) -> None: ...
    def end(self) -> None: ...
    def close(self) -> None: ...

class Graph:
    @property
    def calls(self) -> list[Any]: ...
    def unread(self, is_wanted: Callable[[int], bool] | None, /) -> set[int]: ...
    def backward(
        self,
        saved: list[Tensor],
        given: Gradients,
        is_plain: bool,
        number: int | None,
        is_wanted: Callable[[int], bool] | None,
        least_room: int,
        /,
    ) -> Gradients: ...

class Plan:
    def __init__(
        self,
        problem: Problem,
        *,
        engine: str,
        data: TensorSpec,
        vector: TensorSpec,
        relu_bits: TensorSpec,
    ) -> None: ...
    def forward(
        self,
        operands: Operands,
        options: Options,
        differentiated: bool,
        state: NormState | None,
        make: _Make,
        /,
    ) -> tuple[Tensor, Tensor | None, NormState] | None: ...
    def prepare(
        self,
        operands: Operands,
        options: Options,
        moments: Tensor | None,
        state: NormState | None,
        queue: Queue | None,
        /,
    ) -> NormState | None: ...
    def finish(
        self,
        operands: Operands,
        prepared: NormState,
        differentiated: bool,
        branch: NormState | None,
        queue: Queue | None,
        /,
    ) -> tuple[Tensor, Tensor | None, NormState] | None: ...

class NormState:
    def __init__(self, plan: Plan, other: NormState = ..., /) -> None: ...
    @property
    def engine(self) -> str: ...
    @property
    def count(self) -> float: ...
    @property
    def eps(self) -> float: ...
    @property
    def channels(self) -> int: ...
    def restrict_to(self, mask: Tensor | None, /) -> None: ...
    def measure(self, input: Tensor, /) -> None: ...
    def merge(self, rows: Tensor, parts: int, stride: int, /) -> None: ...
    def finish_gradient(self, input: Tensor, gradient: Tensor, /) -> None: ...
    def backward(
        self,
        saved: Sequence[object],
        grad_output: Tensor,
        needs: Sequence[bool],
        make: _Make,
        /,
    ) -> Gradients | None: ...
    backward_to_sums = backward
    backward_from_sums = backward

def add_norm(
    run: Run,
    kind: type,
    plan: object,
    operands: Operands,
    result: tuple[Tensor, Tensor | None, NormState],
    ranks: object,
    /,
) -> None: ...

class Stage:
    @property
    def takes_residual(self) -> bool: ...
    def split(self, threads: int, backward: bool, per_sample: bool, /) -> list[Share]: ...

class DenseStage(Stage):
    def __init__(
        self,
        input: Sequence[int],
        output: Sequence[int],
        planar: Sequence[bool],
        dtype: str,
        *,
        groups: int,
        size: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        padding: Sequence[int],
        transposed: bool,
        channels_last: bool,
        handicap: float,
    ) -> None: ...
    @property
    def transforms(self) -> bool: ...
    @property
    def has_separate_groups(self) -> bool: ...
    @property
    def cycles(self) -> list[float]: ...

def depthwise_stage(
    input: Sequence[int],
    output: Sequence[int],
    planar: Sequence[bool],
    dtype: str,
    *,
    size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
) -> Stage: ...
def pool_stage(
    input: Sequence[int],
    output: Sequence[int],
    planar: Sequence[bool],
    dtype: str,
    *,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    maximum: bool,
    counts_padding: bool,
) -> Stage: ...

class Closer(Enum):
    stage = 0
    producer = 1
    ranks = 2

class StagePlan:
    def __init__(
        self,
        stage: Stage,
        name: str,
        *,
        input: TensorSpec,
        output: TensorSpec,
        weight: TensorSpec,
        bias: TensorSpec,
        gate: TensorSpec,
        input_moments: tuple[TensorSpec, TensorSpec],
        moments: tuple[TensorSpec, TensorSpec],
        samples: int,
        copy: Callable[[Tensor, Tensor], object],
    ) -> None: ...
    def route(self, backward: bool, /) -> Route: ...
    def forward(self, leaves: Leaves, measure: int, /) -> tuple[Tensor | None, ...]: ...
    def forward_in(
        self,
        run: Run,
        kind: type,
        plan: object,
        leaves: Sequence[object],
        norm: object,
        measure: int,
        slope: float | None,
        /,
    ) -> tuple[Any, ...]: ...
    def backward(
        self,
        leaves: Sequence[object],
        results: Sequence[object],
        incoming: Sequence[object],
        needs: Sequence[object],
        norm: object,
        slope: float | None,
        /,
    ) -> tuple[Any, ...]: ...

class Route: ...

class Gate:
    def __init__(self, signature: str, override: object, /) -> None: ...
    def install(self, op: str, /) -> None: ...
    def serve(self, on: bool, /) -> None: ...
    def forget_routes(self) -> None: ...

class Transforms(Enum):
    none = 0
    all = 1
    by_weight = 2

def use_dispatcher(library: str, cpu: int, composite: int, /) -> None: ...
def use_generator(library: str, /) -> None: ...
def norm_route(plan: Plan, saved: TensorSpec, backward: bool, /) -> Route: ...
def bernoulli_route(
    shape: Sequence[int], strides: Sequence[int], dtype: str, one: int, /
) -> Route: ...
def allow_transforms(allowed: Transforms, /) -> None: ...
def watch_thread(change: int, /) -> None: ...
def let_idle_gates_report(on: bool, /) -> None: ...
def hide_inner_ops(on: bool, /) -> None: ...
def watch_everywhere() -> None: ...

class Timing:
    input: list[int]
    weight: list[int]
    seconds: float

def time_stages(from_now_on: bool, /) -> list[Timing]: ...
def use_torch(
    library: str, tensor_class: type, parameter_class: type, example: Tensor, /
) -> None: ...
def outline_of(
    known: dict[bytes, Any], make: Callable[[Tensor], Any], tensor: object, /
) -> Any: ...
def use_profiler(library: str, /) -> None: ...
def reorder(
    tensor: Tensor, old: Shape, source: TensorSpec, new: Shape, target: TensorSpec, /
) -> Tensor: ...
def arena_state() -> tuple[int, int, int]: ...
def set_arena_limit(idle_bytes: int | None, /) -> None: ...
def empty_arena() -> bool: ...
def drain_arena() -> None: ...
def headroom(root: str, offered: int, /) -> tuple[int, int]: ...
def install_allocator(library: str, /) -> str: ...
def serve_everything(on: bool, /) -> None: ...
def in_arena(make: Callable[[], Tensor], nbytes: int, /) -> Tensor: ...
def available_isas() -> list[str]: ...
def current_isa() -> str: ...
def lanes() -> int: ...
def select_isa(name: str, /) -> None: ...
def configure_onednn(max_isa: str, /) -> None: ...
def onednn_version() -> str: ...
def cached_primitives() -> int: ...
