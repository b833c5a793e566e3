"""Patterns with known structure, as SciPy matrices. benchmarks/coloring.py uses them too."""

import itertools
import math

import numpy as np
import scipy.sparse


def from_entries(shape, rows, columns):
    return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def box(axes, reach=1):
    """All offsets up to `reach` along each axis: 9 points in two dimensions."""
    return list(itertools.product(range(-reach, reach + 1), repeat=axes))


def cross(axes, reach=1):
    """The offsets along one axis at a time: 5 points in two dimensions."""
    return [offset for offset in box(axes, reach) if np.count_nonzero(offset) <= 1]


def stencil(shape, offsets, periodic=False):
    """Each point of a grid reads its neighbors at `offsets`."""
    points, rows, columns = np.indices(shape).reshape(len(shape), -1), [], []
    for offset in offsets:
        read = points + np.array(offset)[:, None]
        inside = periodic | ((read.T >= 0) & (shape > read.T)).all(1)
        rows.append(np.flatnonzero(inside))
        columns.append(np.ravel_multi_index(read[:, inside], shape, mode="wrap"))
    return from_entries((math.prod(shape),) * 2, np.concatenate(rows), np.concatenate(columns))


def ring(n, width):
    return stencil((n,), [(step - width // 2,) for step in range(width)], periodic=True)


def two_species(size, interleaved=False):
    """Both diffuse on a periodic square, and they react at each point."""
    return stencil((size, size, 2) if interleaved else (2, size, size), cross(3), periodic=True)


def triangles(size, periodic=False):
    """The nodes of a regular mesh of triangles, numbered at random."""
    return shuffled(stencil((size, size), [*cross(2), (1, -1), (-1, 1)], periodic))


def shuffled(matrix):
    names = np.random.default_rng(0).permutation(matrix.shape[0])
    return from_entries(matrix.shape, *(names[index] for index in matrix.nonzero()))


def convolution(size, width=5, channels_in=3, channels_out=2):
    line = scipy.sparse.diags_array(
        [1.0] * width, offsets=range(width), shape=(size - width + 1, size)
    )
    plane = scipy.sparse.kron(line, line, "csr")
    return scipy.sparse.kron(np.ones((channels_out, channels_in)), plane, "csr")


def bordered(matrix):
    """`matrix` with a dense first row and a dense first column put in."""
    n = matrix.shape[0]
    first = from_entries((n, n), np.zeros(n, int), np.arange(n))
    return matrix + first + first.T


def arrowhead(n):
    return bordered(stencil((n,), box(1)))
