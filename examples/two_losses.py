"""Two conflicting losses trained with optax: UPGrad against the mean.

One network is asked to fit two curves, and the second loss counts ten times as much. The mean
gradient follows that one, and the first ends higher than it began. UPGrad lowers both.

Usage: python examples/two_losses.py [points]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxjac
from jaxjac.aggregators import Mean, UPGrad


def losses(params, x):
    hidden = jnp.tanh(x[:, None] * params["slope"] + params["shift"])
    y = hidden @ params["head"]
    return jnp.stack([((y - jnp.sin(2 * x)) ** 2).mean(), 10 * ((y - x**2 + x / 2) ** 2).mean()])


def train(aggregator, params, x, steps=400):
    """The two losses before each step."""
    optimizer = optax.sgd(2e-3)
    gradient = jaxjac.aggregated_grad(losses, aggregator, return_value=True)

    def step(carry, _):
        params, state = carry
        values, direction = gradient(params, x)
        updates, state = optimizer.update(direction, state)
        return (optax.apply_updates(params, updates), state), values

    return np.array(jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[1])


def main(points=256):
    rng = np.random.default_rng(0)
    slope, shift = jnp.asarray(rng.normal(size=(2, 16)))
    params, x = {"slope": slope, "shift": shift, "head": jnp.zeros(16)}, jnp.linspace(-1, 1, points)
    for aggregator in Mean(), UPGrad():
        history = train(aggregator, params, x)
        rises = (np.diff(history, axis=0) > 1e-4 * history[:-1]).any(1).sum()
        start, end = (", ".join(f"{loss:.3f}" for loss in row) for row in history[[0, -1]])
        print(f"{type(aggregator).__name__}: ({start}) to ({end}); a loss rose in {rises} steps")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
