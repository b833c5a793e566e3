"""Sparse Jacobians in JAX."""

import importlib
from typing import Any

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

# These load on first use, as most of them import optimistix, diffrax or optax.
_LAZY = {
    "._nonlinear": ("least_squares", "root_find"),
    "._ode": ("Rosenbrock", "diffeqsolve"),
    "._parameters": ("aggregated_grad", "gramian", "jac_to_grad", "sample_jacobian"),
}


def __getattr__(name: str) -> Any:
    if name in ("aggregators", "galerkin"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
