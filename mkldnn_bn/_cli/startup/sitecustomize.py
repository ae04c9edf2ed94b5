"""Calls `enable()` once a program has imported torch, and changes nothing before that.

`run` installs the watcher in its own process. Python imports this file when it starts any further
one. So it imports nothing that a program could want to set up or to shadow.
"""

import os
import sys

VARIABLE = "MKLDNN_BN_RUN"  # the options of `run`, a colon, and the interpreter's prefix
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))


class Watcher:
    """A finder that lets the others find torch, and waits until its import has finished."""

    def __init__(self, options: "list[str]") -> None:
        self._options = options
        self._importing = 0  # mkldnn_bn imports torch, and must have finished too

    def find_spec(self, name: str, path: "Any" = None, target: object = None) -> "Any":
        if name not in ("torch", "mkldnn_bn"):
            return None
        if name == "mkldnn_bn":  # which may have been found through a path that has since gone
            path = [os.path.normpath(os.path.join(FOLDER, "../../.."))]
        others = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        def exec_module(module: object) -> None:
            del loader.exec_module
            self._importing += 1
            try:
                loader.exec_module(module)
                if self._importing == 1 and "torch" in sys.modules and self in sys.meta_path:
                    __import__("mkldnn_bn._cli.enabling", fromlist=["start"]).start(self._options)
                    sys.meta_path.remove(self)
            finally:
                self._importing -= 1

        vars(loader)["exec_module"] = exec_module


def watch() -> None:
    options, _, prefix = os.environ.get(VARIABLE, "").partition(":")
    if prefix == sys.prefix:  # another environment may have another torch
        sys.meta_path.insert(0, Watcher(options.split()))


if __name__ == "sitecustomize":
    watch()
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    del sys.modules[__name__]
    __import__(__name__)  # the one that this file hid. `site` takes an ImportError for none.
