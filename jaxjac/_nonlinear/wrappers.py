"""The public functions. They prepare optimistix's arguments, and leave the solve to it."""

from collections.abc import Callable
from typing import Any

import lineax as lx
import optimistix as optx

from .._errors import ModeError, SparsityError, warn
from .._solve import SparseSolver
from .._space import PyTree
from .linear import HessianSolver, JacobianSolver, Refusal
from .residual import Residual
from .reverse import with_forward_mode
from .slots import Slot, dense_part, is_open, replace_slots, slots_of

_IMPLICIT = optx.ImplicitAdjoint()
_NO_FORWARD_MODE = (
    "The function calls a custom_vjp function, which has no forward mode, and this solver needs "
    "one. Give it a custom_jvp rule instead, or use GaussNewton, LevenbergMarquardt or Dogleg with "
    "options={'jac': 'bwd'}."
)


def root_find(
    fn: Callable[..., Any],
    solver: optx.AbstractRootFinder | optx.AbstractLeastSquaresSolver | optx.AbstractMinimiser,
    y0: PyTree,
    args: PyTree = None,
    options: dict[str, Any] | None = None,
    *,
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: optx.AbstractAdjoint = _IMPLICIT,
    throw: bool = True,
    tags: frozenset[object] = frozenset(),
    sparsity: Any = None,
) -> optx.Solution:
    """`optimistix.root_find`, with no dense Jacobian in the solve or in its derivatives.

    The default linear solvers of `solver` and `adjoint` are replaced by sparse ones. One that you
    chose is kept, and a `SparseSolver` without a pattern is given one.

    Args:
        sparsity: The pattern of the Jacobian of `fn(y, args)` in `y`, in any form that
            `sparse_jacfwd` takes. By default it is detected. The other arguments are optimistix's.
    """
    residual = Residual(fn, y0, args, has_aux, sparsity, options)
    if isinstance(solver, optx.AbstractMinimiser):
        warn(
            f"root_find with {type(solver).__name__} minimizes a norm, and the Hessian of a norm "
            "is dense, so jaxjac makes nothing sparse here. Use optimistix's Newton, Chord, "
            "LevenbergMarquardt or Dogleg."
        )
    else:
        is_fit = isinstance(solver, optx.AbstractLeastSquaresSolver)
        solver, options, adjoint = _sparsify(residual, solver, options, adjoint, is_fit)
    keywords: dict[str, Any] = {"has_aux": has_aux, "max_steps": max_steps, "throw": throw}
    return optx.root_find(fn, solver, y0, args, options, adjoint=adjoint, tags=tags, **keywords)


def least_squares(
    fn: Callable[..., Any],
    solver: optx.AbstractLeastSquaresSolver | optx.AbstractMinimiser,
    y0: PyTree,
    args: PyTree = None,
    options: dict[str, Any] | None = None,
    *,
    has_aux: bool = False,
    max_steps: int | None = 256,
    adjoint: optx.AbstractAdjoint = _IMPLICIT,
    throw: bool = True,
    tags: frozenset[object] = frozenset(),
    sparsity: Any = None,
) -> optx.Solution:
    """`optimistix.least_squares`, with no dense Jacobian in the solve, nor Hessian in derivatives.

    The arguments are those of `root_find`. `sparsity` is the pattern of the residuals' Jacobian;
    those of the damped system and of the Hessian follow from it.
    """
    residual = Residual(fn, y0, args, has_aux, sparsity, options)
    solver, options, adjoint = _sparsify(residual, solver, options, adjoint, True)
    keywords: dict[str, Any] = {"has_aux": has_aux, "max_steps": max_steps, "throw": throw}
    return optx.least_squares(fn, solver, y0, args, options, adjoint=adjoint, tags=tags, **keywords)


def _sparsify(
    residual: Residual, solver: Any, options: Any, adjoint: optx.AbstractAdjoint, is_fit: bool
) -> tuple[Any, Any, optx.AbstractAdjoint]:
    """The solver, options and adjoint to use. A fit's adjoint solves with the Hessian."""
    _check(solver, adjoint)
    if reason := dense_part(solver):
        warn(reason)
    chosen = [slot.linear for slot in slots_of(solver) if isinstance(slot.linear, SparseSolver)]
    is_reversible = residual.may_reverse and isinstance(solver, optx.AbstractLeastSquaresSolver)

    def for_steps(slot: Slot) -> lx.AbstractLinearSolver:
        if not is_open(slot):
            return slot.linear
        if not (residual.jacobian.has_forward_mode or is_reversible):
            raise ModeError(_NO_FORWARD_MODE)
        return slot.kind(residual.jacobian.sparsity, getattr(slot.linear, "method", "auto"))

    def for_derivatives(slot: Slot) -> lx.AbstractLinearSolver:
        if not is_open(slot):
            return slot.linear
        forward = chosen[0] if chosen else SparseSolver()
        # A problem too large to factor is so for the adjoint too. But the Hessian of a
        # tridiagonal Jacobian, say, is not tridiagonal.
        carries_over = not is_fit or forward.method in ("iterative", "superlu")
        method = getattr(slot.linear, "method", forward.method if carries_over else "auto")
        if forward.sparsity is not None and residual.sparsity is None:
            return (HessianSolver if is_fit else SparseSolver)(forward.sparsity, method)
        try:
            sparsity = residual.jacobian.sparsity
        except SparsityError as error:
            if residual.sparsity is not None:
                raise
            return Refusal(str(error))  # the steps can do without, and there may be no derivative
        return (
            HessianSolver(sparsity, method, False) if is_fit else JacobianSolver(sparsity, method)
        )

    solver = replace_slots(for_steps, solver)
    if is_reversible:
        options = {**options, "jac": "fwd"}  # "bwd" calls jax.jacrev, which is dense
        if not residual.jacobian.has_forward_mode:
            solver = with_forward_mode(solver, residual.jacobian.sparsity)
    return solver, options, replace_slots(for_derivatives, adjoint)


def _check(solver: Any, adjoint: Any) -> None:
    if isinstance(solver, optx.AbstractFixedPointSolver):
        raise TypeError(
            f"{type(solver).__name__} finds fixed points, not roots or fits. For a sparse "
            "fixed-point problem, call jaxjac.root_find on fn(y, args) - y with optimistix.Newton."
        )
    if not isinstance(solver, optx.AbstractIterativeSolver):
        raise TypeError(
            f"Expected an optimistix solver, such as Newton(rtol=1e-8, atol=1e-8), not {solver!r}. "
            "The arguments are (fn, solver, y0, args), and a lineax solver goes in linear_solver=."
        )
    if not isinstance(adjoint, optx.AbstractAdjoint):
        raise TypeError(
            f"Expected an optimistix adjoint, such as ImplicitAdjoint(), not {adjoint!r}."
        )
