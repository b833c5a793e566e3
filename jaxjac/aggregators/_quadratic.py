"""Two quadratic programs in a Gramian G, in plain JAX. Both loops have a bound on their steps."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

STRIDE = 8  # steps between tests for convergence


def dual_projections(gramian: jax.Array, bounds: jax.Array, ridge: float) -> jax.Array:
    """For each column u of `bounds`, the v ≥ u that minimizes vᵀ (G + ridge I) v.

    Then `v @ J` is the projection of `u @ J` onto the cone {d: J d ≥ 0}.

    With H = G + ridge I, the slacks v - u and H v are not negative, and never both positive. So
    they can be written as |x| + x and ρ (|x| - x), which leaves x = C |x| - c (the modulus method).
    For ρ the geometric mean of H's extreme eigenvalues, that map contracts by (√κ - 1) / (√κ + 1),
    and the ridge bounds the condition number κ. One step is one matrix product for all columns,
    where pivoting would factor a matrix for each.
    """
    values, vectors = jnp.linalg.eigh(gramian)
    values, eps = jnp.maximum(values, 0) + ridge, float(jnp.finfo(gramian.dtype).eps)
    rho = jnp.sqrt(values[0] * values[-1])
    cayley = (vectors * ((rho - values) / (rho + values))[None]) @ vectors.T
    offset = (vectors * (values / (rho + values))[None]) @ (vectors.T @ bounds)
    rate = (rho - values[0]) / (rho + values[0])

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x = before = state[0]
        for _ in range(STRIDE):
            x = cayley @ abs(x) - offset
        # Bounds on the error: from the rate alone, and from the last change.
        error = jnp.minimum(state[1] * rate**STRIDE, abs(x - before).max())
        return x, error

    start = -offset, 1 / (1 - rate)
    x, _ = lax.while_loop(lambda state: state[1] > eps, advance, start)
    return bounds + abs(x) + x


def min_norm(gramian: jax.Array, start: jax.Array | None = None) -> jax.Array:
    """The weights w on the simplex that minimize wᵀ G w.

    They are proportional to the z ≥ 0 that minimizes zᵀ (G + c) z / 2 - sum(z), for any number
    c > 0. That is solved by Lawson and Hanson's active-set method, which only frees independent
    columns, and so copes with a singular G.
    """
    m, eps = len(gramian), float(jnp.finfo(gramian.dtype).eps)
    squares = jnp.maximum(gramian.diagonal(), 0)
    c = jnp.where(squares.min() > 0, squares.min(), 1)
    scales = jnp.sqrt(squares + c)  # gradients may differ in length by many orders
    matrix, target = (gramian + c) / scales[:, None] / scales[None], scales.min() / scales
    identity, index = jnp.eye(m, dtype=gramian.dtype), jnp.arange(m)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        z, free, steps = state
        system = jnp.where(free[:, None] & free[None], matrix + 2 * eps * identity, identity)
        goal = jnp.linalg.solve(system, jnp.where(free, target, 0))
        # Go toward the minimum over the free variables, until one of them reaches zero.
        blocked = free & (goal <= 0)
        reach = jnp.where(blocked, jnp.where(z > 0, z / (z - goal), 0), 1)
        moved = jnp.where(blocked & (reach == reach.min()), 0, z + reach.min() * (goal - z))
        stuck = (reach.min() == 0) | ~jnp.isfinite(goal).all()  # what is left to gain is rounding
        z = jnp.where(stuck, z, jnp.maximum(moved, 0))
        # If none did, free the variable that promises most.
        gain = jnp.where(z > 0, 0, target - matrix @ z - 4 * eps * (target + abs(matrix) @ z))
        enters = (index == gain.argmax()) & (gain > 0) & ~blocked.any()
        done = stuck | ~(blocked | enters).any()
        return z, (z > 0) | enters, jnp.where(done, 0, steps - 1)

    shortest = (squares == squares.min()).astype(gramian.dtype)
    z = (index == squares.argmin()).astype(gramian.dtype) if start is None else start * scales
    steps = jnp.where(squares.min() > 0, 10 * m, 0)
    z = lax.while_loop(lambda state: state[2] > 0, step, (z / z.sum(), z > 0, steps))[0]
    weights = jnp.where(squares.min() > 0, z / scales, shortest)
    return weights / weights.sum()
