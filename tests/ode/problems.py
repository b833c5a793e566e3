"""Small problems, and what the tests ask of a program."""

import re

import diffrax
import jax.numpy as jnp
import numpy as np

NODES = 37  # and 4 more unknowns beside them
PATH = np.random.default_rng(0).permutation(NODES)
EDGES = np.stack([PATH[:-1], PATH[1:]])
START = {"u": np.linspace(0.5, 1.5, NODES), "v": np.ones((2, 2))}


def pid(tolerance, **options):
    return diffrax.PIDController(rtol=tolerance, atol=tolerance, **options)


def network(t, y, args):
    """Forced diffusion along edges. A long step makes u negative, and its root NaN."""
    (k, (tail, head)), u, v = args, y["u"], y["v"]
    flow = 5 * (u[tail] - u[head])
    du = 1 + jnp.sin(3 * t) - 4 * k * u * jnp.sqrt(u)
    du = du.at[tail].add(-flow).at[head].add(flow).at[:4].add(v.ravel())
    return {"u": du, "v": k * u[:4].reshape(2, 2) ** 2 - 9 * v}


def chain(t, y, k):
    """Tridiagonal, not symmetric, and with a steady state."""
    padded = jnp.pad(y, 1)
    return 2 * padded[2:] + padded[:-2] - 4 * y - k * y**3 + 1


def has_dense_matrix(lowered, n):
    """Whether the program has an array with two axes of n or more, or one axis of n² or more."""
    for shape in set(re.findall(r"tensor<((?:\d+x)+)", lowered.as_text())):
        *_, second, first = sorted(map(int, ["0", *shape.split("x")[:-1]]))
        if second >= n or first >= n * n:
            return True
    return False
