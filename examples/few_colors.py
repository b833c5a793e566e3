"""Two Jacobians that take one or two passes, where dense JAX takes one for each unknown.

Usage: python examples/few_colors.py [n]
"""

import sys

import jax
import jax.numpy as jnp

import jaxjac

jax.config.update("jax_enable_x64", True)


def bidiagonal(u):
    return (0.01 * u**2).at[1:].add(u[:-1] ** 2)


def linear_unit(w, x):
    return w * x


def main(n=36_000):
    u = jnp.linspace(1, 2, n)
    for transform, mode in (jaxjac.sparse_jacfwd, "fwd"), (jaxjac.sparse_jacrev, "rev"):
        B = transform(bidiagonal, format="banded")(u)
        main_diagonal, below = B.bands
        exact = jnp.allclose(main_diagonal, 0.02 * u) and jnp.allclose(below[:-1], 2 * u[:-1])
        colors = jaxjac.color(B.pattern, mode).num_colors
        print(f"bidiagonal, {mode}: {colors} colors, matches the closed form: {exact}")

    J = jaxjac.sparse_jacfwd(linear_unit)(u, 3.0)
    scaled_identity = J.pattern == jaxjac.Pattern.banded(n, 0, 0) and jnp.all(J.values == 3)
    colors = jaxjac.color(J.pattern).num_colors
    print(f"linear unit: {colors} color, x times the identity: {scaled_identity}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
