"""The linear solvers that are put in. An adjoint's does no work until a derivative is traced."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.sparse

from .._errors import SparsityError, warn
from .._operators import Operator, SparseOperator
from .._pattern import Pattern
from .._solve import SparseSolver
from .._solve.assemble import assemble, signature_of
from .._solve.choose import choose
from .._solve.refine import ROUNDING
from .._solve.solver import State
from .._space import PyTree

MAX_NNZ = 2**26  # of a Hessian; a dense one of this size takes several GB to color and factor
SMALL, GROWTH = 128**2, 16  # it gets a warning if it has so many entries, and times the Jacobian's

_OTHER_ADJOINTS = (
    "To differentiate without that matrix, pass adjoint=optimistix.ImplicitAdjoint(lineax.GMRES("
    "rtol, atol)) or adjoint=optimistix.RecursiveCheckpointAdjoint()."
)
_SINGLE = (
    "The derivative of this fit solves with its Hessian, which is not finite, or is singular in "
    "float32. Its condition number is about the square of the Jacobian's, so the fit itself may "
    "succeed. Call jax.config.update('jax_enable_x64', True) and use float64; if the fit has no "
    "unique solution, add residuals that pin it down."
)


class JacobianSolver(SparseSolver):
    """For the Jacobian itself, or for its damped stack.

    No diagonal is added: if the equations are not in the order of the unknowns, it would join
    distant parts of the mesh, and fill the factors.
    """

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> State:
        matrix = jax.lax.stop_gradient(assemble(operator, self.sparsity, shifted=False))
        method, is_single = self.method, jnp.finfo(matrix._dtype).bits < 64
        if method == "auto" and is_single and _squares(matrix.pattern, method):
            method = "superlu"  # the augmented system, as κ = 1e3 is too soon reached
        state = SparseSolver(method=method).init(self._prepare(matrix, method), options)
        return dataclasses.replace(state, signature=signature_of(operator))

    def _prepare(self, matrix: Operator, method: str) -> Operator:
        return matrix


class DampedSolver(JacobianSolver):
    """For Levenberg–Marquardt's stack of J and √λ I, inside a trust region.

    If J lacks full rank, as with a free origin or scale, λ falls until the step is partly rounding
    error. That must not end the solve: the trust region tries each step, and raises λ after a bad
    one. So any finite step is handed on, and λ is kept from vanishing in the factors.
    """

    def _prepare(self, matrix: Operator, method: str) -> Operator:
        values, pattern = matrix._entries(), matrix.pattern
        rows, n = pattern.shape
        entries, damping = jnp.split(values, [pattern.nnz - n])
        squares = SparseOperator(jnp.pad(abs(entries) ** 2, (0, n)), pattern)
        lengths = jnp.sqrt(squares._transpose()._apply(jnp.ones(rows, squares.values.dtype)))
        eps = float(jnp.finfo(values.dtype).eps)
        least = (ROUNDING * eps) ** 0.5 if _squares(pattern, method) else eps
        damping = jnp.maximum(abs(damping), least * lengths).astype(values.dtype)
        return SparseOperator(jnp.concatenate([entries, damping]), pattern)

    def compute(
        self, state: State, vector: PyTree, options: dict[str, Any]
    ) -> tuple[PyTree, lx.RESULTS, dict[str, Any]]:
        x, result, stats = super().compute(state, vector, options)
        # Nothing tries the transposed solves of a gradient. And lineax still reports any NaN.
        return x, result if state.transposed else lx.RESULTS.successful, stats


class HessianSolver(SparseSolver):
    """For the Hessian of ½‖r‖², where `sparsity` is the pattern of r's Jacobian J.

    It is JᵀJ + Σ rᵢ ∇²rᵢ, and ∇²rᵢ joins only the unknowns that row i of J has.
    """

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> State:
        if signature_of(operator).inputs.dtype.kind == "c":
            raise SparsityError(
                "A fit of complex unknowns can't be differentiated implicitly, as its Hessian is "
                "no complex matrix. Split the unknowns and residuals into real and imaginary parts."
            )
        jacobian = Pattern.from_matrix(self.sparsity)
        hessian = _gram(jacobian)
        if hessian is None:
            raise SparsityError(_too_dense(jacobian, f"more than {MAX_NNZ}"))
        if hessian.nnz > max(SMALL, GROWTH * jacobian.nnz):
            warn(_too_dense(jacobian, str(hessian.nnz)))
        return SparseSolver(hessian, self.method).init(operator, options)

    def compute(
        self, state: State, vector: PyTree, options: dict[str, Any]
    ) -> tuple[PyTree, lx.RESULTS, dict[str, Any]]:
        x, result, stats = super().compute(state, vector, options)
        if jnp.finfo(state.matrix._dtype).bits < 64:  # lineax would raise, with other advice
            finite = jnp.array([jnp.isfinite(b).all() for b in jax.tree.leaves(vector)]).all()
            x, result = eqx.error_if((x, result), finite & (result == lx.RESULTS.singular), _SINGLE)
        return x, result, stats


class Refusal(SparseSolver):
    """For an adjoint when no pattern could be found."""

    reason: str = eqx.field(static=True)

    def __init__(self, reason: str):
        super().__init__()
        self.reason = reason

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> State:
        raise SparsityError(
            f"The derivative of the solution needs the Jacobian. {self.reason}\n{_OTHER_ADJOINTS}"
        )


def _squares(pattern: Pattern, method: str) -> bool:
    """Whether the method forms normal equations, which square the condition number κ."""
    return getattr(choose(pattern, method), "squared", False)


@functools.lru_cache(maxsize=4)
def _gram(jacobian: Pattern) -> Pattern | None:
    """The pattern of JᵀJ, or None if it has too many entries."""
    matrix, transpose = jacobian.to_scipy(), jacobian.T.to_scipy()
    lengths = np.diff(jacobian.indptr)
    if int(lengths.max(initial=0)) ** 2 > MAX_NNZ:
        return None
    # Multiply in slices of rows that are sure to fit, to refuse before memory runs out.
    bounds = np.minimum(transpose @ lengths, jacobian.shape[1])
    cuts = np.flatnonzero(np.diff(bounds.cumsum() // MAX_NNZ)) + 1
    parts, total = [], 0
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        parts.append(transpose[start:stop] @ matrix)
        if (total := total + parts[-1].nnz) > MAX_NNZ:
            return None
    return Pattern.from_matrix(scipy.sparse.vstack(parts))


def _too_dense(jacobian: Pattern, entries: str) -> str:
    lengths = np.diff(jacobian.indptr)
    return (
        f"The derivative of this fit solves with its Hessian, which has {entries} entries where "
        f"the Jacobian has {jacobian.nnz}: residual {lengths.argmax()} depends on {lengths.max()} "
        f"unknowns, and joins every pair of them. {_OTHER_ADJOINTS}"
    )
