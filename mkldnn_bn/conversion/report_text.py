"""A printed report. For any model it fits one screen, with what costs most at the top."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .report import Report, Row

T = TypeVar("T")
_WIDTH = 100
# The lines of each section. With their headings, the summary and the suggestions they make 40.
_KIND_LINES, _CONVOLUTION_LINES, _NORM_LINES = 5, 10, 10
_ROUTES = {"fused": "fused", "enable": "through enable()", "torch": "torch's"}


def describe(report: Report) -> str:
    parts = [
        _headline(report),
        _section("Where the time goes:", _kinds(report), _KIND_LINES),
        _section("Convolutions, the slowest first:", _convolutions(report), _CONVOLUTION_LINES),
        _section(_norm_heading(report), _norms(report), _NORM_LINES),
        [line for each in report.suggestions for line in textwrap.wrap(each, _WIDTH)],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _headline(report: Report) -> list[str]:
    if not report.time_shares:
        return ["The step could not be timed."]
    ours, enabled = round(100 * report.our_share), round(100 * report.enabled_share)
    routes = f": {ours - enabled}% in converted code, and {enabled}% through enable()"
    return [
        f"{ours}% of the step's time runs on our kernels{routes * (enabled > 0)}.",
        f"{report.serial_share:.0%} lies between ops, which more cores will not shorten.",
    ]


def _section(heading: str, entries: list[str], room: int) -> list[str]:
    lines: list[str] = []
    for index, entry in enumerate(entries):
        wrapped = textwrap.wrap(entry, _WIDTH, subsequent_indent=" " * 7, max_lines=3)
        if len(lines) + len(wrapped) > room - (index + 1 < len(entries)):
            lines.append(f"       and {len(entries) - index} more, which the Report object has")
            break
        lines += wrapped
    return [heading, *lines] if lines else []


def _grouped(rows: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _named(name: str, count: int) -> str:
    return (repr(name) if name else "(model)") + f" and {count - 1} alike" * (count > 1)


def _kinds(report: Report) -> list[str]:
    largest = list(report.time_shares.items())[:_KIND_LINES]
    return [f"{share:5.0%}  {kind}" for kind, share in largest]


def _convolutions(report: Report) -> list[str]:
    """One that takes a tenth of the step has an entry of its own."""
    rows = sorted((row for row in report.convolutions if row.shape), key=lambda row: -row.share)
    groups = _grouped(
        rows, lambda row: row.name if row.share > 0.1 else (row.route, row.is_split, *row[1:])
    )
    entries = []
    for group in groups:
        first, share = group[0], sum(row.share for row in group)
        other = "ours" if first.route == "torch" else "torch's"
        split = f" (but {other} in backward)" * first.is_split
        how = f"{_ROUTES[first.route]}{split}: {first.reason or first.engine}"
        entries.append((share, f"{_named(first.name, len(group))}, {how}"))
    whole = sum(share for kind, share in report.time_shares.items() if "convolutions" in kind)
    if (rest := whole - sum(row.share for row in rows)) > 0.05:
        entries.append((rest, "calls outside a convolution module, such as F.conv2d"))
    return [f"{share:5.0%}  {text}" for share, text in sorted(entries, reverse=True)]


def _norm_heading(report: Report) -> str:
    return (
        f"Norm layers, the largest first. {report.fused_share:.0%} of their values have a fused "
        "activation or add:"
    )


def _norms(report: Report) -> list[str]:
    groups = _grouped(report.rows, lambda row: (row.kind, row.engine, row.describe(), row.reason))
    groups.sort(key=lambda group: -sum(math.prod(row.shape or [0]) for row in group))
    return [f"       {_norm(first, len(others))}" for first, *others in groups]


def _norm(row: Row, others: int) -> str:
    place = f" on {row.shape}" * (row.shape is not None) + f", and {others} more" * (others > 0)
    text = f"{_named(row.name, 1)}, {row.kind} norm{place}" + ", torch's" * (row.engine == "torch")
    if not row.fused_steps():
        return f"{text}. Not fused: {row.reason}"
    is_stopped = row.reason and not row.stage_after
    return f"{text}. Fused: {row.describe()}" + f". No more, since {row.reason}" * bool(is_stopped)
