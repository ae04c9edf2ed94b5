"""Finds torch's private names. One that is missing costs what needs it, and never the import."""

from __future__ import annotations

import pkgutil
from typing import Any, NoReturn


class Missing:
    """Stands in for a name that this torch lacks."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"This needs {self.path}, which this version of torch does not have. Use a torch that "
            "this release of mkldnn_bn was tested with."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def private(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return Missing(path)


def missing(*values: Any) -> list[str]:
    return [value.path for value in values if isinstance(value, Missing)]
