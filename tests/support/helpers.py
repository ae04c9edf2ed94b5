"""One way to build a case, run it, and compare it with the float64 formula."""

import copy
import importlib.util
import pickle
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tolerances import ELEMENTWISE, KINK_MARGIN, TOLERANCES, worst
from torch import Tensor, nn
from torch.nn import functional as F

import mkldnn_bn
from mkldnn_bn import _overrides
from mkldnn_bn._core.settings import recording
from mkldnn_bn._fusion.recording import plan_stage
from mkldnn_bn._stages import planning
from mkldnn_bn.conversion.explaining import survey

ROOT = Path(__file__).parents[2]
LAYOUTS = ("contiguous", "channels_last", "blocked8", "blocked16")
HALVES = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, torch.float64, *HALVES)
ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "mish": F.mish,
    "elu": F.elu,
}
KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "hardswish": (-3, 3)}
HAS_FP16 = "avx512_fp16" in Path("/proc/cpuinfo").read_text()
LEAVES = ("input", "weight", "bias", "residual")


@dataclass
class Case:
    input: Tensor
    grad: Tensor
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    residual: Tensor | None = None
    training: bool = True
    activation: str | None = None
    layout: str = "as_is"
    eps: float = 1e-5
    momentum: float = 0.1
    needs: tuple = LEAVES


def make_case(shape, *, dtype=torch.float32, vector_dtype=None, mean=0.5, residual=False, **fields):
    vector_dtype = vector_dtype or (torch.float32 if dtype in HALVES else dtype)
    channels = shape[1]
    case = Case(
        input=(torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)) + mean).to(
            dtype
        ),
        grad=torch.randn(shape).to(dtype),
        weight=(torch.randn(channels) * 2).to(vector_dtype),
        bias=torch.randn(channels).to(vector_dtype),
        running_mean=(torch.randn(channels) * 0.1 + mean).to(vector_dtype),
        running_var=(torch.rand(channels) + 0.5).to(vector_dtype),
        residual=torch.randn(shape).to(dtype) if residual else None,
    )
    return away_from_kinks(replace(case, **fields))


def away_from_kinks(case):
    """Zeroes the gradient where float32 and float64 could disagree about the side of a kink."""
    if case.activation in KINKS:
        z = reference(replace(case, activation=None, needs=()))["output"]
        for kink in KINKS[case.activation]:
            case.grad = case.grad.masked_fill((z - kink).abs() < KINK_MARGIN, 0)
    return case


def formula(input, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    """Batch normalisation as it is defined, with `F.batch_norm`'s arguments."""
    dims, shape = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    if training:
        running = (mean, var)
        mean = input.mean(dims)
        var = (input - mean.view(shape)).square().mean(dims)
        if running[0] is not None:
            count = input.numel() / input.shape[1]
            for old, new in zip(running, (mean, var * count / (count - 1)), strict=True):
                old.copy_((1 - momentum) * old + momentum * new.detach())
    output = (input - mean.view(shape)) / (var.view(shape) + eps).sqrt()
    output = output if weight is None else output * weight.view(shape)
    return output if bias is None else output + bias.view(shape)


def to_layout(tensor, layout):
    if tensor is None or layout == "as_is":
        return tensor
    if layout.startswith("blocked"):
        return mkldnn_bn.to_blocked(tensor, int(layout[7:]))
    if layout == "mkldnn":
        return tensor.to_mkldnn()
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()


def evaluate(case, function, prepare):
    tensors = {name: getattr(case, name) for name in (*LEAVES, "running_mean", "running_var")}
    tensors = {name: None if t is None else prepare(t).detach() for name, t in tensors.items()}
    leaves = [name for name in case.needs if tensors[name] is not None]
    for name in leaves:
        tensors[name].requires_grad_()
    output = function(**tensors)
    results = {"output": output.detach()}
    if leaves:
        gradients = torch.autograd.grad(output, [tensors[n] for n in leaves], prepare(case.grad))
        results.update({f"grad_{name}": g for name, g in zip(leaves, gradients, strict=True)})
    if case.running_mean is not None:
        results.update(running_mean=tensors["running_mean"], running_var=tensors["running_var"])
    return results


def unfused(case, batch_norm):
    def function(input, weight, bias, residual, running_mean, running_var):
        options = (case.training, case.momentum, case.eps)
        z = batch_norm(input, running_mean, running_var, weight, bias, *options)
        return ACTIVATIONS[case.activation](z if residual is None else z + residual)

    return function


def reference(case):
    return evaluate(case, unfused(case, formula), lambda t: t.double().contiguous().clone())


def stock(case):
    return evaluate(case, unfused(case, F.batch_norm), lambda t: t.contiguous().clone())


def chosen_engine(case):
    """The rule for "auto" that the manual gives."""
    wide, dtype = mkldnn_bn._native.best_block() == 16, case.input.dtype
    has_jit_kernel = {
        "blocked8": dtype == torch.float32,
        "blocked16": wide and dtype in (torch.float32, torch.bfloat16, *[torch.float16] * HAS_FP16),
    }.get(case.layout, False)
    fused = case.activation is not None or case.residual is not None
    return (
        "onednn" if has_jit_kernel and not fused and case.input[:, 0].numel() <= 2**20 else "simd"
    )


def run(case, engine=None, expect=None):
    """Runs a case on our code, and checks that native kernels ran each direction."""
    case = replace(
        case,
        running_mean=copy.deepcopy(case.running_mean),  # which keeps the strides
        running_var=copy.deepcopy(case.running_var),
    )

    def function(input, weight, bias, residual, running_mean, running_var):
        output = mkldnn_bn.batch_norm(
            to_layout(input, case.layout),
            *(running_mean, running_var, weight, bias, case.training, case.momentum, case.eps),
            activation=case.activation,
            residual=to_layout(residual, case.layout),
        )
        dense = isinstance(output, Tensor) and not output.is_mkldnn
        return output if dense else mkldnn_bn.to_dense(output)

    with recording() as records, mkldnn_bn.engine(engine) if engine else nullcontext():
        results = evaluate(case, function, lambda t: t)
    differentiated = any(name.startswith("grad_") for name in results)
    assert [r.direction for r in records] == ["forward", "backward"][: 1 + differentiated]
    (used,) = {record.engine for record in records}
    assert used == (expect or (chosen_engine(case) if engine in (None, "auto") else engine))
    return {**results, "engine": used}


def error(actual, expected):
    assert actual.shape == expected.shape
    difference = (actual.detach().double() - expected.detach().double()).abs().max()
    return float(difference / expected.detach().abs().max().double().clamp_min(1e-300))


def assert_close(actual, expected, tolerance, what=""):
    value = error(actual, expected)
    assert value <= TOLERANCES[tolerance], f"{what} is off by {value:.2e} ({tolerance})"
    worst[tolerance] = max(worst[tolerance], value)


def tolerance_for(dtype, engine="simd", count=0):
    if dtype != torch.float32:
        return str(dtype).removeprefix("torch.")
    return "onednn_small" if engine == "onednn" and count <= 2048 else engine


def assert_matches(actual, expected, tolerance=None):
    count = expected["output"][:, 0].numel()
    assert actual.keys() - {"engine"} == expected.keys() - {"engine"}
    for name in expected.keys() - {"engine"}:
        limit = tolerance or tolerance_for(actual[name].dtype, actual["engine"], count)
        assert_close(actual[name], expected[name], limit, name)


def check(case, engine=None, expect=None):
    results = run(case, engine, expect)
    assert_matches(results, reference(case))
    return results


def assert_same_bits(first, second):
    for name in first.keys() - {"engine"}:
        assert torch.equal(first[name], second[name]), name


def randomised(model):
    """The model in float64, with batch-norm state that is not the identity."""
    model = model.double()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
    return model


def both(model, training=True, **options):
    """A converted copy of the randomised model, and that model."""
    stock = randomised(model).train(training)
    return mkldnn_bn.convert(copy.deepcopy(stock), **options), stock


def images(batch=4, size=5):
    return torch.randn(batch, 3, size, size, dtype=torch.float64)


def step_results(model, x, call=None):
    """The output, the gradients and the buffers of one step, from one seed."""
    torch.manual_seed(1)
    x = x.detach().clone().requires_grad_()
    output = (model if call is None else call)(x)
    parameters = [p for p in model.parameters() if p.requires_grad]
    weights = torch.linspace(-1, 2, output.numel()).sin().view(output.shape).to(output.dtype)
    gradients = torch.autograd.grad(output, [x, *parameters], weights, materialize_grads=True)
    joined = torch.cat([gradient.flatten() for gradient in gradients])
    return [output, joined, *(buffer.clone() for buffer in model.buffers())]


def assert_gradients_close(actual, expected, tolerance, what=""):
    """Each on its own scale, so that a large one cannot hide a mistake in a small one.

    Some are what is left when large terms cancel, as a bias's is before a batch norm. Those have
    the rounding of the large terms, for which a small part of the largest gradient stands in.
    """
    largest = max(each.abs().max() for each in expected)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        cancels = wanted.abs().max() < 1e-9 * largest
        floor = (largest * (1 if cancels else 1e-2)).view(1)
        pair = (torch.cat([each.flatten(), floor]) for each in (got, wanted))
        assert_close(*pair, tolerance, f"{what} gradient {index}")


def assert_same_step(ours, theirs, x, tolerance="model", call=None, dtype=None):
    """Our model gets `x` in `dtype`, if that is given."""
    output, gradients, *buffers = step_results(ours, x.to(dtype or x.dtype), call)
    expected, all_wanted, *wanted_buffers = step_results(theirs, x)
    for index, pair in enumerate(zip([output, *buffers], [expected, *wanted_buffers], strict=True)):
        assert_close(*pair, tolerance, f"result {index}")
    sizes = [x.numel(), *(p.numel() for p in theirs.parameters() if p.requires_grad)]
    assert_gradients_close(gradients.split(sizes), all_wanted.split(sizes), tolerance)


def assert_same_step_in_float32(ours, theirs, x):
    """Stages take no float64. Returns the back ends that ran."""
    ours, theirs = ours.float(), theirs.float().double()
    with recording() as records:
        assert_same_step(ours, theirs, x.float().double(), "float32_block", dtype=torch.float32)
    return {record.engine for record in records if record.is_stage}


def check_stored_models(name):
    """Loads a release's pickles. Each computes and fuses what it did, then trains and reverts."""
    stored = torch.load(ROOT / "tests/data" / name, weights_only=False)
    for kind, entry in stored.items():
        model = entry["model"]
        tolerance = "model" if entry["input"].dtype == torch.float64 else "simd"
        with recording() as records:
            assert_close(model(entry["input"]), entry["output"], tolerance, kind)
        layers = [record for record in records if not record.is_stage]
        assert [record.activation for record in layers] == entry["activations"], kind
        assert [record.engine for record in records].count("depthwise") == entry.get(
            "depthwise", 0
        ), kind
        mkldnn_bn.unfreeze(model)(entry["input"]).sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters()), kind
        if kind != "built":
            assert b"mkldnn_bn" not in pickle.dumps(mkldnn_bn.revert(model)), kind
    return stored


def state_of(model):
    return copy.deepcopy(model.state_dict())


def assert_state_is(model, state):
    torch.testing.assert_close(model.state_dict(), state, **ELEMENTWISE["exact"])


def load_module(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fused_activations(model, x):
    return [row.activation for row in survey(model, ((x,), {}))]


def forget_plans():
    """After a change to how calls are planned."""
    planning.decide.cache_clear()
    plan_stage.cache_clear()
    _overrides.forget_routes()


def plan_for(module, x):
    """Its stage's plan, or why it has none. `x` may be on the meta device."""
    reader = planning.READERS[type(module)]
    if isinstance(settings := reader.settings_of(module), str):
        return settings
    return planning.decide(reader, x.shape, x.stride(), False, x.dtype, None, *settings)
