"""`verify`, which checks each call of our kernels against float64."""

from .report import Verification
from .verifier import Verifier, verify

__all__ = ["Verification", "Verifier", "verify"]
