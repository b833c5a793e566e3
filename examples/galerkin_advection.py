"""Two Gaussians are carried through five dimensions, and the sample points follow them.

They fill so little of the box that they cross that uniform points miss them.

Usage: python examples/galerkin_advection.py [points]. It draws galerkin_advection.png.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxjac import galerkin

jax.config.update("jax_enable_x64", True)

AXES, FREQUENCIES = np.arange(1.0, 6), np.pi * np.linspace(2, 4, 5)
BOX = 15.0  # the solution stays within [0, BOX]⁵

# Heights, centers, and the logarithms of the widths along each axis.
START = (
    np.array([1.0, 1.0]),
    np.stack([np.full(5, 1.1), 0.75 * (1.5 - (-1) ** AXES * AXES / 6)]),
    np.log(np.stack([AXES, AXES[::-1]]) / 100) / 2,
)


def advection(u, t, x):
    return -AXES * (jnp.sin(FREQUENCIES * t) + 1.25) @ jax.grad(u)(x)


def exact(t):
    height, center, log_width = START
    shift = AXES * ((1 - jnp.cos(FREQUENCIES * t)) / FREQUENCIES + 1.25 * t)
    return height, center + shift, log_width


def gaussians(params, x):
    height, center, log_width = params
    return height @ jnp.exp(-(((x - center) * jnp.exp(-log_width)) ** 2).sum(1) / 2)


def start(x):
    return gaussians(START, x)


def random_gaussians(seed, count=4):
    """Round, and centered on points where the initial condition is large."""
    center = draw(jax.random.key(seed), START, count)
    return np.full(count, 0.1), center, np.full((count, 5), np.log(0.2))


def draw(key, params, count):
    """As many points from each Gaussian: even one that fades and falls behind stays in view."""
    _, center, log_width = params
    which = np.arange(count) % len(center)
    return center[which] + jnp.exp(log_width[which]) * jax.random.normal(key, (count, 5))


def adaptive(key, t, params, points):
    return draw(key, params, len(points))


def uniform(key, t, params, points):
    return jax.random.uniform(key, points.shape, maxval=BOX)


@jax.jit
@jax.vmap
def error(params, t):
    """The relative L2 error over all of space, in closed form."""

    def norm(height, center, log_width):
        variance = jnp.exp(2 * log_width)
        total, gap = variance[:, None] + variance, center[:, None] - center
        overlap = jnp.sqrt(variance[:, None] * variance / total) * jnp.exp(-(gap**2) / total / 2)
        return jnp.sqrt(abs(height @ overlap.prod(2) @ height))

    truth = exact(t)
    difference = map(jnp.concatenate, zip(params, (-truth[0], *truth[1:]), strict=True))
    return norm(*difference) / norm(*truth)


def plot(solutions, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    ts, params = solutions["adaptive"].ts, solutions["adaptive"].params
    centers = jax.vmap(exact)(np.linspace(0, ts[-1], 200))[1]
    left.plot(centers[..., 4], centers[..., 0], "k", linewidth=0.8, label=["exact centers", ""])
    for i in range(0, len(ts), 12):
        points = draw(jax.random.key(i), [leaf[i] for leaf in params], 300)
        left.scatter(points[:, 4], points[:, 0], 2, f"C{2 + i // 12}", label=f"t = {ts[i]:.1f}")
    left.set(xlabel="x₅", ylabel="x₁", title="Adaptive points")
    left.legend(fontsize=8, ncols=2, markerscale=3)
    for name, solution in solutions.items():
        right.semilogy(ts, error(solution.params, ts), label=name)
    right.set(xlabel="t", title="Relative L2 error", ylim=(1e-6, 10))
    right.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def main(size=1000, path=None):
    """A small size is a quick check, without stabilization or the uniform points."""
    ts, points = np.linspace(0, 1.8, 37), draw(jax.random.key(100), START, max(size, 200))
    params = galerkin.fit(gaussians, random_gaussians(0), start, points)
    solutions = {}
    for sampler in (adaptive, uniform) if size >= 100 else (adaptive,):
        solution = galerkin.solve(
            gaussians, advection, params, ts, points, sampler=sampler, stabilize=size >= 100
        )
        last = error(solution.params, ts)[-1]
        print(f"{sampler.__name__}: error {last:.1e} at t = 1.8, in {solution.num_steps} steps")
        solutions[sampler.__name__] = solution
    if path:
        plot(solutions, path)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]), path="galerkin_advection.png")
