"""Sparse Jacobians in JAX."""

from ._color import Coloring, color
from ._errors import SparsityError, SparsityWarning
from ._explain import explain, spy
from ._operators import BandedOperator, SparseOperator, TridiagonalOperator
from ._operators.convert import as_operator
from ._pattern import Pattern
from ._solve import SparseSolver, solve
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
    "SparseSolver",
    "SparsityError",
    "SparsityWarning",
    "TridiagonalOperator",
    "as_operator",
    "color",
    "explain",
    "hessian_sparsity",
    "jacobian_sparsity",
    "solve",
    "sparse_hessian",
    "sparse_jacfwd",
    "sparse_jacobian",
    "sparse_jacrev",
    "spy",
]
