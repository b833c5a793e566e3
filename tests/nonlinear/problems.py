"""Small problems, and the references that solutions are compared with."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

TOLERANCES = {"rtol": 1e-11, "atol": 1e-11}
NEWTON = optx.Newton(**TOLERANCES)
LM = optx.LevenbergMarquardt(**TOLERANCES)


def chain(y, p):
    """Tridiagonal, and not symmetric."""
    padded = jnp.pad(y, 1)
    return 0.7 * padded[2:] + padded[:-2] - 3 * y - 0.1 * y**3 + p


def constrained(y, p):
    """The chain, with a multiplier that holds its sum: one dense row and one dense column."""
    return jnp.append(chain(y[:-1], p * jnp.cos(jnp.arange(y.size - 1))) + y[-1], y.sum() - 1)


def smoothing(y, p, square=jnp.square):
    """Tall, with residuals that don't vanish, so that their curvature counts in the Hessian."""
    data = jnp.cos(jnp.arange(y.size, dtype=y.dtype))
    return jnp.tanh(y) - 0.3 * p * data, jnp.diff(y) * (1 + square(y[1:]))


@jax.custom_vjp
def reverse_square(x):
    return x * x


reverse_square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))


def grid_edges(side):
    """The edges of a square grid whose nodes are numbered at random."""
    ids = np.random.default_rng(0).permutation(side**2).reshape(side, side)
    return np.hstack([[x[:-1].ravel(), x[1:].ravel()] for x in (ids, ids.T)])


def network(y, args):
    """Nonlinear flow along edges, with a source at each node."""
    (tail, head), p = args
    flow = jnp.sinh(y[head] - y[tail])
    source = p * jnp.cos(jnp.arange(y.size, dtype=y.dtype))
    return (y - source).at[tail].add(-flow).at[head].add(0.5 * flow)


def has_dense_matrix(lowered, n):
    """Whether the program has an array with two axes of n or more, or with as many elements."""
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", lowered.as_text()))
    return max(np.prod([int(k) for k in shape.split("x")[:-1]]) for shape in shapes) >= n * n


def close(got, want, tolerance=1e-8):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance)
