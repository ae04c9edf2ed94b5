"""What the modules and functions that may follow a layer compute."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from itertools import starmap
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from .._core import activations
from .._core.activations import KINDS, Activation
from . import originals

# The kinds of op.
PASS = "pass"  # returns its input
ACTIVATION = "activation"
DROP = "drop"  # passes, except in training
POOL = "pool"  # a function that does what `module` does


class OpInfo(NamedTuple):
    kind: str
    activation: Activation = activations.NONE
    slope: Tensor | None = None
    in_place: bool = False
    ranks: tuple[int, ...] = ()  # of the inputs that it takes, if not all
    module: nn.Module | None = None


Describe = Callable[[Any], OpInfo | None]


def produces(_: nn.Module) -> None:
    """Stands for a class that only makes a new tensor, whatever its attributes."""


class _Entry(NamedTuple):
    read: Describe  # takes a module, or a function's arguments by name
    relies_on: tuple[originals.Original, ...]
    arguments: dict[str, Any] = {}  # noqa: RUF012  # a function's, after the input


_FUNCTIONS: dict[Any, _Entry] = {}
_CLASSES: dict[type, _Entry] = {}


def _activation(name: str, arguments: dict[str, Any]) -> OpInfo | None:
    """Of the kind `name`, or of another that the same class or function computes."""
    for kind in _SIBLINGS[name]:
        if (activation := kind.given(arguments)) is not None:
            slope = arguments.get("weight") if kind.learned else None
            if kind.learned and not isinstance(slope, Tensor):
                return None
            return OpInfo(ACTIVATION, activation, slope, bool(arguments.get("inplace")))
    return None


def _attributes(module: nn.Module, name: str) -> dict[str, Any]:
    defaults = {"inplace": False, **KINDS[name].arguments, **KINDS[name].fixed}
    return {key: getattr(module, key, defaults[key]) for key in defaults}


def _drop(rate: Any, training: Any, ranks: tuple[int, ...] = ()) -> OpInfo | None:
    if not isinstance(rate, (int, float)) or not 0 <= rate <= 1:
        return None
    return OpInfo(DROP if rate and training else PASS, ranks=ranks)


_SIBLINGS = {
    name: [kind for kind in KINDS.values() if kind.module is KINDS[name].module] for name in KINDS
}
_CALLED = {
    name: originals.of(F, *kind.functions, *kind.also_calls) + originals.of(torch, *kind.functions)
    for name, kind in KINDS.items()
}


def _module_reader(name: str) -> Describe:
    """Works out the op of one of torch's activation modules once for each set of attributes."""
    kind = KINDS[name]
    keys = ("__class__", *kind.arguments, *kind.fixed)
    values_of = operator.attrgetter(*keys)
    decide = lru_cache(64)(lambda values: _activation(name, dict(zip(keys, values, strict=True))))

    def read(module: nn.Module) -> OpInfo | None:
        if kind.learned or is_dynamo_compiling():
            return _activation(name, _attributes(module, name))
        return decide(values_of(module))

    return read


def _know_activation(name: str) -> None:
    kind = KINDS[name]
    relies_on = originals.of(kind.module, "forward") + _CALLED[name]
    _CLASSES[kind.module] = _Entry(_module_reader(name), relies_on)
    methods = originals.of(Tensor, *kind.functions)
    for _, called, function in _CALLED[name] + methods:
        if function is not None and called in kind.functions:
            always = {"inplace": True} if called.endswith("_") else {}
            _FUNCTIONS[function] = _Entry(
                lambda given, always=always: _activation(name, {**given, **always}),  # type: ignore[misc]
                _CALLED[name],
                {} if (_, called, function) in methods and not kind.learned else kind.arguments,
            )


def _know(cls: type, read: Describe, *functions: str) -> None:
    members = originals.of(cls, "forward", "_conv_forward", "_output_padding")
    _CLASSES[cls] = _Entry(read, members + originals.of(F, *functions))


def _know_dropout(suffix: str, ranks: tuple[int, ...]) -> None:
    name, arguments = f"dropout{suffix}", {"p": 0.5, "training": True, "inplace": False}
    _know(getattr(nn, f"Dropout{suffix}"), lambda m: _drop(m.p, m.training, ranks), name)
    for _, _, function in originals.of(F, name):
        _FUNCTIONS[function] = _Entry(lambda a: _drop(a["p"], a["training"], ranks), (), arguments)


@lru_cache(maxsize=256)
def _pool(cls: Any, **arguments: object) -> OpInfo:
    return OpInfo(POOL, module=cls(**arguments))


def _is_simple(name: str, value: object) -> bool:
    """A cache would take 7.0 for 7, and 1 for True, which torch does not."""
    if name in ("ceil_mode", "count_include_pad"):
        return type(value) is bool
    return value is None or all(
        type(n) is int for n in (value if type(value) is tuple else [value])
    )


def _know_pool(module: str, function: str, rank: str, **defaults: object) -> None:
    cls = getattr(nn, module + rank)

    def read(arguments: dict[str, Any]) -> OpInfo | None:
        if is_dynamo_compiling() or next(iter(arguments.values())) is None:
            return None
        return _pool(cls, **arguments) if all(starmap(_is_simple, arguments.items())) else None

    for _, _, original in originals.of(F, function + rank):
        _FUNCTIONS[original] = _Entry(read, _CLASSES[cls].relies_on, defaults)


def _know_torch() -> None:
    for name in (*activations.NAMES, activations.PRELU.name):
        _know_activation(name)
    _know(nn.Identity, lambda _: OpInfo(PASS))
    for suffix, ranks in {"": (), "1d": (2, 3), "2d": (4,), "3d": (4, 5)}.items():
        _know_dropout(suffix, ranks)
    _know(nn.Linear, produces, "linear")
    sigmoid = originals.of(nn.Sigmoid, "forward") + originals.of(torch, "sigmoid")
    _CLASSES[nn.Sigmoid] = _Entry(produces, sigmoid)
    for rank in ("1d", "2d", "3d"):
        for cls, called in (
            ("Conv", "conv"),
            ("ConvTranspose", "conv_transpose"),
            ("AvgPool", "avg_pool"),
            ("AdaptiveAvgPool", "adaptive_avg_pool"),
            ("MaxPool", "max_pool"),
        ):
            _know(getattr(nn, cls + rank), produces, called + rank)
        window = {"kernel_size": None, "stride": None, "padding": 0}
        _know_pool("MaxPool", "max_pool", rank, **window, dilation=1, ceil_mode=False)
        _know_pool("AvgPool", "avg_pool", rank, **window, ceil_mode=False, count_include_pad=True)
        _know_pool("AdaptiveAvgPool", "adaptive_avg_pool", rank, output_size=None)
    _FUNCTIONS.pop(None, None)


_know_torch()
FUNCTION_NAMES = frozenset(
    {name for kind in KINDS.values() for name in kind.functions}
    | {"dropout", "dropout1d", "dropout2d", "dropout3d"}
    | {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)}
)
# The ways to write a sum, and whether each works in place.
ADDS = {operator.add: False, operator.iadd: True} | {
    function: name == "add_"
    for _, name, function in originals.of(torch, "add") + originals.of(Tensor, "add", "add_")
    if function is not None
}
ADD_OPERATORS = originals.of(Tensor, "__add__", "__radd__", "__iadd__")
MULTIPLY = originals.of(Tensor, "__mul__", "__rmul__")
GLOBAL_POOL = nn.AdaptiveAvgPool2d(1)
_MEAN = originals.of(Tensor, "mean")

# Other libraries' classes, by name. An entry is an activation, or the attribute with a drop rate.
_WRAPPERS = {
    "timm": {
        "GELU": "gelu",
        "GELUTanh": "gelu_tanh",
        "HardSwish": "hardswish",
        "HardSwishMe": "hardswish",
        "Mish": "mish",
        "MishMe": "mish",
        "PReLU": "prelu",
        "Swish": "silu",
        "SwishMe": "silu",
        "DropPath": "drop_prob",
    },
    "torchvision": {"StochasticDepth": "p"},
    "transformers": {
        "AccurateGELUActivation": "gelu_tanh",
        "FastGELUActivation": "gelu_tanh",
        "GELUActivation": "gelu",
        "GELUTanh": "gelu_tanh",
        "LinearActivation": "none",
        "MishActivation": "mish",
        "NewGELUActivation": "gelu_tanh",
        "PytorchGELUTanh": "gelu_tanh",
        "SiLUActivation": "silu",
        "DropPath": "drop_prob",  # after the name of a model
    },
}


def _know_wrapper(cls: type, name: str, package: str | None) -> None:
    def read(module: Any) -> OpInfo | None:
        if name not in KINDS:
            return _drop(getattr(module, name, None), module.training)
        if name == activations.NONE.name:
            return OpInfo(PASS)
        return _activation(name, {**_attributes(module, name), **KINDS[name].fixed})

    _CLASSES[cls] = _Entry(
        read, originals.of(cls, "forward", package=package) + _CALLED.get(name, ())
    )


def is_add_module(cls: Any) -> bool:
    """tsai writes a residual add as a module."""
    return bool(cls.__name__ == "Add" and originals.comes_from(cls.forward, "tsai"))


def learn(cls: type) -> None:
    """Looks a class up among other libraries', which we never import."""
    package = str(cls.__module__).split(".")[0]
    name = "DropPath" if cls.__name__.endswith("DropPath") else cls.__name__
    if cls not in _CLASSES and name in _WRAPPERS.get(package, ()):
        _know_wrapper(cls, _WRAPPERS[package][name], package)


def register_activation(cls: type[nn.Module], name: str) -> None:
    """Declares that modules of exactly this class compute an activation, so `convert` fuses them.

    `name` is one that `activation=` takes, or `"prelu"`. A parameter is read from the attribute
    that torch's class has: `negative_slope`, `alpha` or `weight`. So is `inplace`.

    Example:
        >>> class Swish(nn.Module):
        ...     def forward(self, x):
        ...         return x * x.sigmoid()
        >>> mkldnn_bn.register_activation(Swish, "silu")
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, got {cls!r}.")
    names = (*activations.NAMES, activations.PRELU.name)
    if name not in names:
        raise ValueError(f"name must be one of {', '.join(map(repr, names))}, got {name!r}.")
    if cls.__module__.startswith("torch.nn."):
        raise ValueError(f"cls must be a class of your own, got torch's {cls.__name__}.")
    _know_wrapper(cls, name, None)


def describer(cls: type) -> Describe | None:
    """What reads the op from a module. It goes by exact type: a subclass may compute another."""
    entry = _CLASSES.get(cls)
    return entry.read if entry and originals.intact(entry.relies_on) else None


def of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpInfo | None:
    """What `function(input, *args, **kwargs)` computes. None for a wrong call, which so raises."""
    entry = _FUNCTIONS[function] if originals.is_among(function, _FUNCTIONS) else None
    if entry is None or not originals.intact(entry.relies_on):
        return None
    names = list(entry.arguments)
    if len(args) > len(names) or any(name not in names[len(args) :] for name in kwargs):
        return None
    if (args or kwargs) and not _takes(function, entry, args, kwargs):
        return None
    return entry.read({**entry.arguments, **dict(zip(names, args, strict=False)), **kwargs})


def _takes(function: Any, entry: _Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """torch's native functions have no `inplace`, and take `approximate` only by keyword."""
    positional = list(entry.arguments)[: len(args)]
    native = not isinstance(function, FunctionType)
    return not native or not ("inplace" in (*positional, *kwargs) or "approximate" in positional)


def keepdim_of_spatial_mean(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """None unless `image.mean(*args, **kwargs)` is over its height and width."""
    names = ("dim", "keepdim")
    if len(args) > 2 or any(name not in names[len(args) :] for name in kwargs):
        return None
    given = {"dim": None, "keepdim": False, **dict(zip(names, args, strict=False)), **kwargs}
    dims, keepdim = given.values()
    if type(dims) not in (tuple, list) or type(keepdim) is not bool:
        return None
    spatial = sorted(d % 4 if type(d) is int and -4 <= d < 4 else 0 for d in dims) == [2, 3]
    return keepdim if spatial and originals.intact(_MEAN) else None
