"""First call, later calls and peak memory, beside asdex if it is installed.

Usage: python -m benchmarks.jacobians [problem[:size] ...]

Each library gets a process of its own, so that neither finds the other's work in JAX's caches and
each has its own peak. The two then take turns at the later calls.
"""

import importlib.util
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import jax
import numpy as np

from .problems import JACOBIANS, normal

ROUNDS = 15
state = {}  # of a worker process


def timed(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def first_call(library, name, size):
    """Seconds for detection, coloring, compilation and one call; the peak; the error."""
    module = importlib.import_module(library)
    problem, x, args = JACOBIANS[name](*size)
    f = lambda v, *args: problem(v.reshape(x.shape), *args).ravel()  # asdex needs vectors
    flat = x.ravel()

    def build_and_call():
        if library == "asdex":
            jacobian = jax.jit(module.jacobian(f, flat, *args))
        else:
            jacobian = jax.jit(module.sparse_jacfwd(f))
        state["call"] = lambda: jacobian(flat, *args)
        return state["call"]()

    seconds, J = timed(build_and_call)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**30 if sys.platform == "darwin" else 2**20
    )
    errors = []
    for v in normal(3, flat.size, seed=2):
        want = jax.jvp(lambda u: f(u, *args), (flat,), (v,))[1]
        errors.append(np.abs(J @ v - want).max() / np.abs(want).max())
    return seconds, peak, max(errors)


def later_call():
    return timed(state["call"])[0]


def compare(libraries, name, size):
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {x: stack.enter_context(ProcessPoolExecutor(1, spawn)) for x in libraries}
        firsts = {x: pools[x].submit(first_call, x, name, size).result() for x in libraries}
        rounds = [{x: pools[x].submit(later_call).result() for x in pools} for _ in range(ROUNDS)]
    for library, (seconds, peak, error) in firsts.items():
        if not error < 1e-10:
            raise SystemExit(f"{library} differs from jax.jvp on {name} by {error:.1e}")
        later = 1e3 * statistics.median(times[library] for times in rounds)
        print(f"| {name} | {library} | {seconds:.2f} | {later:.2f} | {peak:.2f} |", flush=True)


def main(problems):
    libraries = [x for x in ("jaxjac", "asdex") if importlib.util.find_spec(x)]
    print("| problem | library | first call, s | later calls, ms | peak, GiB |")
    print("| --- | --- | --- | --- | --- |")
    for problem in problems or JACOBIANS:
        name, *size = problem.split(":")
        compare(libraries, name, [*map(int, size)])


if __name__ == "__main__":
    main(sys.argv[1:])
