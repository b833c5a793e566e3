"""Sparse Jacobians in JAX."""

from ._color import Coloring, color
from ._errors import SparsityError, SparsityWarning
from ._operators import BandedOperator, SparseOperator, TridiagonalOperator
from ._pattern import Pattern
from ._transforms import (
    hessian_sparsity,
    jacobian_sparsity,
    sparse_hessian,
    sparse_jacfwd,
    sparse_jacobian,
    sparse_jacrev,
)

__all__ = [
    "BandedOperator",
    "Coloring",
    "Pattern",
    "SparseOperator",
    "SparsityError",
    "SparsityWarning",
    "TridiagonalOperator",
    "color",
    "hessian_sparsity",
    "jacobian_sparsity",
    "sparse_hessian",
    "sparse_jacfwd",
    "sparse_jacobian",
    "sparse_jacrev",
]
