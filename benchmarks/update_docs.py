"""Rewrites the docs' figures from the recorded run in benchmarks/results.

A block is the text between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from mkldnn_bn._cli import info
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench import present
from mkldnn_bn.bench.cases import LAYOUTS
from mkldnn_bn.bench.harness import Result, Run

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
MODELS = json.loads((RESULTS / "models.json").read_text())
TITLES = {
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "resnet50": "ResNet-50",
    "densenet121": "DenseNet-121",
    "resnet18": "ResNet-18",
    "unet": "UNet",
    "unet_group": "UNet, group norm",
    "unet_3d": "3-D UNet, instance norm",
    "vit_b_32": "ViT-B/32",
    "tuned_nchw": "tuned stock in NCHW",
    "tuned_compiled": "tuned stock, compiled",
    "default": "default stock",
    "tuned": "tuned stock",
    "arena": "the arena alone",
    "enable": "`enable()`",
    "convert": "`enable()` + `convert`",
    "unfused": "ours with `fuse=False`",
    "save_memory": "with `save_memory`",
    "convert_nchw": "ours in NCHW",
}


def load(suite: str) -> list[Result]:
    return Run.load(RESULTS / f"{suite}.json").results


def races(layout: str) -> dict[str, dict[str, Any]]:
    """Each model's contenders, with their speed-up and their peak memory over the baseline's."""
    found = {TITLES[r["model"]]: r["contenders"] for r in MODELS["races"] if r["layout"] == layout}
    for contenders in found.values():
        first = next(iter(contenders.values()))
        baseline = min(first, contenders.get("tuned_nchw", first), key=lambda each: each["seconds"])
        for each in contenders.values():
            each.update(
                speed=baseline["seconds"] / each["seconds"],
                memory=each["peak_mib"] / baseline["peak_mib"],
                is_baseline=each is baseline,
            )
    return found


def step_cell(contender: dict[str, Any] | None) -> str:
    if contender is None:
        return "not run"
    if contender["is_baseline"]:
        return "{seconds:.2f} s ({spread:.0%}), {peak_mib:.0f} MiB".format(**contender)
    return "{speed:.2f}x ({spread:.0%}), {memory:.2f}x".format(**contender)


def steps(layout: str) -> str:
    names = list(next(iter(races(layout).values())))
    rows = [["speed-up (spread), peak memory", *(TITLES[name] for name in names)]]
    for model, contenders in races(layout).items():
        rows.append([model, *(step_cell(contenders.get(name)) for name in names)])
    return format_table(rows)


def headline() -> str:
    heads = ["over default stock", "over tuned stock", "over compiled stock"]
    rows = [["Speed-up of a training step", *heads, "peak memory over tuned stock"]]
    layouts = [races(layout) for layout in ("nchw", "channels_last", "compiled")]
    for model, tuned in layouts[1].items():
        figures = [
            *(each[model]["convert"]["speed"] for each in layouts),
            tuned["convert"]["memory"],
        ]
        rows.append([model, *(f"{figure:.2f}x" for figure in figures)])
    return format_table(rows)


def chart(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = {"nchw": "default", "channels_last": "tuned", "compiled": "compiled"}
    for axes, layout in zip(figure.subplots(1, 3, sharex=True, sharey=True), panels, strict=True):
        models = dict(reversed(races(layout).items()))
        bars = axes.barh(list(models), [each["convert"]["speed"] for each in models.values()])
        axes.bar_label(bars, fmt="%.2fx", size=9, padding=2)
        axes.axvline(1, color="black", linewidth=1, linestyle="--")
        axes.set(title=f"Speed-up over {panels[layout]} stock", xmargin=0.2)
    figure.supxlabel(present.title(MODELS["environment"]), size=9)
    figure.savefig(path, dpi=100)


def by_layout(lines: dict[str, list[Result]]) -> str:
    rows = [["Forward + backward, speed-up", "NCHW", "channels-last", "blocked"]]
    for title, results in lines.items():
        groups = ([r for r in results if r.case.layout == layout] for layout in LAYOUTS)
        rows.append(
            [title, *(f"{present.mean_ratio(g, 'stock'):.2f}x" if g else "" for g in groups)]
        )
    return format_table(rows)


def layers() -> str:
    titles = {"resnet": "", "relu": " + ReLU", "silu": " + SiLU", "bfloat16": ", bfloat16"}
    lines = {f"Batch norm{title}, over tuned stock": load(suite) for suite, title in titles.items()}
    return by_layout({**lines, "Batch norm, over default stock": load("default")})


def lowest(suite: str) -> str:
    """Each contender's geometric mean, and in brackets the shape where we do worst against it."""
    groups = present.grouped(load(suite))
    names = present.peers(load(suite))
    rows = [["their time over ours: mean (lowest)", *names]]
    for group, members in groups.items():
        rows.append([group])
        for name in names:
            mean = present.mean_ratio(members, name)
            worst = min(result.ratio(name) for result in members) if mean else 0
            rows[-1].append(f"{mean:.2f}x ({worst:.2f}x)" if mean else "cannot run")
    return format_table(rows)


def opaque() -> str:
    results = load("blocked")
    ratios = [result.ratio("ours_on_mkldnn") / result.ratio("mkldnn") for result in results]
    return (
        f"On `to_mkldnn()` tensors we are slower: our time is {geometric_mean(ratios):.2f}x "
        "stock's in the mean, and "
        f"{max(ratios):.2f}x on the worst shape."
    )


def machine() -> str:
    facts = Run.load(RESULTS / "default.json").environment
    facts["torch"] += f" for layers, {MODELS['environment']['torch']} for whole steps"
    del facts["allocator"]
    return f"```text\n{info.describe(facts)}\n```"


def block(name: str) -> str:
    writers = {each.__name__: each for each in (headline, layers, opaque, machine)}
    if name in writers:
        return writers[name]()
    if name.startswith("steps_"):
        return steps(name.removeprefix("steps_"))
    if (RESULTS / f"{name}.json").exists():
        return lowest(name)
    text = (RESULTS / f"{name}.md").read_text()
    return text[text.index("|") :].strip()


def main() -> None:
    stale = []
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        old = page.read_text()
        new = BLOCK.sub(lambda match: f"{match[1]}{block(match[2])}\n{match[3]}", old)
        if "--check" not in sys.argv:
            page.write_text(new)
        elif new != old:
            stale.append(page.name)
    if stale:
        sys.exit(f"These pages differ from the recorded results: {', '.join(stale)}")
    if "--check" not in sys.argv:
        chart(ROOT / "docs/speedup.png")


if __name__ == "__main__":
    main()
