"""Evaluating a plan, as part of the caller's program or as a compiled program of its own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax

from .._color import Coloring
from .._detect import Detection, fingerprint, is_readable
from .._operators import Signature
from .._space import PyTree
from .._trace import Derivative, Traced
from .compress import Compressor
from .formats import assemble, export
from .passes import Passes
from .verify import verified


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that was decided at trace time."""

    coloring: Coloring
    pinned: Detection | None  # the detection whose pins the pattern needs, if it has any
    linear: bool
    signature: Signature
    format: str
    chunk_size: int | None
    check: bool


def evaluate(traced: Traced, plan: Plan) -> tuple[PyTree, PyTree]:
    """What the call keeps, and the Jacobian."""
    derivative, values = traced.derivative, traced.values
    everything = *values.values(), *derivative.inner_constants.values()
    if derivative.opaque or not all(map(is_readable, everything)):
        kept, jacobian = _run(derivative, plan, values)
    else:  # nothing is being traced, so compile once instead of dispatching each operation
        inner = tuple(fingerprint(x, "value") for x in derivative.inner_constants.values())
        kept, jacobian = _compiled(_Job((derivative.key, inner), plan, derivative))(values)
    return traced.rebuild(kept), jacobian


@dataclasses.dataclass(frozen=True)
class _Job:
    key: Any
    plan: Plan
    derivative: Derivative = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _compiled(job: _Job) -> Callable[..., Any]:
    jit: Any = eqx.filter_jit if job.plan.check else jax.jit  # Equinox's tidies up `error_if`
    return jit(lambda values: _run(job.derivative, job.plan, values))


def _run(derivative: Derivative, plan: Plan, values: Mapping[int, Any]) -> tuple[list[Any], PyTree]:
    passes = Passes(
        derivative, values, plan.pinned.pins if plan.pinned else {}, plan.signature.dtype
    )
    compressor = Compressor(passes, plan.coloring, plan.chunk_size)
    operator = assemble(compressor, plan.format, plan.signature)
    if plan.check:
        operator = verified(operator, passes, plan.linear)
    return passes.kept(compressor.late), export(operator, plan.format)
