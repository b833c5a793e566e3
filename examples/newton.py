"""Newton's method on a grid and on a triangle mesh, and derivatives of the solutions.

Each derivative is checked against central differences.

Usage: python examples/newton.py [cells a side]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import jaxjac

jax.config.update("jax_enable_x64", True)

NEWTON = optx.Newton(rtol=1e-10, atol=1e-10)


def bratu(size):
    """Δu + λ exp(u) = 0 on the unit square, with u = 0 on its edge. Gives the peak of u for λ."""

    def residual(u, strength):
        laplacian = sum(jnp.diff(u, 2, axis, prepend=0.0, append=0.0) for axis in (0, 1))
        return laplacian + strength * jnp.exp(u) / size**2

    start = np.zeros((size - 1, size - 1))
    return lambda strength: jaxjac.root_find(residual, NEWTON, start, strength).value.max()


def soap_film(size):
    """The minimal surface on a saddle-shaped square wire. Gives its area for the wire's height."""
    nodes = np.random.default_rng(0).permutation((size + 1) ** 2).reshape(size + 1, size + 1)
    halves = [np.stack([x[:-1, :-1], x[1:, :-1], x[:-1, 1:]], -1) for x in (nodes, np.flip(nodes))]
    triangles = np.reshape(halves, (-1, 3))  # a NumPy array, so it stays known under jit
    x, y = np.array(np.divmod(np.argsort(nodes, None), size + 1)) / size - 0.5
    saddle, on_wire = x * x - y * y, np.maximum(abs(x), abs(y)) == 0.5

    def area(u):
        slopes = size * (u[triangles[:, 1:]] - u[triangles[:, :1]])
        return jnp.sqrt(1 + (slopes**2).sum(1)).mean()

    def residual(u, height):
        return jnp.where(on_wire, u - height * saddle, jax.grad(area)(u))

    return lambda height: area(jaxjac.root_find(residual, NEWTON, height * saddle, height).value)


def report(name, function, parameter, step=1e-4):
    both = jax.jit(jax.value_and_grad(function))
    value, slope = both(parameter)
    difference = (both(parameter + step)[0] - both(parameter - step)[0]) / (2 * step)
    agrees = abs(slope - difference) < 1e-6
    print(f"{name}: {value:.4f}, derivative {slope:.4f}, agrees with differences: {agrees}")


def main(size=256):
    report("peak of Bratu's solution", bratu(size), 5.0)
    report("area of the soap film", soap_film(size), 1.0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
