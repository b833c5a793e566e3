"""Two solitons of the Korteweg–de Vries equation pass through each other, in two models.

Ten Gaussians move with the solitons. Splines stand still, and take the sparse path by themselves.

Usage: python examples/galerkin_kdv.py [splines]. It draws galerkin_kdv.png.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import grad

from jaxjac import galerkin

jax.config.update("jax_enable_x64", True)

LEFT, LENGTH = -20.0, 60.0

# Row k holds the coefficients of sᵏ in the six quintic B-splines that cover one cell.
QUINTIC = np.array(
    [
        [1, 26, 66, 26, 1, 0],
        [-5, -50, 0, 50, 5, 0],
        [10, 20, -60, 20, 10, 0],
        [-10, 20, 0, -20, 10, 0],
        [5, -20, 30, -20, 5, 0],
        [-1, 5, -10, 10, -5, 1],
    ]
)


def kdv(u, t, x):
    return -6 * u(x) * grad(u)(x) - grad(grad(grad(u)))(x)


def exact(t, x):
    k = jnp.array([1.0, 5**0.5])

    def log_tau(x):
        eta = k * x - k**3 * t + jnp.array([0.0, 10.73])
        both = eta.sum() + 2 * jnp.log((k[1] - k[0]) / (k[1] + k[0]))
        return jax.nn.logsumexp(jnp.stack([0.0, eta[0], eta[1], both]))

    return 2 * grad(grad(log_tau))(x)


def start(x):
    return exact(0.0, x)


def gaussians(params, x):
    height, sharpness, center = params
    return height @ jnp.exp(-((sharpness * jnp.sin(jnp.pi * (x - center) / LENGTH)) ** 2))


def random_gaussians(seed, count=10):
    """Spread over [-8, 5], where the solitons start: a Gaussian far from both is never used."""
    rng = np.random.default_rng(seed)
    center = -8 + 13 * (np.arange(count) + rng.uniform(size=count)) / count
    return 0.1 * rng.normal(size=count), rng.uniform(5, 25, count), center


def splines(coefficients, x):
    position = (x - LEFT) / LENGTH * len(coefficients)
    cell = jnp.floor(position)
    nearby = coefficients[(cell.astype(int) + jnp.arange(-2, 4)) % len(coefficients)]
    basis = 0
    for row in QUINTIC[::-1] / 120:
        basis = basis * (position - cell) + row
    return nearby @ basis


def grid(n):
    return LEFT + LENGTH * (np.arange(n) + 0.5) / n


@eqx.filter_jit
def evaluate(model, solution):
    """The model's u and the exact one at each saved time, and the relative errors."""
    on_grid = lambda u, states: jax.vmap(jax.vmap(u, (None, 0)), (0, None))(states, grid(2000))
    u, truth = on_grid(model, solution.params), on_grid(exact, solution.ts)
    return u, truth, jnp.linalg.norm(u - truth, axis=1) / jnp.linalg.norm(truth, axis=1)


def plot(solutions, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for color, (name, model, solution) in zip(("C0", "C1"), solutions, strict=False):
        u, truth, errors = evaluate(model, solution)
        right.semilogy(solution.ts, errors, color, label=f"{name}: error")
        right.semilogy(solution.ts, solution.residuals, f"{color}:", label="residual")
        if model is gaussians:
            left.plot(grid(2000), truth[::20].T, "0.85", linewidth=4, label=["exact", "", ""])
            for shade, t, row in zip("gmk", solution.ts[::20], u[::20], strict=True):
                left.plot(grid(2000), row, shade, linewidth=1, label=f"t = {t:g}")
            left.set(xlim=(-10, 22), ylim=(-0.1, 3.1), xlabel="x", ylabel="u", title=name)
    right.set(xlabel="t", title="Relative L2 norms", ylim=(1e-6, 0.3))
    left.legend(fontsize=8, ncols=4, loc="upper center")
    right.legend(fontsize=8, ncols=2, loc="upper center")
    figure.savefig(path, dpi=90)


def main(size=256, path=None):
    """A smaller size is a quick check: the Gaussians alone, unstabilized, for a shorter time."""
    ts, points = np.linspace(0, 4 * min(size / 256, 1), 41), grid(max(3 * size, 384))
    models = [("10 Gaussians", gaussians, random_gaussians(0))]
    if size >= 128:
        models.append((f"{size} splines", splines, np.zeros(size)))

    solutions = []
    for name, model, guess in models:
        params = galerkin.fit(model, guess, start, points)
        solution = galerkin.solve(
            model, kdv, params, ts, points, stabilize=size >= 128, progress=True
        )
        error = evaluate(model, solution)[2][-1]
        print(f"{name}: error {error:.1e} at t = {ts[-1]:g}, in {solution.num_steps} steps")
        solutions.append((name, model, solution))
    if path:
        plot(solutions, path)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]), path="galerkin_kdv.png")
