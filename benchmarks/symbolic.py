"""The problems of `problems.JACOBIANS` in CasADi's language.

Each maps flat `MX` vectors, in JAX's order, to the flat result. CasADi's matrices are stored by
column, so a reshaped grid is the transpose of JAX's.
"""

import itertools

import casadi as ca
import numpy as np
import scipy.sparse

from .problems import normal, triangle_mesh


def roll(z, step):
    return ca.vertcat(z[-step:, :], z[:-step, :]) if step else z


def tridiagonal(size, y, bands):
    below, main, above = ca.vertsplit(bands, size)
    return main * y + ca.vertcat(0, below[1:] * y[:-1]) + ca.vertcat(above[:-1] * y[1:], 0)


def bidiagonal(size, u):
    return 0.01 * u**2 + ca.vertcat(0, u[:-1] ** 2)


def brusselator_2d(size, y):
    laplace = lambda z: sum(roll(z, step) + roll(z.T, step).T for step in (1, -1)) - 4 * z
    u, v = (ca.reshape(part, size, size) for part in ca.vertsplit(y, size**2))
    growth = u * u * v
    return ca.veccat(1 + growth - 4.4 * u + 10 * laplace(u), 3.4 * u - growth + 10 * laplace(v))


def minimal_surface(size, u):
    triangles = triangle_mesh(size)
    a, b, c = (u[corner.tolist()] for corner in triangles.T)
    p, q = b - a, c - a
    area = ca.sqrt(1 + p**2 + q**2)
    nodes = triangles.T.ravel()
    assemble = scipy.sparse.csc_matrix((np.ones(nodes.size), (nodes, np.arange(nodes.size))))
    return ca.mtimes(ca.DM(assemble), ca.vertcat(-(p + q) / area, p / area, q / area))


def weno(size, x):
    a, b, c, d, e = (roll(x, step) for step in (2, 1, 0, -1, -2))
    guesses = 2 * a - 7 * b + 11 * c, 5 * c + 2 * d - b, 2 * c + 5 * d - e
    curves = a - 2 * b + c, b - 2 * c + d, c - 2 * d + e
    slopes = a - 4 * b + 3 * c, b - d, 3 * c - 4 * d + e
    weights = [
        ideal / (1e-6 + 13 / 12 * curve**2 + slope**2 / 4) ** 2
        for ideal, curve, slope in zip((0.1, 0.6, 0.3), curves, slopes, strict=True)
    ]
    flux = sum(w * guess for w, guess in zip(weights, guesses, strict=True)) / (6 * sum(weights))
    return flux - roll(flux, 1)


def convolution(size, x):
    images = [ca.reshape(part, size, size) for part in ca.vertsplit(x, size**2)]
    places = itertools.product(images, range(5), range(5))
    patches = ca.horzcat(*(ca.vec(z[j : j + size - 4, i : i + size - 4]) for z, i, j in places))
    kernel = np.asarray(normal(2, 3, 5, 5, seed=1)).reshape(2, -1)
    return ca.vec(ca.tanh(ca.mtimes(patches, kernel.T)))
