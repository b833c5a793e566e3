"""The Brusselator, a stiff reaction-diffusion system, with two solvers.

The state is the pair (u, v), so the Jacobian looks wide. jaxjac reorders it into five diagonals.

Usage: python examples/brusselator.py [grid points]
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxjac

jax.config.update("jax_enable_x64", True)


def brusselator(t, y, b):
    u, v = y
    diffusion = lambda z, edge: (z.size + 1) ** 2 / 50 * jnp.diff(z, 2, prepend=edge, append=edge)
    return (
        1 + u * u * v - (b + 1) * u + diffusion(u, 1.0),
        b * u - u * u * v + diffusion(v, 3.0),
    )


def main(size=5000):
    x = np.linspace(0, 1, size + 2)[1:-1]
    ends = []
    for solver in jaxjac.Rosenbrock(), diffrax.Kvaerno5():
        solution = jaxjac.diffeqsolve(
            diffrax.ODETerm(brusselator),
            solver,
            t0=0,
            t1=10,
            dt0=0.01,
            y0=(1 + np.sin(2 * np.pi * x), np.full(size, 3.0)),
            args=3.0,
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        )
        u, steps = np.asarray(solution.ys[0]), solution.stats["num_steps"]
        print(f"{type(solver).__name__}: {steps} steps, and the mean of u ends at {u.mean():.4f}")
        ends.append(u)
    print(f"they agree: {np.allclose(*ends, atol=1e-4)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
