"""The answers to lineax's questions about an operator. Structure is read from the pattern."""

import jax
import jax.numpy as jnp
import lineax as lx

from .bands import TRIDIAGONAL, TridiagonalOperator
from .base import Operator


def _is_within(operator: Operator, lowest: float, highest: float) -> bool:
    (m, n), diagonals = operator.pattern.shape, operator.pattern.diagonals
    return m == n and (not diagonals or lowest <= diagonals[0] <= diagonals[-1] <= highest)


@lx.is_diagonal.register
def _is_diagonal(operator: Operator) -> bool:
    """A `TridiagonalOperator` goes to lineax's tridiagonal solver at any size but zero."""
    is_typed = isinstance(operator, TridiagonalOperator) and operator.pattern.nnz > 0
    return _is_within(operator, 0, 0) and not is_typed


@lx.is_tridiagonal.register
def _is_tridiagonal(operator: Operator) -> bool:
    return _is_within(operator, -1, 1)


@lx.is_lower_triangular.register
def _is_lower_triangular(operator: Operator) -> bool:
    return _is_within(operator, -jnp.inf, 0)


@lx.is_upper_triangular.register
def _is_upper_triangular(operator: Operator) -> bool:
    return _is_within(operator, 0, jnp.inf)


@lx.is_symmetric.register
@lx.is_positive_semidefinite.register
@lx.is_negative_semidefinite.register
@lx.has_unit_diagonal.register
def _depends_on_values(operator: Operator) -> bool:
    """Users state these with `lineax.TaggedLinearOperator`."""
    return False


@lx.linearise.register
@lx.materialise.register
def _unchanged(operator: Operator) -> Operator:
    return operator


@lx.conj.register
def _conj(operator: Operator) -> Operator:
    return jax.tree.map(jnp.conj, operator)


@lx.diagonal.register
def _diagonal(operator: Operator) -> jax.Array:
    operator._require_single("lineax")
    return operator._band(range(1)).grid[0, : min(operator.pattern.shape)]


@lx.tridiagonal.register
def _tridiagonal(operator: Operator) -> tuple[jax.Array, jax.Array, jax.Array]:
    operator._require_single("lineax")
    m, n = operator.pattern.shape
    below, main, above = operator._band(TRIDIAGONAL).grid
    return main[:n], below[1 : n + 1], above[: max(min(m, n - 1), 0)]
