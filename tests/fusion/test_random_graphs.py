"""Random networks of realistic widths, used in random ways, beside stock and float64."""

import copy
import random
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import chain

import pytest
import torch
from graphs import Network
from helpers import assert_close, error, load_module, randomised, to_layout
from tolerances import TOLERANCES

import mkldnn_bn
from mkldnn_bn._core.settings import recording

USES = ["backward"] * 3 + ["no_grad", "penalty", "each output", "kept", "packed", "eval"]


def loss_of(output):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return (output * weights.to(output.dtype)).sum()


def observe(model, x, use):
    """The values that a user can see, and the gradients."""
    x = x.detach().requires_grad_()
    packing = torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().contiguous(), lambda t: t
    )
    with {"no_grad": torch.no_grad(), "packed": packing}.get(use, nullcontext()):
        outputs = model(x * 1)
    kept = [module.kept for module in model.modules() if hasattr(module, "kept")]
    values = [*outputs, *kept, *(buffer.clone() for buffer in model.buffers())]
    if use == "no_grad":
        return values, []
    losses, leaves = list(map(loss_of, outputs)), [x, *model.parameters(), *kept * (use == "kept")]
    if use == "penalty":
        losses.append(loss_of(torch.autograd.grad(sum(losses), x, create_graph=True)[0]))
    passes = losses if use == "each output" else [sum(losses)]
    options = {"retain_graph": True, "materialize_grads": True}
    return values, [g for loss in passes for g in torch.autograd.grad(loss, leaves, **options)]


def mistakes(model, shape, seed, seen):
    """The results that are much further from float64 than stock's, each on its own scale."""
    draw = random.Random(seed)
    use, layout = draw.choice(USES), draw.choice(["contiguous", "channels_last"])
    x = torch.randn(shape) + 0.3
    exact = copy.deepcopy(model.train(use != "eval")).double()
    stock = copy.deepcopy(model)
    laid_out = x if len(shape) == 3 else to_layout(x, layout)
    ours = mkldnn_bn.convert(copy.deepcopy(stock), save_memory=draw.random() < 0.3)
    with recording() as records:
        values, gradients = observe(ours, laid_out, use)
    seen.update({r.engine for r in records} | {"gate" for r in records if r.gated} | {use})
    seen.update({"parts" for r in records if r.parts})
    seen.update({"residual" for r in records if r.is_stage and r.residual})
    for got, wanted in zip(
        values, observe(copy.deepcopy(stock), laid_out, "no_grad")[0], strict=True
    ):
        assert got.stride() == wanted.stride(), f"seed {seed}"
    # In NCHW, because torch's own norms have wrong gradients in channels-last.
    theirs, expected = ([*chain(*observe(m, t, use))] for m, t in ((stock, x), (exact, x.double())))
    return [
        index
        for index, (a, b, c) in enumerate(zip(values + gradients, theirs, expected, strict=True))
        if not error(a, c) <= max(TOLERANCES["float32_block"], 20 * error(b, c))
        and not (a - c).abs().max() <= 1e-6 * max(each.abs().max() for each in expected)
    ]


@pytest.mark.parametrize("batch", range(4))
def test_converted_network_does_what_it_did(batch, tmp_path, any_size):
    seen = Counter()
    for seed in range(batch * 50, batch * 50 + 50):
        network = Network(seed)
        (path := tmp_path / f"graph_{seed}.py").write_text(network.source)
        torch.manual_seed(seed)
        model = randomised(getattr(load_module(path), network.name)()).float()
        # A value may fall on the other side of a ReLU's kink, but not in one batch after another.
        assert not all(mistakes(model, network.shape, seed, seen) for _ in range(3)), f"seed {seed}"
    assert (
        min(
            seen[name] for name in ("winograd", "pointwise", "pooling", "gate", "parts", "residual")
        )
        >= 2
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_ensemble_of_converted_networks_under_vmap(layout, tmp_path):
    for seed in range(20):
        network = Network(seed)
        if ".item()" in network.source or "checkpoint(" in network.source:  # which vmap refuses
            continue
        (path := tmp_path / f"graph_{seed}.py").write_text(network.source)
        make = getattr(load_module(path), network.name)
        members = [randomised(make()).eval() for _ in range(2)]
        x = to_layout(torch.randn(network.shape, dtype=torch.float64), layout)
        call = partial(torch.func.functional_call, mkldnn_bn.convert(make().eval()), args=x)
        outputs = torch.vmap(call)(torch.func.stack_module_state(members))
        for index, member in enumerate(members):
            for got, expected in zip(outputs, member(x), strict=True):
                assert_close(got[index], expected, "model")
