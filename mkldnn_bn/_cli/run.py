"""`python -m mkldnn_bn run`: `enable()`, and then a program as `python` would start it."""

from __future__ import annotations

import argparse
import builtins
import multiprocessing
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .. import process

USAGE = "python -m mkldnn_bn run (SCRIPT | -m MODULE) [ARGS ...]"


class _EnableInWorkers:
    """A spawned worker unpickles its parent's settings before it runs anything."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _enable, ()


def _enable() -> _EnableInWorkers:
    process.enable()
    return _EnableInWorkers()


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    as_module = arguments[:1] == ["-m"]
    target, *rest = arguments[as_module:] or [""]
    if not target or target.startswith("-"):
        parser.parse_args(arguments[:1])  # which answers --help
        parser.error("give a script, or -m and a module")
    if not as_module and not os.access(target, os.R_OK):
        parser.error(f"cannot open {target!r}")

    multiprocessing.current_process()._config["mkldnn_bn"] = _enable()  # type: ignore[attr-defined]
    # Not `runpy.run_path`, which takes the program's `__main__` away again before its threads and
    # exit handlers have run.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = [target, *rest]
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if as_module:
        run_as_main(target)
        return
    path = os.path.abspath(target)
    has_start = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if pkgutil.get_importer(path) is not None:  # a folder or an archive
        sys.path[:has_start] = [path]
        run_as_main("__main__", alter_argv=False)
        return
    sys.path[:has_start] = [os.path.dirname(os.path.realpath(path))] * has_start
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
