"""What the transforms return: three lineax operators, and BCOO matrices."""

from . import protocol  # noqa: F401  (registers the operators with lineax)
from .bands import TRIDIAGONAL, BandedOperator, TridiagonalOperator
from .base import Operator, Signature
from .sparse import SparseOperator

__all__ = [
    "TRIDIAGONAL",
    "BandedOperator",
    "Operator",
    "Signature",
    "SparseOperator",
    "TridiagonalOperator",
]
