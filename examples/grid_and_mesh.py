"""A reaction-diffusion system on a periodic grid, and finite elements on a triangle mesh.

Each Jacobian is checked against `jax.jvp` on random vectors.

Usage: python examples/grid_and_mesh.py [cells a side]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxjac

jax.config.update("jax_enable_x64", True)


def brusselator(y):
    around = sum(jnp.roll(y, step, axis) for step in (1, -1) for axis in (1, 2))
    u, v = y
    reaction = jnp.stack([1 + u * u * v - 4.4 * u, 3.4 * u - u * u * v])
    return reaction + 10 * (around - 4 * y)


def minimal_surface(triangles):
    """The gradient of the area. The mesh is a closed-over NumPy array, so its pattern is known."""
    area = lambda u: jnp.sqrt(1 + jnp.sum((u[1:] - u[0]) ** 2))
    return jax.grad(lambda u: jax.vmap(area)(u[triangles]).sum())


def report(name, f, shape, rng):
    x = rng.normal(size=shape)
    J = jax.jit(jaxjac.sparse_jacfwd(f))(x)
    error = max(abs(J @ v - jax.jvp(f, (x,), (v,))[1]).max() for v in rng.normal(size=(3, *shape)))
    colors = jaxjac.color(J.pattern).num_colors
    print(f"{name}: {J}, {colors} colors, agrees with jax.jvp: {error < 1e-10}")


def main(size=512):
    rng = np.random.default_rng(0)
    report("brusselator", brusselator, (2, size, size), rng)

    side = size // 2 + 1
    nodes = rng.permutation(side**2).reshape(side, side)
    halves = [np.stack([x[:-1, :-1], x[1:, :-1], x[:-1, 1:]], -1) for x in (nodes, np.flip(nodes))]
    report("minimal surface", minimal_surface(np.reshape(halves, (-1, 3))), (side**2,), rng)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
