"""Recover the diffusivity and the growth rate of a spreading population from three snapshots.

optax follows the gradient of the misfit through a stiff solve of Fisher's equation.

Usage: python examples/fit_ode.py [grid points]
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxjac

jax.config.update("jax_enable_x64", True)

TRUTH = np.array([0.02, 3.0])


def fisher(t, u, args):
    diffusivity, growth = args
    return diffusivity * u.size**2 * jnp.diff(jnp.pad(u, 1, "edge"), 2) + growth * u * (1 - u)


def snapshots(logs, start):
    """The parameters are held as logarithms, which keeps them positive."""
    return jaxjac.diffeqsolve(
        diffrax.ODETerm(fisher),
        jaxjac.Rosenbrock(),
        t0=0,
        t1=1,
        dt0=0.01,
        y0=start,
        args=jnp.exp(logs),
        saveat=diffrax.SaveAt(ts=np.array([0.3, 0.6, 1.0])),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    ).ys


def main(size=2000):
    start = 0.5 * np.exp(-((5 * np.linspace(0, 1, size)) ** 2))
    data = snapshots(np.log(TRUTH), start)
    misfit = lambda logs: ((snapshots(logs, start) - data) ** 2).mean()
    optimizer = optax.adam(0.2, b1=0.7)

    @jax.jit
    def improve(logs, state):
        updates, state = optimizer.update(jax.grad(misfit)(logs), state)
        return optax.apply_updates(logs, updates), state

    logs = jnp.log(jnp.array([0.1, 1.0]))
    state = optimizer.init(logs)
    for _ in range(80):
        logs, state = improve(logs, state)
    found = np.exp(logs)
    print(f"diffusivity {found[0]:.4f}, growth rate {found[1]:.3f}")
    print(f"within 0.1% of the truth: {np.allclose(found, TRUTH, rtol=1e-3)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
