"""Branches and implicit solves."""

from collections.abc import Sequence

from ..._trace import Op, Program
from ..constants import Choice, Varying
from ..context import Scope, rule
from ..linearity import solve_operands
from ..value import Value


@rule("cond")
def cond(scope: Scope, op: Op, index: Value, *args: Value) -> Sequence[Value]:
    """The branch taken if that is known, and otherwise the union of all."""
    # A branch without tangents bears on the pattern only if a rule later asks about its results.
    is_primal = scope.tangents.isdisjoint(op.outputs)
    bodies, which = op.bodies, index.value() if is_primal else scope.value(index)
    if which is not None and 0 <= which < len(bodies):
        bodies = (bodies[int(which)],)
    elif platforms := op.params.get("branches_platforms"):  # "mosaic" is for Pallas kernels only
        bodies = tuple(body for body, p in zip(bodies, platforms, strict=True) if p != ("mosaic",))
    branches = [scope.run(body, args) for body in bodies]

    def join(i: int, cases: Sequence[Value]) -> Value:
        if op.outputs[i] in scope.tangents:
            return scope.graph.union([index, *cases], cases[0].shape)
        defined = [x for x, body in zip(cases, bodies, strict=True) if not _is_filler(body, i)]
        joined = defined[0] if len(defined) == 1 else Choice(defined or cases)
        return Varying(joined, joined.shape, index.varying, lambda x: x) if index.varying else joined

    return [join(i, cases) for i, cases in enumerate(zip(*branches, strict=True))]


@rule("custom_linear_solve")
def linear_solve(scope: Scope, op: Op, *operands: Value) -> Sequence[Value]:
    return scope.run(op.bodies[0], solve_operands(op, operands), pinnable=False)


def _is_filler(body: Program, index: int) -> bool:
    """Whether an output only holds the place of another branch's residual, and is never read."""
    return any(op.name == "empty2" and op.outputs[0] == body.outputs[index] for op in body.ops)
