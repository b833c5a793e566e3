"""Sparse Jacobians in JAX."""

from ._errors import SparsityError, SparsityWarning
from ._pattern import Pattern

__all__ = [
    "Pattern",
    "SparsityError",
    "SparsityWarning",
]
