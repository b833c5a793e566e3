"""Tiny models whose equations have closed forms."""

import jax
import jax.numpy as jnp
import numpy as np

POINTS = np.linspace(-6, 8, 48)
RING = 2 * np.pi * (np.arange(48) + 0.5) / 48
START = {"height": 1.5, "center": 0.25, "variance": 0.5}


def bump(params, x):
    return params["height"] * jnp.exp(-((x - params["center"]) ** 2) / (2 * params["variance"]))


def transport(u, t, x, rates):
    """Advection at a speed that grows with t, diffusion, and growth that has a pole at t = 3."""
    speed, diffusivity, growth, last = rates
    slope = jax.grad(u)
    change = diffusivity * jax.grad(slope)(x) - speed * t * slope(x) + growth * u(x) / (3 - t)
    return jnp.where(t > last, jnp.nan, change)


def rates(speed=1.0, diffusivity=0.1, growth=0.0, last=np.inf):
    return np.array([speed, diffusivity, growth, last])


def transported(t, rates):
    """The parameters with which `bump` solves `transport`."""
    speed, diffusivity, growth, _ = rates
    variance = START["variance"] + 2 * diffusivity * t
    return {
        "height": START["height"] * (START["variance"] / variance) ** 0.5 / (1 - t / 3) ** growth,
        "center": START["center"] + speed * t**2 / 2,
        "variance": variance,
    }


def sines(amplitudes, x):
    return amplitudes @ jnp.sin(jnp.arange(1, len(amplitudes) + 1) * x)


def heat(u, t, x):
    return jax.grad(jax.grad(u))(x)


def decay(u, t, x):
    return -u(x)


def hats(values, x):
    """Periodic and piecewise linear."""
    position = x / (2 * np.pi) * len(values)
    cell = jnp.floor(position).astype(int)
    pair = values[(cell + jnp.arange(2)) % len(values)]
    return pair[0] + (position - cell) * (pair[1] - pair[0])


def assert_close(got, want, tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, 0, tolerance, equal_nan=False)
