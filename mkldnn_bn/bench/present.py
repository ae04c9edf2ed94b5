"""Tables and a chart of benchmark results."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from .._core.table import format_table
from .comparison import Comparison
from .harness import Result, Run
from .scaling import Scaling

LEGEND = (
    "Ratios under a peer's name are its time over ours, so above 1 we are faster; blocked is\n"
    "compared with stock NCHW. 'spread' is the interquartile range of our times and of stock's.\n"
    "mkldnn: stock on to_mkldnn() tensors. onednn, simd: our layer with that engine forced."
)


def peers(results: Sequence[Result]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.timings)
    return [name for name in names if name not in ("ours", "floor")]


def grouped(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.case.group(), []).append(result)
    return groups


def mean_ratio(results: Sequence[Result], name: str) -> float | None:
    if not all(name in result.timings for result in results):
        return None
    return geometric_mean(result.ratio(name) for result in results)


def _ratios(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    floor = mean_ratio(results, "floor")
    ratios = [*(mean_ratio(results, name) for name in names), floor and 1 / floor]
    return ["-" if ratio is None else f"{ratio:.2f}x" for ratio in ratios]


def details(results: Sequence[Result]) -> str:
    names = peers(results)
    rows = [["case", "ours ms", "stock ms", "floor ms", "spread", *names, "ours / floor"]]
    for result in results:
        ours, stock, floor = (result.timings[name] for name in ("ours", "stock", "floor"))
        times = [f"{timing.seconds * 1e3:.3f}" for timing in (ours, stock, floor)]
        spread = f"{ours.spread:.0%}, {stock.spread:.0%}"
        rows.append([str(result.case), *times, spread, *_ratios([result], names)])
    return format_table(rows)


def summary(results: Sequence[Result]) -> str:
    names = peers(results)
    rows = [["geometric mean", *names, "ours / floor"]]
    rows += [[group, *_ratios(members, names)] for group, members in grouped(results).items()]
    return format_table(rows)


def chart(run: Run, path: Path) -> None:
    """Draws each shape's speed-up over stock. Needs matplotlib."""
    from matplotlib.figure import Figure

    groups = grouped(run.results)
    shapes = list(dict.fromkeys(result.case.shape for result in run.results))
    figure = Figure(figsize=(max(7.0, 1.1 * len(shapes)), 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(groups)
    for index, (group, members) in enumerate(groups.items()):
        places = [shapes.index(r.case.shape) - 0.4 + (index + 0.5) * width for r in members]
        label = f"{group} (mean {mean_ratio(members, 'stock'):.1f}x)"
        axes.bar(places, [result.ratio("stock") for result in members], width, label=label)
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    labels = ["x".join(map(str, shape)) for shape in shapes]
    axes.set_xticks(range(len(shapes)), labels, rotation=20, ha="right")
    axes.set_ylabel("speed-up over stock PyTorch")
    axes.set_title(title(run.environment), size=10)
    figure.legend(loc="outside lower center", ncols=min(3, len(groups)), frameon=False)
    figure.savefig(path, dpi=110)


def model_chart(comparison: Comparison, path: Path) -> None:
    """Draws each variant's step time and peak memory. Needs matplotlib."""
    from matplotlib.figure import Figure

    timed = [(row, row.timing) for row in comparison if row.timing is not None]
    names = [row.name + " (disagrees)" * bool(row.problem) for row, _ in timed]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True)
    bars = times.barh(names, [timing.seconds * 1e3 for _, timing in timed])
    times.bar_label(bars, [f"{comparison.speedup(row):.2f}x" for row, _ in timed], padding=3)
    times.set(xlabel="forward + backward, ms", xmargin=0.15)
    times.invert_yaxis()
    memory.barh(names, [row.peak_bytes / 2**20 for row, _ in timed], color="C1")
    memory.set_xlabel("peak tensor memory, MiB")
    figure.suptitle(title(comparison.environment), size=10)
    figure.savefig(path, dpi=110)


def scaling_chart(scaling: Scaling, path: Path) -> None:
    """Draws stock's steps per second and the best variant's, by threads. Needs matplotlib."""
    from matplotlib.figure import Figure

    figure, points = Figure(figsize=(6, 3.6), layout="constrained"), scaling.points()
    axes = figure.subplots()
    threads = [point[0] for point in points]
    axes.plot(threads, [1 / point[1] for point in points], "o-", label="stock")
    axes.plot(threads, [1 / point[2] for point in points], "o-", label="best variant")
    axes.set(xlabel="threads", ylabel="steps per second", ylim=(0, None))
    axes.legend(frameon=False)
    figure.suptitle(title(scaling.environment), size=10)
    figure.savefig(path, dpi=110)


def title(facts: dict[str, str]) -> str:
    return f"{facts['CPU']}, {facts['instruction set']}, torch {facts['torch']}"
