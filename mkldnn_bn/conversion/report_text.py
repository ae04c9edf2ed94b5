"""A printed report. For any model it fits one screen, with what costs most at the top."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .report import Report

T = TypeVar("T")
_WIDTH = 100
# The lines of each section. With their headings, the summary and the suggestions they make 40.
_KIND_LINES, _CONVOLUTION_LINES, _NORM_LINES = 5, 11, 11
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
    ours, enabled = report.our_share, report.enabled_share
    return [
        f"{ours:.0%} of the step's time runs on our kernels: {max(ours - enabled, 0):.0%} in "
        f"converted code, and {enabled:.0%} through enable()."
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
    return (name or "(model)") + f" and {count - 1} alike" * (count > 1)


def _kinds(report: Report) -> list[str]:
    largest = list(report.time_shares.items())[:_KIND_LINES]
    return [f"{share:5.0%}  {kind}" for kind, share in largest]


def _convolutions(report: Report) -> list[str]:
    """One that takes a tenth of the step has an entry of its own."""
    rows = sorted(report.convolutions, key=lambda row: -row.share)
    groups = _grouped(rows, lambda row: row.name if row.share > 0.1 else (row.route, *row[1:]))
    entries = []
    for group in sorted(groups, key=lambda group: -sum(row.share for row in group)):
        first, share = group[0], sum(row.share for row in group)
        how = f"{_ROUTES[first.route]}: {first.reason or first.engine}"
        entries.append(f"{share:5.0%}  {_named(first.name, len(group))}, {how}")
    return entries


def _norm_heading(report: Report) -> str:
    return (
        f"Norm layers, the largest first. {report.fused_share:.0%} of their values have a fused "
        "activation or add:"
    )


def _norms(report: Report) -> list[str]:
    groups = _grouped(report.rows, lambda row: (row.kind, row.engine, row.describe()))
    groups.sort(key=lambda group: -sum(math.prod(row.shape or [0]) for row in group))
    return [
        f"       {_named(first.name, 1 + len(others))}, {first.kind} norm"
        + f" on {first.shape}" * (first.shape is not None)
        + (", torch's" if first.engine == "torch" else "")
        + f". Fused: {first.describe()}"
        for first, *others in groups
    ]
