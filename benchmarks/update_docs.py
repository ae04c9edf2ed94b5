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
from mkldnn_bn.bench.cases import FORMATS
from mkldnn_bn.bench.harness import Result, Run

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The whole steps of each instruction set. The first is that of all other figures too.
MODELS = {
    isa: json.loads((RESULTS / f"models_{isa}.json").read_text()) for isa in ("avx512", "avx2")
}
HEADLINES = [
    *("resnet18", "resnet50", "densenet121", "mobilenet_v2", "unet", "yolo11n"),
    *("inception_time", "vit_b_32", "resnet18_autocast", "lenet"),
]
FURTHER = {
    "default": "default stock",
    "convert+hooks": "converted, with a hook on every module",
    "enable+meta_tensor": "`enable()`, on `MetaTensor`s",
    "tuned+channels_last+compiled": "tuned stock, compiled",
    "enable+channels_last+compiled": "`enable()`, compiled",
}
# Each row of the table of layers: its suite, its baseline, and which of the suite's cases it takes.
LAYERS: dict[str, tuple[str, str, dict[str, str | None]]] = {
    "Batch norm": ("resnet", "stock", {}),
    "Batch norm + ReLU": ("relu", "stock", {}),
    "Batch norm + SiLU": ("silu", "stock", {}),
    "Batch norm, bfloat16": ("bfloat16", "stock", {}),
    "Batch norm, frozen": ("inference", "stock", {"mode": "frozen"}),
    "Batch norm, eval forward": ("inference", "stock", {"mode": "eval"}),
    "Batch norm, over default stock": ("default", "stock", {}),
    "Batch norm, over compiled stock": ("peers", "compile", {}),
    "Group norm": ("norms", "stock", {"norm": "group", "activation": None}),
    "Group norm + SiLU": ("norms", "stock", {"norm": "group", "activation": "silu"}),
    "Instance norm + LeakyReLU": ("norms", "stock", {"norm": "instance"}),
    "Ghost batches": ("norms", "stock", {"norm": "ghost"}),
    "A mask": ("norms", "stock", {"norm": "masked"}),
    "Small inputs": ("small", "stock", {"activation": None}),
    "Small inputs + ReLU": ("small", "stock", {"activation": "relu"}),
}


def load(suite: str) -> list[Result]:
    return Run.load(RESULTS / f"{suite}.json").results


def races(isa: str = "avx512") -> dict[str, dict[str, Any]]:
    """Each model's contenders, with their speed-up and their peak memory over the baseline's."""
    found = {FAMILIES[race["model"]].title: race["contenders"] for race in MODELS[isa]["races"]}
    for contenders in found.values():
        baseline = contenders["baseline"] = faster_layout(contenders, "tuned")
        for each in contenders.values():
            each["speed"] = baseline["seconds"] / each["seconds"]
            each["memory"] = each["peak_mib"] / baseline["peak_mib"]
    return found


def faster_layout(contenders: dict[str, Any], name: str) -> dict[str, Any]:
    both = (contenders[name], contenders.get(f"{name}+channels_last", contenders[name]))
    return min(both, key=lambda each: each["seconds"])  # type: ignore[no-any-return]


def cell(contender: dict[str, Any]) -> str:
    return "{speed:.2f}x ({spread:.0%}), {memory:.2f}x".format(**contender)


def both_ways(contenders: dict[str, Any]) -> str:
    """The speed-ups of the unchanged script and of the converted model."""
    both = (contenders["enable"], faster_layout(contenders, "convert"))
    return ", ".join(f"{each['speed']:.2f}x" for each in both)


def steps() -> str:
    heads = ["tuned stock", "`enable()`, NCHW", "converted"]
    rows = [["speed-up (spread), peak memory", *heads, "over 0.2.0", "autocast"]]
    for model, each in races().items():
        stock = "{seconds:.3g} s ({spread:.0%}), {peak_mib:.0f} MiB".format(**each["baseline"])
        ours, released = with_and_without(each, "released")[::-1]
        gain = f"{released['seconds'] / ours['seconds']:.2f}x"
        pair = with_and_without(each, "autocast")
        in_half = [f"{pair[0][key] / pair[1][key]:.2f}x" for key in ("speed", "memory") if pair]
        cells = (cell(each["enable"]), cell(faster_layout(each, "convert")))
        rows.append([model, stock, *cells, gain, ", ".join(in_half)])
    return format_table(rows)


def with_and_without(contenders: dict[str, Any], trait: str) -> list[Any]:
    """The contender that has this trait, and its twin that lacks it. Empty if there is none."""
    names = [name for name in contenders if name.endswith(f"+{trait}")]
    return [contenders[each] for name in names for each in (name, name.removesuffix(f"+{trait}"))]


def further() -> str:
    rows = [["model", "contender", "speed-up (spread), peak memory"]]
    for model, each in races().items():
        rows += [
            [model, title, cell(each[name])] for name, title in FURTHER.items() if name in each
        ]
    return format_table(rows)


def headline() -> str:
    rows = [["Speed-up of a step: unchanged script, converted", "AVX-512", "AVX2", "peak memory"]]
    every = [races(isa) for isa in MODELS]
    for model in (FAMILIES[name].title for name in HEADLINES):
        memory = faster_layout(every[0][model], "convert")["memory"]
        rows.append([model, *(both_ways(each[model]) for each in every), f"{memory:.2f}x"])
    return format_table(rows)


def mean_and_lowest(results: list[Result], peer: str) -> str:
    lowest = min(result.ratio(peer) for result in results)
    return f"{present.mean_ratio(results, peer):.2f}x ({lowest:.2f}x)"


def layers() -> str:
    rows = [["speed-up: mean (worst shape)", "NCHW", "channels-last"]]
    for title, (suite, peer, traits) in LAYERS.items():
        chosen = [r for r in load(suite) if all(getattr(r.case, k) == v for k, v in traits.items())]
        groups = ([r for r in chosen if r.case.layout == layout] for layout in FORMATS)
        rows.append([title, *(mean_and_lowest(group, peer) for group in groups)])
    return format_table(rows)


def blocked() -> str:
    results = load("blocked")
    ratios = [result.ratio("ours_on_mkldnn") / result.ratio("mkldnn") for result in results]
    speed_up = mean_and_lowest(results, "stock")
    return (
        f"On a `BlockedTensor` the speed-up over stock's NCHW is {speed_up}.\n"
        f"On `to_mkldnn()` tensors we take {geometric_mean(ratios):.2f} times stock's time "
        f"in the mean, and {max(ratios):.2f} times on the worst shape."
    )


def machine() -> str:
    runs = {
        "Layers": Run.load(RESULTS / "default.json").environment,
        "Whole steps": MODELS["avx512"]["environment"],
        "README's AVX2": MODELS["avx2"]["environment"],
    }
    line = "- {0}: version {mkldnn_bn}, torch {torch}, {instruction set}."
    return "\n".join(line.format(title, **run) for title, run in runs.items())


def block(name: str) -> str:
    writers = {each.__name__: each for each in (headline, steps, further, layers, blocked, machine)}
    if name in writers:
        return writers[name]()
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
