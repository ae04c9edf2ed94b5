"""Times convolutions on our kernels and on torch's, and writes the table by which this CPU's
instruction set chooses between the two. It needs what requirements/ecosystem.txt lists. Preload
tcmalloc, as tuned stock does, without which torch's small convolutions look slower than they are.

The shapes are those of real models, and random ones. It ends by routing each from the others alone,
which shows how well the table will do on shapes that it has not seen.
"""

import argparse
import math
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from families import FAMILIES, SIGNALS, Family, from_torchvision
from torch import nn

from mkldnn_bn import _overrides
from mkldnn_bn._native import arena, library
from mkldnn_bn._stages import planning, routing, winograd
from mkldnn_bn._stages.interface import Gain
from mkldnn_bn.bench.timing import progress

MORE_MODELS = [
    *("alexnet", "vgg11_bn", "googlenet", "squeezenet1_1", "resnext50_32x4d", "mnasnet1_0"),
    *("shufflenet_v2_x1_0", "mobilenet_v3_large", "convnext_tiny", "regnet_x_400mf"),
]
MOST_PRODUCTS = 8e8  # a larger layer is timed on a smaller batch
MOST_VALUES = 1e7
Row = tuple[routing.Timed, list[float]]  # a line of the table, and the speed-ups themselves


class Shape(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    groups: int

    def geometry(self) -> tuple[Any, ...]:
        return *self[2:6], (0,) * len(self.stride), self.groups

    def load(self) -> float:
        """Above 1, it takes too long."""
        strides = math.prod(self.stride)
        positions = self.input[0] * math.prod(self.input[2:]) / (1 if self.transposed else strides)
        outputs = self.weight[1] * self.groups * strides if self.transposed else self.weight[0]
        values = math.prod(self.input) + positions * outputs
        return max(positions * math.prod(self.weight) / MOST_PRODUCTS, values / MOST_VALUES)


def shapes_of(family: Family) -> list[Shape]:
    def note(module: Any, inputs: Any) -> None:
        padding = module.padding
        if isinstance(padding, str):
            padding = tuple(
                (k - 1) * d // 2 for k, d in zip(module.kernel_size, module.dilation, strict=True)
            )
        settings = (module.stride, padding, module.dilation, module.transposed, module.groups)
        shape = Shape(
            (family.input[0], *inputs[0].shape[1:]), tuple(module.weight.shape), *settings
        )
        batch = max(min(int(family.input[0] / shape.load()), family.input[0]), 1)
        found.append(shape._replace(input=(batch, *shape.input[1:])))

    found: list[Shape] = []
    model = family.build().eval()
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.register_forward_pre_hook(note)
    with torch.no_grad():
        model(torch.zeros(1, *family.input[1:]))
    return found


def random_shapes(least: float, most: float) -> Iterator[Shape]:
    """With a load between those."""
    draw = random.Random(0)
    while True:
        rank, transposed = draw.choice([1, 1, 2, 2, 2, 2, 3]), draw.random() < 0.15
        sizes = [[1, 2, 3, 3, 5, 7, 9, 16, 31, 64], [1, 1, 2, 3, 3, 3, 3, 4, 5, 7, 8], [1, 2, 3, 3]]
        size = [draw.choice(sizes[rank - 1])] * rank
        if rank == 2 and draw.random() < 0.15:
            size = draw.sample([1, draw.choice([3, 7, 16, 22, 64])], 2)
        stride = min(
            draw.choice([1, 1, 1, 1, 2, 2, 2, 4] if not transposed else [1, 2, 2, 2, 4]),
            max(*size, 2),
        )
        dilation = draw.choice([1] * 12 + [2, 4, 12]) if stride == 1 < max(size) < 8 else 1
        widths = [1, 3, 4, 6, 8, 16, 16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 256, 512]
        inputs = draw.choice(widths)
        outputs = draw.choice([inputs, 2 * inputs, draw.choice(widths), draw.choice(widths)])
        groups = draw.choice([1] * 14 + [2, 4, 8, 16, 32, 0, 0, 0, 0])
        if groups == 0:
            inputs, outputs, groups = 1, draw.choice([1] * 6 + [2, 2, 4]), draw.choice(widths[4:])
        elif groups > 2:
            inputs = draw.choice([2, 4, 8, 16, 16, 24, 32, 64])
            outputs = draw.choice([inputs, inputs, 2 * inputs])
        side = round(2 ** draw.uniform(*[(4, 13), (2, 7.3), (2, 5.5)][rank - 1]))
        sides = [side] * rank
        if not (padded := draw.random() < 0.85) and min(size) < max(size):
            # The filter spans its whole axis, as one over the electrodes of an EEG does.
            sides = [k if k > 1 else 8 * side for k in size]
        outer, inner = (inputs, outputs) if transposed else (outputs, inputs)
        shape = Shape(
            (draw.choice([1, 2, 4, 8, 16, 32, 64]), inputs * groups, *sides),
            (outer * groups, inner, *size),
            (stride,) * rank,
            tuple((k - 1) * dilation // 2 * padded for k in size),
            (dilation,) * rank,
            transposed,
            groups,
        )
        fits = padded or all(n > (k - 1) * dilation for n, k in zip(sides, size, strict=True))
        if fits and least < shape.load() < most and math.prod(shape.weight) < 3e6:
            yield shape


def race(call: Callable[[], object]) -> float:
    """Our speed-up. Each takes the least of its times, and quick ones get more turns."""
    least, end, turns = [math.inf, math.inf], time.perf_counter() + 0.006, 0
    while turns < 3 or time.perf_counter() < end:
        for index, ours in enumerate((True, False)):
            _overrides.serve(convolutions=ours)
            start = time.perf_counter()
            call()
            least[index] = min(least[index], time.perf_counter() - start)
        turns += 1
    return least[1] / least[0]


def timed(shape: Shape, memory_format: torch.memory_format) -> Row | None:
    """None if there is no choice to make."""
    x, weight = (
        torch.empty(each, memory_format=memory_format).uniform_(-1, 1) for each in shape[:2]
    )
    geometry = shape.geometry()
    plan: Any = planning.plan_convolution(x, weight, None, geometry)
    if isinstance(plan, str) or plan.op.breaks_torch:
        return None
    dy = plan.op.output.spec.make().uniform_(-1, 1)
    backward = partial(torch.ops.aten.convolution_backward.default, dy, x, weight, None, *geometry)
    speed_ups = [
        race(partial(torch.convolution, x, weight, None, *geometry)),
        *(race(partial(backward, (of_input, True, False))) for of_input in (True, False)),
    ]
    estimates = routing.estimates(plan.op, plan.cycles)
    surprises = (
        math.log(found * own / theirs)
        for found, (theirs, own) in zip(speed_ups, estimates, strict=True)
    )
    place = (routing.kind_of(plan.op, plan.kernels), routing.place_of(plan.op))
    return routing.Timed(*place, tuple(round(each, 2) for each in surprises)), speed_ups


def median_of(rows: list[Row]) -> Row:
    def medians(columns: Iterable[Sequence[float]]) -> list[float]:
        return list(map(statistics.median_low, zip(*columns, strict=True)))

    lines, speed_ups = zip(*rows, strict=True)
    surprises = tuple(medians(line.surprises for line in lines))
    return lines[0]._replace(surprises=surprises), medians(speed_ups)


def blended(lines: list[routing.Timed], table: Path) -> list[routing.Timed]:
    """Each line's mean with the one that `table` has for the same shape, if it has one."""
    earlier = {line[:2]: line for line in map(routing.Timed.parse, table.read_text().splitlines())}

    def mean(line: routing.Timed) -> routing.Timed:
        pairs = zip(line.surprises, earlier.get(line[:2], line).surprises, strict=True)
        return line._replace(surprises=tuple(round(statistics.mean(each), 2) for each in pairs))

    return list(map(mean, lines))


def report(rows: list[Row]) -> None:
    taken: list[float] = []
    left: list[float] = []
    for own, speed_ups in rows:
        others = (each for each, _ in rows if each.kind == own.kind and each is not own)
        guessed = routing.surprises_near(own.place, others) or [routing.Guess(0, -math.inf)] * 3
        for guess, surprise, speed_up in zip(guessed, own.surprises, speed_ups, strict=True):
            (taken if speed_up * math.exp(guess.cautious - surprise) >= 1 else left).append(
                speed_up
            )
    slow, missed = sum(each < 1 / 1.15 for each in taken), sum(each > 1.15 for each in left)
    print(f"{len(rows)} convolutions, each with three passes that are routed from the others:")
    print(f"{len(taken)} are ours, of which {slow} take over 1.15 times torch's time.")
    print(f"{len(left)} are torch's, of which {missed} take over 1.15 times ours.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=1800, metavar="N", help="random shapes")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument(
        "--blend", action="store_true", help="average with the table's timings, from another CPU"
    )
    arguments = parser.parse_args()
    count, table = arguments.random, routing.FOLDER / f"{library.isa()}.csv"
    if arguments.blend and not table.exists():
        parser.error(f"there is no table for {library.isa()} to blend with")
    os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")
    arena.serve_torch(True, keep_idle=False)
    planning.least_gain = Gain.ALONE
    more = [Family(name, partial(from_torchvision, name), (8, 3, 224, 224)) for name in MORE_MODELS]
    real = [
        shape
        for each in (*FAMILIES.values(), *SIGNALS.values(), *more)
        for shape in shapes_of(each)
    ]
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    found: dict[object, list[Row]] = defaultdict(list)
    usual, tiny = random_shapes(1e-3, 0.4), random_shapes(0, 1e-3)
    shapes = list(dict.fromkeys([*real, *islice(usual, count), *islice(tiny, count // 2)]))
    # Some are timed again, for those who turn Winograd's transforms off.
    cases = [*product(shapes, [True]), *product(shapes[::5], [False])]
    # A machine's speed drifts for seconds at a time, so the timings of one shape lie far apart.
    for shape, transforms in progress(cases * arguments.rounds):
        winograd.allow_everywhere(transforms)
        for memory_format in filter(None, (torch.contiguous_format, formats.get(len(shape.input)))):
            if (row := timed(shape, memory_format)) is not None:
                found[row[0][:2]].append(row)
    rows = list(map(median_of, found.values()))
    lines = [line for line, _ in rows]
    if arguments.blend:
        lines = blended(lines, table)
    table.write_text("".join(sorted(line.line() + "\n" for line in lines)))
    report(rows)


if __name__ == "__main__":
    main()
