"""Rewrites the docs' figures from the recorded run in benchmarks/results.

A block is the text between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import re
import sys
from pathlib import Path
from statistics import geometric_mean

from mkldnn_bn._cli import info
from mkldnn_bn._core.table import format_table
from mkldnn_bn.bench import present
from mkldnn_bn.bench.cases import LAYOUTS
from mkldnn_bn.bench.harness import Result, Run

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
HEADLINES = {"headline": RESULTS, "avx512": RESULTS / "avx512"}
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(suite: str, folder: Path = RESULTS) -> list[Result]:
    return Run.load(folder / f"{suite}.json").results


def headline(folder: Path) -> str:
    resnet, tuned = load("resnet", folder), load("tuned", folder)
    lines = [
        ("Batch norm", resnet, "stock"),
        ("Batch norm + ReLU", load("relu", folder), "stock"),
        ("Batch norm, bfloat16", load("bfloat16", folder), "stock"),
        ("Batch norm, tuned allocator", [r for r in tuned if not r.case.activation], "stock"),
        ("Batch norm + ReLU, tuned allocator", [r for r in tuned if r.case.activation], "stock"),
        ("Our batch norm's time over the memory floor", resnet, "floor"),
    ]
    rows = [["Speed-up over stock, forward + backward", "NCHW", "channels-last", "blocked"]]
    for title, results, name in lines:
        rows.append([title])
        for layout in LAYOUTS:
            members = [result for result in results if result.case.layout == layout]
            ratio = present.mean_ratio(members, name) if members else None
            rows[-1].append(f"{1 / ratio if name == 'floor' else ratio:.2f}x" if ratio else "")
    return format_table(rows)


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
        f"On those tensors our time is {geometric_mean(ratios):.2f}x stock's in the mean, and "
        f"{max(ratios):.2f}x on the worst shape."
    )


def block(name: str) -> str:
    if name in HEADLINES:
        return headline(HEADLINES[name])
    if name == "opaque":
        return opaque()
    if name == "machine":
        return f"```text\n{info.describe(Run.load(RESULTS / 'resnet.json').environment)}\n```"
    if name in ("resnet", "shapes"):
        return present.details(load(name))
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
        present.chart(Run.load(RESULTS / "resnet.json"), ROOT / "docs/speedup.png")


if __name__ == "__main__":
    main()
