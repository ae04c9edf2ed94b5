"""`python -m mkldnn_bn run`: a program as `python` would start it, with `enable()` once it imports
torch. Nothing here may import torch, or the rest of the package."""

import builtins
import os
import runpy
import sys
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader
from importlib.util import MAGIC_NUMBER
from types import ModuleType

from .startup import sitecustomize

USAGE = "python -m mkldnn_bn run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
SUMMARY = "start a program with enable() on"
_OPTIONS = {
    "--verbose": "say what was enabled, and what ran",
    "--verify": "check the first calls of each shape against float64, and report at the end",
    "--no-winograd": "compute no convolution through Winograd's transforms",
    "--no-convolutions": "leave torch's convolutions to torch",
    "--no-norms": "leave torch's norms to torch",
    "--no-dropout": "leave dropout's masks to torch",
    "--no-arena": "leave torch's memory to its own allocator",
}


def _refuse(arguments: list[str], message: str) -> None:
    import argparse

    parser = argparse.ArgumentParser("python -m mkldnn_bn run", USAGE, SUMMARY)
    for option, meaning in _OPTIONS.items():
        parser.add_argument(option, action="store_true", help=meaning)
    parser.parse_args(arguments)  # which answers --help
    parser.error(message)


def _watch_for_torch(options: list[str]) -> None:
    """In this process, and in every Python that it starts."""
    os.environ[sitecustomize.VARIABLE] = f"{' '.join(options)}:{sys.prefix}"
    folders = [sitecustomize.FOLDER, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if "torch" in sys.modules:  # `main` was called by a program of the user's
        from . import enabling

        return enabling.start(options)
    # The package has not been set up, so the program's own import must start afresh.
    for name in [name for name in sys.modules if name.partition(".")[0] == "mkldnn_bn"]:
        del sys.modules[name]
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__module__ != "sitecustomize"]
    sitecustomize.watch()


def run(arguments: list[str]) -> None:
    count = next((i for i, each in enumerate(arguments) if each not in _OPTIONS), len(arguments))
    options, arguments = arguments[:count], arguments[count:]
    if arguments and arguments[0].startswith("-m") and (module := arguments[0][2:]):
        arguments = ["-m", module, *arguments[1:]]
    as_module = arguments[:1] == ["-m"]
    target, *rest = arguments[as_module:] or [""]
    if not target or target.startswith("-"):
        _refuse(arguments[:1], "give a script, or -m and a module")
    if not as_module and not os.access(target, os.R_OK):
        _refuse([], f"cannot open {target!r}")

    _watch_for_torch(options)
    # Not `runpy.run_path`, which takes the program's `__main__` away again before its threads and
    # exit handlers have run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=builtins)
    sys.argv = [target, *rest]
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if as_module:
        run_as_main(target)
        return
    path = os.path.join(os.getcwd(), target)  # not normalised: `link/..` is not where `link` lies
    has_start = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if os.path.isdir(path) or PathFinder.find_spec("__main__", [path]):  # a folder or an archive
        sys.path[:has_start] = [path]
        run_as_main("__main__", alter_argv=False)
        return
    sys.path[:has_start] = [os.path.dirname(os.path.realpath(path))] * has_start
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    content = loader.get_data(path)  # once, since it may be a pipe
    if path.endswith(".pyc") or content.startswith(MAGIC_NUMBER[:2]):
        main.__loader__ = compiled = SourcelessFileLoader("__main__", path)
        compiled.exec_module(main)
    else:
        exec(loader.source_to_code(content, path), vars(main))
