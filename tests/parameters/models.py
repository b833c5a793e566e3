"""Small models. Each returns `fun(params, sample)`, its parameters and a batch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

rng = np.random.RandomState(0)  # conftest.py seeds it anew for each test


def draw(*shape):
    """NumPy arrays, as making them compiles nothing."""
    scale = shape[-1] ** -0.5 if len(shape) > 1 and shape[-1] else 1
    return scale * rng.normal(size=shape)


def layers(*widths):
    return [(draw(q, p), draw(q)) for p, q in itertools.pairwise(widths)]


def forward(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(w @ x + b)
    return params[-1][0] @ x + params[-1][1]


def mlp():
    return forward, layers(6, 8, 7, 3), draw(5, 6)


def convolution():
    def fun(p, x):
        h = jax.nn.relu(lax.conv(x[None], p["first"], (1, 1), "SAME"))
        h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return jnp.tanh(lax.conv(h, p["second"], (1, 1), "VALID")).ravel() @ p["head"]

    params = {"first": draw(3, 2, 3, 3), "second": draw(2, 3, 2, 2), "head": draw(8, 2)}
    return fun, params, draw(4, 2, 6, 6)


def attention():
    def fun(p, x):
        q, k, v = jnp.einsum("td,dshe->sthe", x, p["qkv"])
        weights = jax.nn.softmax(jnp.einsum("the,uhe->htu", q, k))
        return jnp.tanh(jnp.einsum("htu,uhe,hed->td", weights, v, p["out"])).sum()

    return fun, {"qkv": draw(16, 3, 2, 8), "out": draw(2, 8, 16)}, draw(4, 3, 16)


def rnn():
    def fun(p, xs):
        step = lambda h, x: (jnp.tanh(p["hidden"] @ h + p["input"] @ x + p["bias"]), None)
        return lax.scan(step, jnp.zeros(12), xs)[0][:2]

    return fun, {"hidden": draw(12, 12), "input": draw(12, 2), "bias": draw(12)}, draw(4, 3, 2)


def tied():
    return lambda w, x: ((w.T @ jnp.tanh(w @ x) - x) ** 2).sum(), draw(10, 12), draw(5, 12)


def tied_embedding():
    def fun(table, sample):
        logits = table @ jnp.tanh(table[sample["tokens"]].sum(0))
        return jax.nn.log_softmax(logits)[sample["label"]]

    tokens = np.array([[1, 1], [0, 29], [1, 7], [7, 3]])
    return fun, draw(30, 8), {"tokens": tokens, "label": np.array([1, 2, 7, 29])}


def pinn():
    def fun(params, x):
        u = lambda x: forward(params, x[None])[0]
        return jax.grad(jax.grad(u))(x) + u(x) ** 2

    return fun, layers(1, 32, 32, 1), draw(5)


def cubic(x, size):
    """The first of the four B-splines that don't vanish at x in [0, 1), and their values."""
    cell = jnp.floor(x * size)
    t = x * size - cell
    values = [(1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, 3 * (t + t**2 - t**3) + 1, t**3]
    return cell.astype(int), jnp.stack(values) / 6


def periodic_spline(c, x):
    cell, values = cubic(x, len(c))
    return values @ c[(cell + jnp.arange(4)) % len(c)]


def points(count):
    return np.random.default_rng(count).uniform(size=count)


def spline():
    return periodic_spline, draw(20), points(7)


def padded_spline():
    def fun(c, x):
        cell, values = cubic(x, len(c))
        wrapped = jnp.concatenate([jnp.exp(c), -c[:3] / 2])
        return values @ lax.dynamic_slice(wrapped, (cell, 0), (4, 2))

    return fun, draw(24, 2), np.array([0.01, 0.5, 0.93, 0.99])


def hash_grid():
    def fun(p, x):
        def level(table, size):
            cell, values = cubic(x, size)
            return values @ table[(cell + jnp.arange(4)) * 7 % len(table)]

        features = jax.vmap(level)(p["tables"], jnp.array([4.0, 9.0]))
        return forward(p["head"], features.ravel() + level(p["tables"][1], 3.0).sum())

    return fun, {"tables": draw(2, 16, 3), "head": layers(6, 8, 2)}, points(5)


def checkpointed():
    @jax.custom_vjp
    def dense(w, x):
        return w @ x

    # Not the true derivative, so that a result that bypasses the rule is seen.
    dense.defvjp(lambda w, x: (w @ x, (w, x)), lambda r, g: (2 * g[:, None] @ r[1][None], g @ r[0]))

    def fun(p, x):
        h = jax.checkpoint(lambda w: jnp.sin(dense(w, x)))(p[0])
        return jax.checkpoint(lambda w: jax.nn.softplus(h @ (w / 3)).sum())(p[1])

    return fun, [draw(8, 6), draw(8, 7)], draw(3, 6)


def flat_vector():
    def fun(theta, x):
        first, bias, second = jnp.split(theta, [48, 56])
        return jnp.tanh(first.reshape(8, 6) @ x + bias) @ second

    return fun, draw(64), draw(3, 6)


def several_outputs():
    def fun(p, sample):
        y = forward(p["used"], sample[0])
        return {"a": y[:2] * sample[1], "b": y[2] * p["scale"]}

    params = {"used": layers(6, 8, 3), "unused": draw(3), "empty": draw(0, 2), "scale": 1.5}
    return fun, params, (draw(4, 6), draw(4))


def stacked_layers():
    def fun(p, x):
        h = lax.scan(lambda h, w: (jnp.tanh(w @ h), None), x, p["stack"])[0]
        # The carry is scaled as well as added to, so the sum over the steps is no plain sum.
        decay = lambda w, _: (w * 0.5, jnp.sin(w @ h).sum())
        return lax.scan(decay, p["decaying"], length=2)[1].sum()

    return fun, {"stack": draw(2, 8, 8), "decaying": draw(9, 8)}, draw(3, 8)


def interpolation():
    def fun(p, x):
        plane = jax.scipy.ndimage.map_coordinates(p[1], [9 * x, 7 * x**2], 1) + p[1][2, 1:3]
        return jnp.interp(x, np.linspace(0.1, 0.9, 20), p[0]) * plane

    return fun, [draw(20), draw(10, 8)], np.array([0.05, 0.3, 0.62, 0.97])


def out_of_range():
    def fun(p, i):
        dropped = p[0].at[i].get(mode="fill", fill_value=0)
        window = lax.dynamic_slice(p[2], (i[0], i[1]), (2, 2))
        return jnp.sin(
            dropped.sum() + p[1].T.at[:, i].get(mode="clip").sum() + window[0] @ window[1]
        )

    return (
        fun,
        [draw(12, 2), draw(12, 2), draw(9, 4)],
        np.array([[0, 11], [12, -1], [-20, 3], [5, 5]]),
    )


def sliced():
    def fun(w, x):
        top, bottom = jnp.tanh(w[:9] @ x), -w[9:, 2:].T @ x[:7]
        return jnp.sin(jnp.pad(w, ((0, 1), (0, 0))) @ x).sum() + top[:3].sum() * bottom.sum()

    return fun, draw(16, 16), draw(3, 16)


def once(*names):
    return [pytest.param(name, marks=pytest.mark.once) for name in names]


def as_matrix(jacobian, params):
    """`jax.jacrev`'s pytree, flat."""
    leaves, count = jax.tree.leaves(jacobian), len(jax.tree.leaves(params))
    sizes = [np.size(x) for x in jax.tree.leaves(params)]
    rows = []
    for start in range(0, len(leaves), count):
        blocks = [np.asarray(x, float) for x in leaves[start : start + count]]
        height = sum(x.size for x in blocks) // sum(sizes)
        rows.append([x.reshape(height, size) for x, size in zip(blocks, sizes, strict=True)])
    return np.block(rows)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def close(got, want, tolerance=1e-11):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, 0, tolerance * abs(want).max(initial=0), equal_nan=False)


def kinds(J):
    """How each leaf is held, by the repr."""
    return [line.partition("): ")[2] for line in repr(J).splitlines()[1:-1]]
