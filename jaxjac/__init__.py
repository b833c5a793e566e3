"""Sparse Jacobians in JAX."""

from ._errors import SparsityError, SparsityWarning
from ._operators import BandedOperator, SparseOperator, TridiagonalOperator
from ._pattern import Pattern

__all__ = [
    "BandedOperator",
    "Pattern",
    "SparseOperator",
    "SparsityError",
    "SparsityWarning",
    "TridiagonalOperator",
]
