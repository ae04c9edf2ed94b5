"""Rewrites the docs' figures from the recorded run in benchmarks/results.

A block is the text between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from families import FAMILIES

from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench import present
from mkldnn_bn.bench.cases import LAYOUTS
from mkldnn_bn.bench.harness import Result, Run

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
MODELS = json.loads((RESULTS / "models.json").read_text())
FURTHER = {
    "default": "default stock",
    "convert+hooks": "converted, with a hook on every module",
    "enable+meta_tensor": "`enable()`, on `MetaTensor`s",
    "tuned+channels_last+compiled": "tuned stock, compiled",
    "enable+channels_last+compiled": "`enable()`, compiled",
}


def load(suite: str) -> list[Result]:
    return Run.load(RESULTS / f"{suite}.json").results


def races() -> dict[str, dict[str, Any]]:
    """Each model's contenders, with their speed-up and their peak memory over the baseline's."""
    found = {FAMILIES[race["model"]].title: race["contenders"] for race in MODELS["races"]}
    for contenders in found.values():
        baseline = contenders["baseline"] = faster_layout(contenders, "tuned")
        for each in contenders.values():
            each["speed"] = baseline["seconds"] / each["seconds"]
            each["memory"] = each["peak_mib"] / baseline["peak_mib"]
    return found


def faster_layout(contenders: dict[str, Any], name: str) -> dict[str, Any]:
    both = (contenders[name], contenders.get(f"{name}+channels_last", contenders[name]))
    return min(both, key=lambda each: each["seconds"])  # type: ignore[no-any-return]


def cell(contender: dict[str, Any] | None) -> str:
    return "{speed:.2f}x ({spread:.0%}), {memory:.2f}x".format(**contender) if contender else ""


def steps() -> str:
    heads = ["tuned stock", "`enable()`, NCHW", "converted, NCHW", "converted, channels-last"]
    rows = [["speed-up (spread), peak memory", *heads]]
    for model, each in races().items():
        stock = "{seconds:.3g} s ({spread:.0%}), {peak_mib:.0f} MiB".format(**each["baseline"])
        names = ("enable", "convert", "convert+channels_last")
        rows.append([model, stock, *(cell(each.get(name)) for name in names)])
    return format_table(rows)


def further() -> str:
    rows = [["model", "contender", "speed-up (spread), peak memory"]]
    for model, each in races().items():
        rows += [
            [model, title, cell(each[name])] for name, title in FURTHER.items() if name in each
        ]
    return format_table(rows)


def headlines() -> dict[str, tuple[float, float, float]]:
    found = {}
    for model, each in races().items():
        converted = faster_layout(each, "convert")
        found[model] = (each["enable"]["speed"], converted["speed"], converted["memory"])
    del found[FAMILIES["tiny"].title]
    return found


def headline() -> str:
    rows = [["Speed-up of a training step", "unchanged script", "converted", "its peak memory"]]
    rows += [[model, *(f"{x:.2f}x" for x in figures)] for model, figures in headlines().items()]
    return format_table(rows)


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
    runs = {
        "whole steps": MODELS["environment"],
        "layers": Run.load(RESULTS / "default.json").environment,
    }
    names = [name for name in runs["layers"] if name != "allocator"]
    return format_table(
        [["", *runs], *([name, *(run[name] for run in runs.values())] for name in names)]
    )


def block(name: str) -> str:
    writers = {each.__name__: each for each in (headline, steps, further, layers, opaque, machine)}
    if name in writers:
        return writers[name]()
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


if __name__ == "__main__":
    main()
