"""From a plain function to a solved system, with four million unknowns and no pattern given.

Usage: python examples/tridiagonal.py [n]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxjac

jax.config.update("jax_enable_x64", True)


def f(y, bands):
    below, main, above = bands
    out = main * y
    out = out.at[1:].set(out[1:] + below[1:] * y[:-1])
    return out.at[:-1].set(out[:-1] + above[:-1] * y[1:])


def main(n=2**22):
    rng = np.random.default_rng(0)
    bands = jnp.asarray(rng.normal(size=(3, n))).at[0, 0].set(0).at[2, -1].set(0)
    y, b = jnp.asarray(rng.normal(size=(2, n)))
    jacobian = jax.jit(jaxjac.sparse_jacfwd(f, format="tridiagonal"))

    for call in "first call (detection, coloring, compilation)", "second call":
        start = time.perf_counter()
        T = jax.block_until_ready(jacobian(y, bands))
        print(f"{call}: {time.perf_counter() - start:.3f} s")
    print(T)
    print("colors:", jaxjac.color(T.pattern).num_colors)
    print("bands exact:", all(map(jnp.array_equal, T, bands)))

    x = lax.linalg.tridiagonal_solve(*T, b[:, None])[:, 0]
    print(f"relative residual: {jnp.linalg.norm(f(x, bands) - b) / jnp.linalg.norm(b):.1e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
