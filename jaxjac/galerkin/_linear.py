"""The Jacobian of some rows in θ, with all of its columns or a subset."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._errors import SparsityError
from .._parameters import sample_jacobian
from .._parameters.blocks import Blocks
from .._parameters.iterative import normal_diagonal
from .._parameters.least_squares import least_squares
from .._space import PyTree, cast
from .._trace.call import is_tracer
from ._model import Model, Row
from ._points import as_samples


class Draw(NamedTuple):
    """What stays the same across the stages of one step."""

    points: PyTree
    columns: jax.Array | None


class Jacobian(NamedTuple):
    """From changes of θ to arrays of shape (points, outputs). Columns not chosen count as zero."""

    matrix: Blocks
    columns: jax.Array | None
    n: int  # the number of points
    size: int  # of θ

    @staticmethod
    def of(model: Model, row: Row, theta: jax.Array, draw: Draw) -> "Jacobian":
        J = sample_jacobian(row)(model.space.unravel(theta), as_samples(draw.points))
        matrix = J._matrix if draw.columns is None else Blocks.of(J.columns(draw.columns))
        return Jacobian(matrix, draw.columns, J.out_structure().shape[0], theta.size)

    def mv(self, v: jax.Array) -> jax.Array:
        chosen = v if self.columns is None else v[self.columns]
        return self.matrix.mv(chosen).reshape(self.n, -1)

    def lstsq(self, b: jax.Array, damping: jax.Array) -> jax.Array:
        """The v that minimizes |J v - b|² / points + damping |v|²."""
        v = least_squares(self.matrix, b.ravel(), cast(self.n * damping, b.dtype))
        return v if self.columns is None else jnp.zeros(self.size, v.dtype).at[self.columns].add(v)

    def diagonal(self) -> jax.Array:
        """About the diagonal of JᵀJ / points."""
        return normal_diagonal(self.matrix) / self.n


def checked_columns(columns: Any, size: int) -> int | jax.Array | None:
    """A number of columns to draw, or their indices, or None for all."""
    if columns is None:
        return None
    if isinstance(columns, int | np.integer) and not isinstance(columns, bool):
        if not 1 <= columns <= size:
            raise SparsityError(
                f"columns={columns}, but the model has {size} parameters. Pass a number from 1 to "
                f"{size}, or None for all."
            )
        return operator.index(columns)
    indices = columns if is_tracer(columns) else np.asarray(columns)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise SparsityError(
            "`columns` must be a Python integer or a vector of indices, but has shape "
            f"{indices.shape} and dtype {indices.dtype}. For a mask, pass np.flatnonzero(mask)."
        )
    if not is_tracer(indices) and not -size <= indices.min() <= indices.max() < size:
        raise SparsityError(
            f"The model has {size} parameters, but `columns` runs from {indices.min()} to "
            f"{indices.max()}. It counts the floating-point parameters in ravel_pytree's order."
        )
    return jnp.asarray(indices)


def draw_columns(columns: int | jax.Array | None, size: int, key: jax.Array) -> jax.Array | None:
    if isinstance(columns, int):
        return jax.random.choice(key, size, (columns,), replace=False)
    return columns
