"""The only importer of the native module, and the only code that touches a pointer."""

from .arena import cache_info, empty_cache
from .library import best_block, isa, onednn_version
from .memory import Geometry, geometry_of, increment, layout_name, memory_format_of, relayout
from .plans import Step, backward, forward, locate_vectors, plan

__all__ = [
    "Geometry",
    "Step",
    "backward",
    "best_block",
    "cache_info",
    "empty_cache",
    "forward",
    "geometry_of",
    "increment",
    "isa",
    "layout_name",
    "locate_vectors",
    "memory_format_of",
    "onednn_version",
    "plan",
    "relayout",
]
