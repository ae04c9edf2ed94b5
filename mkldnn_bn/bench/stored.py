"""Reads the JSON that `bench` writes, and names the field that is wrong."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .timing import Timing

# Version 1 holds layers. Version 2 holds the comparison of one model, and version 3 one such for
# each thread count.
LAYERS, MODEL, SCALING = 1, 2, 3


class Fields:
    """A JSON object."""

    def __init__(self, values: Any, place: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{place} must be an object, got {values!r:.60}.")
        self._values, self._place = values, place

    def get(
        self, name: str, *kinds: type | None, valid: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        if name not in self._values:
            raise ValueError(f"{self._place} lacks the field {name!r}.")
        value = self._values[name]
        if value is None and None in kinds:
            return None
        if type(value) not in kinds or not valid(value):
            raise ValueError(f"{self._place} has a bad value in the field {name!r}: {value!r:.60}.")
        return value

    def number(self, name: str, *, positive: bool = False) -> Any:
        return self.get(
            name, int, float, valid=lambda x: 0 <= x < math.inf and (x > 0 or not positive)
        )

    def object(self, name: str) -> Fields:
        return Fields(self.get(name, dict), f"{self._place}: {name}")

    def objects(self, name: str) -> list[Fields]:
        entries = enumerate(self.get(name, list, valid=bool))
        return [Fields(entry, f"{self._place}: {name}[{index}]") for index, entry in entries]

    def texts(self, name: str, *required: str) -> dict[str, str]:
        fields = self.object(name)
        return {key: fields.get(key, str) for key in (*fields.names(), *required)}

    def timing(self, name: str) -> Timing:
        fields = self.object(name)
        return Timing(
            fields.number("seconds", positive=True),
            fields.number("spread"),
            fields.get("samples", int),
        )

    def environment(self) -> dict[str, str]:
        return self.texts("environment", "CPU", "instruction set", "torch")

    def names(self) -> list[str]:
        return list(self._values)


def read(path: Path) -> tuple[int, Fields]:
    """The format's version, and the document."""
    try:
        document = Fields(json.loads(path.read_text()), str(path))
    except (json.JSONDecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a file of benchmark results: {error}.") from error
    version = document.get("format_version", int)
    if version not in (LAYERS, MODEL, SCALING):
        raise ValueError(
            f"{path} has format version {version}, and this release reads {LAYERS} to {SCALING}. "
            "Upgrade mkldnn_bn."
        )
    return version, document


def write(path: Path, version: int, **fields: Any) -> None:
    path.write_text(json.dumps({"format_version": version, **fields}, indent=1) + "\n")
