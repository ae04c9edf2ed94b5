"""What this installation runs on."""

from __future__ import annotations

import os
import platform
from pathlib import Path

import torch

from .. import _native, _overrides
from .._version import __version__


def _lines(path: str) -> list[str]:
    try:
        return Path(path).read_text().splitlines()
    except OSError:
        return []


def _cpu() -> str:
    names = [line.partition(":")[2] for line in _lines("/proc/cpuinfo") if "model name" in line]
    return names[0].strip() if names else platform.machine()


def openmp_runtimes() -> list[str]:
    """The OpenMP libraries that the process has loaded. Two would compete for the cores."""
    paths = {line.split(maxsplit=5)[-1] for line in _lines("/proc/self/maps")}
    return sorted(p for p in paths if Path(p).name.startswith(("libgomp", "libomp", "libiomp")))


def environment() -> dict[str, str]:
    return {
        "mkldnn_bn": __version__,
        "torch": str(torch.__version__),
        "oneDNN": _native.onednn_version() or "none: this build has the simd engine alone",
        "Python": platform.python_version(),
        "CPU": f"{_cpu()}, {len(os.sched_getaffinity(0))} logical cores available",
        "instruction set": _native.isa(),
        "threads": str(torch.get_num_threads()),
    }


def describe(facts: dict[str, str]) -> str:
    return "\n".join(f"{name + ':':<17}{value}" for name, value in facts.items())


def report() -> str:
    failure, limit = _native.arena.install(), _native.cache_info().limit_bytes
    ops, masks = map(_overrides.obstacle, ("norms", "dropout"))
    extra = {
        "enable()": f"leaves torch's ops alone: {ops}" if ops else "runs under torch's ops",
        "dropout": f"stays torch's: {masks}" if masks else "our masks are torch's own",
        "OpenMP runtime": ", ".join(openmp_runtimes()) or "not found",
        "arena": f"not in use: {failure}" if failure else f"keeps up to {limit >> 20} MiB idle",
    }
    return describe({**environment(), **extra})
