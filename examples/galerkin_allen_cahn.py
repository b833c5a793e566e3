"""The Allen–Cahn equation in a deep network, of which each step moves a few random parameters.

That is RSNG (Berman and Peherstorfer, 2023). The reference is a fine grid.

Usage: python examples/galerkin_allen_cahn.py [columns]. It draws galerkin_allen_cahn.png.
"""

import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxjac
from jaxjac import galerkin

jax.config.update("jax_enable_x64", True)


def reaction(u, t, x):
    return (1.05 + t * jnp.sin(x)) * (u - u**3)


def allen_cahn(u, t, x):
    return 0.05 * jax.grad(jax.grad(u))(x) + reaction(u(x), t, x)


def start(x):
    bump = lambda center: jnp.exp(-10 * jnp.sin((x - center) / 2) ** 2)
    return bump(0.5) - bump(4.4)


def network(mlp, x):
    return mlp(jnp.stack([jnp.cos(x), jnp.sin(x)]))  # periodic, whatever the weights


def random_network(seed, width=24, depth=3):
    return eqx.nn.MLP(2, "scalar", width, depth, jnp.tanh, key=jax.random.key(seed))


def grid(n):
    return 2 * np.pi * np.arange(n) / n


def reference(ts, n=2048):
    """u on `grid(n)`, by central differences."""

    def f(t, u, x):
        curvature = (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) * (n / (2 * np.pi)) ** 2
        return 0.05 * curvature + reaction(u, t, x)

    return jaxjac.diffeqsolve(
        diffrax.ODETerm(f),
        jaxjac.Rosenbrock(),
        ts[0],
        ts[-1],
        None,
        start(grid(n)),
        grid(n),
        saveat=diffrax.SaveAt(ts=ts),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-9),
    ).ys


@eqx.filter_jit
def evaluate(solution, truth):
    """The network's u at each saved time, and the relative errors."""
    x = grid(truth.shape[1])
    u = eqx.filter_vmap(lambda mlp: jax.vmap(lambda x: network(mlp, x))(x))(solution.params)
    return u, jnp.linalg.norm(u - truth, axis=1) / jnp.linalg.norm(truth, axis=1)


def plot(solution, truth, path):
    import matplotlib.pyplot as plt

    u, errors = evaluate(solution, truth)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    image = left.pcolormesh(grid(u.shape[1]), solution.ts, u, cmap="RdBu_r", vmin=-1, vmax=1)
    figure.colorbar(image)
    left.set(xlabel="x", ylabel="t", title="The network's u")
    right.semilogy(solution.ts, errors, "C0", label="difference from the grid")
    right.semilogy(solution.ts, solution.residuals, "C0:", label="residual")
    right.set(xlabel="t", title="Relative L2 norms")
    right.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def main(size=100, path=None):
    """A smaller size is a quick check: a shallow network, over a shorter time."""
    ts, points = np.linspace(0, 4 * min(size / 100, 1), 41), grid(4 * size)
    mlp = random_network(0, depth=3 if size >= 100 else 1)
    mlp = galerkin.fit(network, mlp, start, points, lm_steps=100)
    solution = galerkin.solve(  # this network has room to spare, so it needs no stabilization
        network, allen_cahn, mlp, ts, points, columns=size, stabilize=False, progress=True
    )

    truth = reference(ts, 2048 if size >= 100 else 256)
    error = evaluate(solution, truth)[1][-1]
    count = sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(mlp, eqx.is_array)))
    print(f"{size} of {count} columns: error {error:.1e} at t = {ts[-1]:g}")
    if path:
        plot(solution, truth, path)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]), path="galerkin_allen_cahn.png")
