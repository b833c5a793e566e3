"""Least squares with a sample Jacobian, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from jaxjac import sample_jacobian
from jaxjac._parameters import iterative, least_squares

from .models import as_matrix, close, cubic, draw, flat, once, periodic_spline, points


def solver(fun):
    return jax.jit(lambda params, x, b, damping: sample_jacobian(fun)(params, x).lstsq(b, damping))


def reference(A, b, damping):
    u, s, vt = np.linalg.svd(A, full_matrices=False)
    s = np.where(s > 1e-13 * s[0], s, np.inf)
    return vt.T @ (u.T @ np.ravel(b) / (s + damping / s))


def conditioned(shape, singular_values):
    u, _, vt = np.linalg.svd(draw(*shape), full_matrices=False)
    return u * singular_values @ vt


@pytest.mark.parametrize("shape", [(9, 4), *once((4, 9))], ids=["tall", "wide"])
def test_any_rank_and_condition(shape):
    solve, w, b = solver(jnp.dot), draw(shape[1]), draw(shape[0])
    for values, tolerance in [
        ([3, 2, 1, 1], 1e-13),
        ([1, 1e-2, 1e-3, 1e-4], 1e-10),
        ([1, 1e-3, 1e-6, 1e-9], 1e-5),  # too ill-conditioned for Cholesky
        ([3, 2, 0, 0], 1e-13),
        ([0, 0, 0, 0], 0),
    ]:
        A = conditioned(shape, values)
        for damping in 0.0, 0.3:
            got, want = solve(w, A, b, damping), reference(A, b, damping)
            close(got, want, tolerance)
            close(A @ got, A @ want, tolerance)
    A[0, 0] = np.nan
    assert np.isnan(solve(w, A, b, 0.0)).all()
    assert np.isnan(solve(w, draw(*shape), b, -1.0)).all()


@pytest.mark.once
def test_a_wide_factored_jacobian_under_vmap():
    """One batch repeats a sample, so only it needs the fallback."""
    x, b = np.stack([draw(3, 6), draw(2, 6)[[0, 1, 0]]]), draw(3, 5)
    got = jax.jit(jax.vmap(solver(jnp.dot), (None, 0, None, None)))(draw(5, 6), x, b, 0.0)
    for v, batch in zip(got, x, strict=True):
        close(v, (np.linalg.pinv(batch, 1e-10) @ b).T)


@pytest.mark.once
def test_derivatives():
    def ours(A, b, damping):
        return sample_jacobian(jnp.dot)(np.ones(3), A).lstsq(b, damping)

    def plain(A, b, damping):
        return jnp.linalg.solve(A.T @ A + damping * np.eye(3), A.T @ b)

    args = draw(2, 3), draw(2), 0.3
    got, want = (jax.jit(jax.jacrev(f, (0, 1, 2)))(*args) for f in (ours, plain))
    close(flat(got), flat(want))


def with_ripple(params, x):
    return periodic_spline(params[0], x) + params[1] * jnp.sin(2000 * x)


def scrambled(c, x):
    cell, values = cubic(x, len(c))
    return values @ c[(cell + jnp.arange(4)) * 37 % len(c)]


@pytest.mark.once
@pytest.mark.parametrize("way", ["band", "no band", "fallback"])
def test_sparse_rows(way, monkeypatch):
    # Each has its own shapes, so that none reuses a program that was traced for another.
    fun, params = {
        "band": (with_ripple, (draw(150), 1.0)),
        "no band": (scrambled, draw(150)),
        "fallback": (periodic_spline, draw(140)),
    }[way]
    if way == "fallback":
        monkeypatch.setattr(iterative, "conjugate_gradients", lambda *args: (args[-1], np.True_))
    else:
        monkeypatch.setattr(least_squares, "SMALL", 0)  # so that no SVD can cover for it
    solve, dense = solver(fun), jax.jit(jax.jacfwd(jax.vmap(fun, (None, 0))))
    even, b = (np.arange(400) + points(400)) / 400, draw(400)
    for x in even, even / 2, np.repeat(even[::8], 8):  # all cells; half of them; too few points
        A = as_matrix(dense(params, x), params)
        for damping in 0.0, 1e-3:
            got, want = flat(solve(params, x, b, damping)), reference(A, b, damping)
            close(A @ got, A @ want, 1e-9)
            close(got, want, 1e-3)
    for other in draw(12, 400):  # rounding must not leave a trace in the null space
        close(flat(solve(params, x, other, 0.0)), reference(A, other, 0.0), 1e-5)
    assert not flat(solve(params, even, 0 * b, 0.0)).any()
    assert np.isnan(flat(solve(params, even, b * np.nan, 0.0))).all()


@pytest.mark.once
def test_many_sparse_rows_stay_sparse():
    size, fun = 5000, lambda c, sample: sample[1] * periodic_spline(c, sample[0])
    c, x = draw(size), (np.arange(3 * size) + 0.5) / (3 * size)
    b = jax.jit(jax.vmap(periodic_spline, (None, 0)))(c, x)
    solve = solver(fun).lower(c, (x, x), b, 0.0).compile()
    assert solve.memory_analysis().temp_size_in_bytes < 8 * size**2 / 20
    close(solve(c, (x, 1 + 0 * x), b, 0.0), c, 1e-10)
    assert not np.any(solve(c, (x, 0 * x), b, 0.0))


@pytest.mark.once
def test_an_iteration_that_runs_out_of_steps_still_fits():
    """Scattered points cover a grid unevenly, so its singular values trail off to zero."""
    fun = lambda c, x: jax.scipy.ndimage.map_coordinates(c, list(32 * x), 1)
    x, c = points(2400).reshape(-1, 2), np.zeros((33, 33))
    b = np.sin(6 * x[:, 0])
    fitted = map_coordinates(np.array(solver(fun)(c, x, b, 0.0)), 32 * x.T, order=1)
    interpolated = np.interp(32 * x[:, 0], np.arange(33), np.sin(6 * np.arange(33) / 32))
    assert np.linalg.norm(fitted - b) < np.linalg.norm(interpolated - b) / 2


@pytest.mark.once
def test_an_iteration_that_stops_far_short_gives_nan(monkeypatch):
    """The columns' lengths span eight orders."""
    monkeypatch.setattr(least_squares, "SMALL", 0)
    monkeypatch.setattr(least_squares, "LARGE", 0)
    columns = np.random.default_rng(0).integers(120, size=(160, 4))
    values, b, A = draw(160, 4) * np.logspace(0, -8, 120)[columns], draw(160), np.zeros((160, 120))
    np.add.at(A, (np.arange(160)[:, None], columns), values)
    monkeypatch.setattr(iterative, "WIDEST", 0)
    solve = solver(lambda c, row: c[row[0]] @ row[1])
    assert np.isnan(solve(draw(120), (columns, values), b, 0.0)).all()
    close(solve(draw(120), (columns, values), b, 1e-4), reference(A, b, 1e-4), 1e-9)
