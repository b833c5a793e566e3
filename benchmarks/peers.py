"""One way to set up each tool, for `benchmarks.jacobians`.

`TOOLS[name](case)` does all that the tool needs for a new function. It returns a function that
computes the Jacobian, and one that multiplies that result with a vector.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse


@dataclasses.dataclass
class Case:
    name: str
    size: int
    f: Callable[..., Any]  # from a vector to a vector, which is all that the peers take
    x: jax.Array
    args: tuple[jax.Array, ...]
    pattern: Any  # a SciPy matrix, for the tools that don't detect


def jitted(jacobian, case):
    return functools.partial(jax.jit(jacobian), case.x, *case.args), operator.matmul


def ours(case, **options):
    import jaxjac

    return jitted(jaxjac.sparse_jacfwd(case.f, **options), case)


def asdex(case):
    import asdex

    return jitted(asdex.jacobian(case.f, case.x, *case.args), case)


def sparsejac(case):
    import sparsejac
    from jax.experimental.sparse import BCOO

    return jitted(sparsejac.jacfwd(case.f, BCOO.from_scipy_sparse(case.pattern)), case)


def casadi(case):
    import casadi as ca

    from . import symbolic

    arrays = [np.array(array).ravel() for array in (case.x, *case.args)]
    symbols = [ca.MX.sym("x", array.size) for array in arrays]
    J = ca.jacobian(getattr(symbolic, case.name)(case.size, *symbols), symbols[0])
    buffer, evaluate = ca.Function("J", symbols, [J]).buffer()  # spares copies from and to Python
    for i, array in enumerate(arrays):
        buffer.set_arg(i, memoryview(array))

    def call(_alive=arrays):
        values = np.empty(J.nnz())
        buffer.set_res(0, memoryview(values))
        evaluate()
        return values

    def multiply(values, v):
        return scipy.sparse.csc_array((values, J.row(), J.colind()), J.shape) @ np.asarray(v)

    return call, multiply


def dense(case):
    return jitted(jax.jacfwd(case.f), case)


def floor(case):
    """No Jacobian: it reads the largest argument, and writes a number for each entry."""

    def copy(*arrays):
        largest = max(arrays, key=jnp.size).ravel()
        return jnp.arange(2.0, 2 + round(case.pattern.nnz / largest.size))[:, None] * largest

    return jitted(copy, case)[0], None


# By name: the module that it needs, and its set-up.
TOOLS = {
    "jaxjac": ("jaxjac", ours),
    "asdex": ("asdex", asdex),
    "sparsejac": ("sparsejac", sparsejac),
    "CasADi": ("casadi", casadi),
    "dense JAX": ("jax", dense),
    "floor": ("jax", floor),
}
