"""Odd geometries crossed with odd data, under the shipped choice of kernels.

Each case follows from its seed. `python tests/support/odd_cases.py 0 20000` runs a range of them.
"""

import copy
import math
import random
import sys
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from chains import LAYOUTS, SERIAL_VALUES, Bare, with_channels
from helpers import plan_for, randomised, to_layout
from tolerances import CANCELLATION, TOLERANCES
from torch import nn

import mkldnn_bn
from mkldnn_bn._compat import convolutions
from mkldnn_bn._compat.convolutions import Products
from mkldnn_bn._core.settings import recording
from mkldnn_bn._stages import planning

MOST_PRODUCTS = 4e7


def along_an_axis(shape, draw):
    """The positions along one of the last axes, from 0 to 1, in a shape that broadcasts."""
    axis = draw.randrange(2, len(shape))
    return torch.linspace(0, 1, shape[axis]).view(-1, *[1] * (len(shape) - 1 - axis))


def few(shape, count):
    """True at about that many places, and at one at least."""
    chosen = torch.rand(shape) < count / math.prod(shape)
    return chosen.index_put_(tuple(torch.randint(n, (1,)) for n in shape), torch.tensor(True))


def channelwise(shape):
    return torch.randn(1, shape[1], *[1] * (len(shape) - 2))


def striped(shape, draw):
    return torch.randn((along := along_an_axis(shape, draw)).shape) + channelwise(shape) + 0 * along


def repeated(shape, draw):
    """The same for every sample, every channel, or both."""
    return torch.randn(*draw.choice([(1, shape[1]), (shape[0], 1), (1, 1)]), *shape[2:])


def masked(shape, draw):
    """Of a weight, this masks taps. Half of the channels may be spared."""
    kept = torch.rand(1, 1, *shape[2:]) < 0.6
    spared = (channelwise(shape) > 0) & draw.choice([False, True])
    return torch.randn(shape) * (kept | spared)


def not_finite(shape, draw):
    value = draw.choice([math.nan, math.inf, -math.inf])
    return torch.randn(shape).masked_fill(few(shape, draw.choice([0, 3])), value)


def one_hot(shape, draw):
    if draw.random() < 0.5:
        return few(shape, 0) * draw.choice([1, 0.3])
    return torch.zeros(shape).scatter_(1, torch.rand(shape).argmax(1, keepdim=True), 1)


def rectified(shape, background=0.0):
    """As after a ReLU with no norm before it: some channels are zero nearly everywhere."""
    kept = torch.randn(shape) > 1 + 2 * channelwise(shape)
    return torch.randn(shape) * torch.where(kept, 1, background)


def mixed(shape, draw):
    """Every 16 channels are of another kind, as the groups of a convolution may be."""
    widths = [min(16, shape[1] - first) for first in range(0, shape[1], 16)]
    kinds = draw.choices([kind for kind in DATA if kind != "mixed"], k=len(widths))
    shapes = ((shape[0], width, *shape[2:]) for width in widths)
    return torch.cat([data(*each, draw) for each in zip(kinds, shapes, strict=True)], 1)


DATA = {
    "ordinary": lambda shape, draw: torch.randn(shape) + draw.choice([0, 0.5]),
    "constant": lambda shape, draw: draw.choice([1, 0.3, channelwise(shape)]) + torch.zeros(()),
    "half flat": lambda shape, draw: torch.randn(shape).where(
        along_an_axis(shape, draw) < 0.5, channelwise(shape)
    ),
    "zero-padded": lambda shape, draw: (
        torch.randn(shape)
        * (along_an_axis(shape, draw) <= torch.rand(shape[0], *[1] * (len(shape) - 1)))
    ),
    "striped": striped,
    "repeated": repeated,
    "sparse": lambda shape, draw: (
        torch.randn(shape) * (torch.rand(shape) < draw.choice([0.003, 0.03, 0.3]))
    ),
    "rectified": lambda shape, draw: rectified(shape, draw.choice([0, 0, 1e-9])),
    "one-hot": one_hot,
    "integer": lambda shape, draw: torch.randint(draw.choice([-3, 0]), 4, shape),
    "spiky": lambda shape, draw: (
        torch.randn(shape)
        * draw.choice([1e2, 1e3, 1e6]) ** few(shape, draw.choice([0, 3, 30])).float()
    ),
    "masked": masked,
    "not finite": not_finite,
    "mixed": mixed,
}
# Ordinary weights come more often, since most others run directly.
WEIGHTS = [*DATA, *["ordinary"] * 8]


def data(kind, shape, draw):
    return DATA[kind](tuple(shape), draw).float().expand(shape).contiguous()


def convolution(draw, rank, depthwise):
    sizes = {1: [1, 2, 3, 3, 4, 5, 7, 8, 15, 39], 2: [1, 2, 3, 3, 3, 4, 5, 7], 3: [1, 2, 3, 3]}[
        rank
    ]
    is_even = draw.random() < 0.6  # the same along every axis

    def per_axis(values):
        return [draw.choice(values)] * rank if is_even else draw.choices(values, k=rank)

    size, stride = per_axis(sizes), per_axis([1, 1, 1, 1, 2, 2, 2 if depthwise else 3])
    wide = [2, 3, 4, 6, 12, 24, 64][: (7, 6, 4)[rank - 1]]
    dilation = per_axis([1] * 9 + wide)
    dilation = [d if s == 1 or not depthwise else 1 for d, s in zip(dilation, stride, strict=True)]
    spans = [(k - 1) * d for k, d in zip(size, dilation, strict=True)]
    shares = per_axis([0.5, 0.5, 0.5, 0, 1, draw.random()])
    padding = [int(span * share) for span, share in zip(spans, shares, strict=True)]
    groups = draw.choice([16, 21, 40]) if depthwise else draw.choice([1] * 7 + [2, 5])
    widths = [1] if depthwise else [1, 3, 8, 16, 16, 17, 24, 32, 40, 70, 136]
    if not depthwise and draw.random() < 0.15:  # such groups may take Winograd's algorithm
        groups, widths = draw.choice([2, 3, 7]), [16, 16, 32, 48]
    options = {"groups": groups, "dilation": dilation, "bias": draw.random() < 0.5}
    if transposed := not depthwise and draw.random() < 0.25:
        options["output_padding"] = [draw.randrange(s) for s in stride]
    cls = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    channels = [draw.choice(widths) * groups for _ in range(2)]
    return cls(*channels, size, stride, padding, **options)


def atrous(draw, rank):
    """As in DeepLab or a TCN: a few times as wide as its dilation, so that it sees much padding."""
    dilation, channels = draw.choice([6, 8, 12]), draw.choices([16, 24, 32, 40, 70], k=2)
    module = getattr(nn, f"Conv{rank}d")(
        *channels, 3, 1, dilation * draw.choice([1, 1, 2]), dilation
    )
    return module, [round(dilation * draw.uniform(2, 6)) for _ in range(rank)]


def pool(draw, rank):
    size = tuple(draw.choices([1, 2, 2, 3, 3, 5], k=rank))
    stride, padding = (
        tuple(draw.randint(1, 3) for _ in size),
        [draw.randint(0, k // 2) for k in size],
    )
    kind = draw.choice(["MaxPool", "MaxPool", "AvgPool", "AdaptiveAvgPool"])
    cls = getattr(nn, f"{kind}{rank}d")
    if kind == "AdaptiveAvgPool":
        return with_channels(cls(1), draw.choice([16, 21]))
    module = cls(size, stride, tuple(padding), ceil_mode=draw.random() < 0.5)
    return with_channels(module, draw.choice([16, 21, 40]))


def geometry(draw, fused, layout):
    """A module and the shape of its input. The draw is repeated until our kernels take it on
    several threads, and float64 is quick."""
    while True:
        kind = draw.choice(["dense"] * 6 + ["atrous"] * 2 + ["depthwise"] + ["pool"] * fused)
        rank = draw.choice([1, 2] if kind in ("atrous", "depthwise") else [1, 1, 2, 2, 2, 3])
        most = [900, 70, 18][rank - 1]
        sides = [round(most * draw.uniform(0.3, 1) ** 2) + 1 for _ in range(rank)]
        with torch.device("meta"):
            if kind == "atrous":
                module, sides = atrous(draw, rank)
            elif kind == "pool":
                module = pool(draw, rank)
            else:
                module = convolution(draw, rank, kind == "depthwise")
        shape = (draw.choice([1, 2, 3, 8]), module.in_channels, *sides)
        outputs = output_sides(module, sides)
        weights = module.weight.numel() if kind != "pool" else 0
        products = shape[0] * math.prod(sides if getattr(module, "transposed", 0) else outputs)
        values = shape[0] * module.out_channels * math.prod(outputs)
        if (
            min(outputs) > 0
            and SERIAL_VALUES < math.prod(shape) + values < 6e5
            and products * weights < MOST_PRODUCTS
            and shape[0] * math.prod(outputs) > 1
        ):
            module, x = module.to_empty(device="cpu"), laid_out(torch.empty(shape), layout)
            if weights:
                module.weight.data = laid_out(module.weight.data, layout)
            plan = plan_for(module, x)
            if not isinstance(plan, str) and (fused or takes_both_passes(module, x)):
                return module, shape


def takes_both_passes(conv, x):
    geometry = (conv.stride, conv.padding, conv.dilation, conv.transposed, conv.output_padding)
    plan = planning.plan_convolution(x, conv.weight, None, (*geometry, conv.groups))
    return not isinstance(plan, str) and plan.passes.forward and plan.passes.backward


def laid_out(tensor, layout):
    return tensor if tensor.dim() == 3 else to_layout(tensor, layout)


def output_sides(module, sides):
    if not hasattr(module, "weight"):
        fits = all(
            n >= k for n, k in zip(sides, getattr(module, "kernel_size", sides), strict=True)
        )
        return module(torch.empty(1, 1, *sides)).shape[2:] if fits else [0]
    found = []
    for axis, side in enumerate(sides):
        spare = (
            2 * module.padding[axis] - module.dilation[axis] * (module.kernel_size[axis] - 1) - 1
        )
        stride, extra = module.stride[axis], module.output_padding[axis]
        found.append(
            (side - 1) * stride - spare + extra
            if module.transposed
            else (side + spare) // stride + 1
        )
    return found


@dataclass
class Case:
    seed: int
    module: nn.Module
    route: str
    layout: str
    threads: int
    kinds: tuple[str, str, str]  # of the input, the weight and the output's gradient
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(seed):
        draw = random.Random(seed)
        route, layout = draw.choice(["enable", "fused"]), draw.choice(LAYOUTS)
        torch.set_num_threads(2)
        module, shape = geometry(draw, route == "fused", layout)
        kinds = (draw.choice(list(DATA)), draw.choice(WEIGHTS), draw.choice(list(DATA)))
        threads, is_half = draw.choice([2, 3, 7, 16]), draw.random() < 0.3
        # Pools of volumes stay torch's in half precision.
        is_half = is_half and (hasattr(module, "weight") or len(shape) < 5)
        dtype = torch.bfloat16 if is_half else torch.float32
        return Case(seed, module, route, layout, threads, kinds, shape, dtype)

    def tensors(self):
        """Sets the parameters, and returns the input and the output's gradient."""
        draw, module = random.Random(self.seed), self.module
        torch.manual_seed(self.seed)
        if hasattr(module, "weight"):
            module.weight.data = laid_out(
                data(self.kinds[1], module.weight.shape, draw), self.layout
            )
            if module.bias is not None:
                module.bias.data = torch.randint(-2, 3, module.bias.shape).float()
        output = (self.shape[0], module.out_channels, *output_sides(module, self.shape[2:]))
        x, dy = data(self.kinds[0], self.shape, draw), data(self.kinds[2], output, draw)
        module.to(self.dtype)
        return tuple(laid_out(each, self.layout).to(self.dtype) for each in (x, dy))


def results(model, x, dy):
    x = x.detach().requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], dy)


def on_both_teams(case, model, x, dy):
    """The results, which must have the same bits on one thread more, and the stage's engine."""
    torch.set_num_threads(case.threads + 1)
    with recording() as records:
        other = results(copy.deepcopy(model), x, dy)
    engines = [record.engine for record in records if record.is_stage or record.is_convolution]
    assert engines[0] == engines[-1] != "torch"
    torch.set_num_threads(case.threads)
    with mkldnn_bn.verify() if case.route == "fused" else recording() as found:
        actual = results(model, x, dy)
    assert case.route != "fused" or found.ok, found
    for index, pair in enumerate(zip(actual, other, strict=True)):
        assert torch.equal(*(each.nan_to_num(7) for each in pair)), f"result {index} has other bits"
    return actual, engines[0]


def check_fused(case):
    """`verify` compares each call with float64. One end-to-end figure would say little, because a
    norm magnifies the rounding of flat data without limit."""
    draw, module, (x, dy) = random.Random(case.seed), case.module, case.tensors()
    norm = getattr(nn, f"BatchNorm{x.dim() - 2}d")
    before, after = (randomised(norm(c)).float() for c in (module.in_channels, module.out_channels))
    if draw.random() < 0.5:  # zeros then stay zeros, and NaN stays where it is
        before.eval().reset_parameters()
    activation = draw.choice([nn.ReLU, nn.ReLU, nn.SiLU, nn.Identity])()
    model = nn.Sequential(before, activation, module, after.train(draw.random() < 0.7))
    # With a stage after it, that norm's gradient reaches ours as the gradient of its moments.
    last = getattr(nn, f"Conv{x.dim() - 2}d")(module.out_channels, module.out_channels, 1)
    is_stage = not isinstance(plan_for(last.to(case.dtype), dy), str)
    if is_stage and hasattr(module, "weight") and draw.random() < 0.7:
        model.append(last)
    return on_both_teams(case, mkldnn_bn.convert(model), x, dy)[1]


def in_float64(module, x, dy, change=lambda tensor: tensor):
    """The output and the gradients, when each operand has been through `change`."""
    module = copy.deepcopy(module).double()
    for parameter in module.parameters():
        parameter.data = change(parameter.data.contiguous())
    return results(module, *(change(each.double().contiguous()) for each in (x, dy)))


def check_enabled(case):
    module, (x, dy) = case.module, case.tensors()
    with mkldnn_bn.enable():
        actual, engine = on_both_teams(case, Bare(module), x, dy)
    torch.set_num_threads(1)
    weight, names = module.weight.detach(), ("output", "input", "weight", "bias")
    expected = in_float64(module, x, dy, lambda each: each.nan_to_num(0, 0, 0))
    terms = in_float64(module, x, dy, lambda each: each.nan_to_num(1, 1, 1).abs())
    must, may = [[torch.tensor(False)] * 4] * 2
    if not all(each.isfinite().all() for each in (x, weight, dy)):
        must, may = reach_of_bad_values(module, x, dy)
    factors = ((x, weight), (dy, weight), (x, dy), (dy,))
    for name, got, wanted, size, bad, doubtful, operands in zip(
        names, actual, expected, terms, must, may, factors, strict=False
    ):
        assert not (got.isfinite() & bad).any(), f"{name} has lost a NaN"
        assert (got.isfinite() | doubtful).all(), f"{name} has NaN out of its reach"
        got, wanted, size = (each.where(got.isfinite(), 0) for each in (got, wanted, size))
        assert not got[size == 0].any(), f"{name} is not zero where all its terms are"
        is_whole = all(torch.equal(each, each.round()) for each in operands)
        if is_whole and size.max() < 2**24:
            assert torch.equal(got, wanted.to(case.dtype)), f"{name} is not the exact integer"
        limit = TOLERANCES["simd"] * wanted.abs().max() + CANCELLATION * size.max()
        rounding = wanted.abs() * 2**-8 * (case.dtype == torch.bfloat16)
        difference = ((got - wanted).abs() - rounding).max()
        assert difference <= limit, f"{name} is off by {difference / limit:.2f} times its limit"
    return engine


def reach_of_bad_values(module, x, dy):
    """The results that have a term with NaN or infinity, and those that may. Whether such a weight
    or gradient counts against the padding's zeros is up to each implementation."""
    of_all, of_good = (
        in_float64(module, x, dy, change)
        for change in (torch.ones_like, lambda each: each.isfinite().double())
    )
    must = [a > b for a, b in zip(of_all, of_good, strict=True)]
    ones = [1] * (x.dim() - 2)
    filters = ~module.weight.isfinite().flatten(2).all(2)
    sides = [filters.any(1), filters.unflatten(0, (module.groups, -1)).any(1).flatten()]
    of_y, of_x = (each.view(-1, *ones) for each in (sides[::-1] if module.transposed else sides))
    shorter = (x if module.transposed else dy).transpose(0, 1).flatten(1)
    of_weight = ~shorter.isfinite().all(1).view(-1, 1, *ones)
    return must, [a | b for a, b in zip(must, (of_y, of_x, of_weight, False), strict=False)]


def check(seed):
    """Returns the case, and the engine that ran it."""
    case = Case.of(seed)
    try:
        # As on a CPU without instructions for bfloat16, where every such convolution is ours.
        with mock.patch.object(convolutions, "products_in", return_value=Products.UNFOLDED):
            return case, (check_enabled if case.route == "enable" else check_fused)(case)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


if __name__ == "__main__":
    tally = Counter()
    mkldnn_bn.enable(norms=False, convolutions=False)  # which spares float64 its page faults
    for seed in range(*map(int, sys.argv[1:])):
        try:
            tally[check(seed)[1]] += 1
        except AssertionError as error:
            tally["failed"] += 1
            print(error, flush=True)
    print(dict(tally))
    sys.exit(tally["failed"] > 0)
