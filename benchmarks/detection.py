"""How detection's time and memory grow with size, and how quickly it refuses a dense Jacobian.

Usage: python -m benchmarks.detection
"""

import contextlib
import itertools
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxjac

from .problems import bratu, minimal_surface

fresh = itertools.count(2**28)  # a new max_nnz defeats the cache


def stencil(n):
    return lambda u: bratu(u, 1.0), (n // 100, 100)


def mesh(n, shuffled=False):
    f, x, _ = minimal_surface(round(n**0.5), shuffled)
    return f, x.shape


def shuffled_mesh(n):
    return mesh(n, shuffled=True)


def small_solves(n):
    return lambda x: jax.vmap(jnp.linalg.solve)(x[:, :3], x[:, 3]), (n // 12, 4, 3)


def five_time_steps(n):
    return lambda x: lax.scan(lambda u, _: (u + bratu(u, 1.0), None), x, length=5)[0], (n,)


def loop_over_points(n):
    def f(x):
        body = lambda i, r: r.at[i].set(x[i - 1] * x[i + 1] - x[i])
        return lax.fori_loop(1, n - 1, body, jnp.zeros(n))

    return f, (n,)


def centered(n):
    return lambda x: x - x.mean(), (n,)


def traced_mesh(n):
    """Under `measure`, an argument given by its shape alone acts as a tracer does."""
    return lambda x, order: x[order], (n,), jax.ShapeDtypeStruct((n,), np.int32)


def measure(problem, n, repeats=5):
    """The least seconds, and the peak of NumPy's and Python's allocations in MiB."""
    f, shape, *args = problem(n)

    def detect():
        start = time.perf_counter()
        with contextlib.suppress(jaxjac.SparsityError):
            jaxjac.jacobian_sparsity(
                f, jax.ShapeDtypeStruct(shape, float), *args, max_nnz=next(fresh)
            )
        return time.perf_counter() - start

    seconds = min(detect() for _ in range(repeats))
    tracemalloc.start()
    detect()
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return seconds, peak


def main():
    print("| refused at n = 10⁶ | seconds | MiB |\n| --- | --- | --- |")
    for problem in centered, traced_mesh:  # first, so that the time includes loading numba
        seconds, peak = measure(problem, 10**6, repeats=1)
        print(f"| {problem.__name__} | {seconds:.2f} | {peak:.0f} |", flush=True)

    print("\n| problem | n | seconds at n, 10 n | ratio | MiB at n, 10 n | ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    runs = [(problem, 100_000) for problem in (stencil, small_solves, five_time_steps)]
    runs += [(problem, n) for problem in (mesh, shuffled_mesh) for n in (10_000, 100_000)]
    runs += [(loop_over_points, 2000)]
    for problem, n in runs:
        (t, m), (t10, m10) = measure(problem, n), measure(problem, 10 * n)
        times, memory = f"{t:.3f}, {t10:.3f} | {t10 / t:.1f}", f"{m:.1f}, {m10:.1f} | {m10 / m:.1f}"
        print(f"| {problem.__name__} | {n} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
