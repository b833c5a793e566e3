"""The public functions. They prepare optimistix's arguments, and leave the solve to it."""

from collections.abc import Callable
from typing import Any

import lineax as lx
import optimistix as optx

from .._errors import ModeError, warn
from .._pattern import Pattern, union
from .._solve import SparseSolver
from .._space import PyTree
from .adapters import as_root_finder, with_forward_mode
from .linear import HessianSolver, JacobianSolver, Refusal
from .residual import Residual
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
    _check(solver, adjoint)
    residual = Residual(fn, y0, args, has_aux, sparsity, options)
    if isinstance(solver, optx.AbstractMinimiser):
        warn(
            f"root_find with {type(solver).__name__} minimizes a norm, and the Hessian of a norm "
            "is dense, so jaxjac makes nothing sparse here. Use optimistix's Newton, Chord, "
            "LevenbergMarquardt or Dogleg."
        )
    else:
        is_fit = isinstance(solver, optx.AbstractLeastSquaresSolver)
        sparse, options = _sparse_steps(residual, solver, options)
        if is_fit and _can_differentiate_as_root(residual, solver, adjoint):
            # optimistix gives a least-squares solver no tags.
            sparse, is_fit, tags = as_root_finder(sparse), False, frozenset()
        solver, adjoint = sparse, _sparse_adjoint(residual, solver, adjoint, is_fit)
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
    _check(solver, adjoint)
    residual = Residual(fn, y0, args, has_aux, sparsity, options)
    sparse, options = _sparse_steps(residual, solver, options)
    solver, adjoint = sparse, _sparse_adjoint(residual, solver, adjoint, is_fit=True)
    keywords: dict[str, Any] = {"has_aux": has_aux, "max_steps": max_steps, "throw": throw}
    return optx.least_squares(fn, solver, y0, args, options, adjoint=adjoint, tags=tags, **keywords)


def _sparse_steps(residual: Residual, solver: Any, options: Any) -> tuple[Any, Any]:
    """The solver and the options to use."""
    if reason := dense_part(solver):
        warn(reason)
    is_reversible = residual.may_reverse and isinstance(solver, optx.AbstractLeastSquaresSolver)

    def replace(slot: Slot) -> lx.AbstractLinearSolver:
        if not is_open(slot):
            return slot.linear
        if not (residual.jacobian.has_forward_mode or is_reversible):
            raise ModeError(_NO_FORWARD_MODE)
        return slot.kind(residual.jacobian.sparsity, getattr(slot.linear, "method", "auto"))

    solver = replace_slots(replace, solver)
    if is_reversible:
        options = {**options, "jac": "fwd"}  # "bwd" calls jax.jacrev, which is dense
        if not residual.jacobian.has_forward_mode:
            solver = with_forward_mode(solver, residual.jacobian.sparsity)
    return solver, options


def _sparse_adjoint(residual: Residual, solver: Any, adjoint: Any, is_fit: bool) -> Any:
    """The adjoint to use with the user's `solver`. A fit's solves with the Hessian."""
    # A problem too large to factor is so for the adjoint too. But the Hessian of a tridiagonal
    # Jacobian, say, is not tridiagonal.
    method = _chosen(solver).method
    method = method if not is_fit or method in ("iterative", "superlu") else "auto"

    def replace(slot: Slot) -> lx.AbstractLinearSolver:
        if not is_open(slot):
            return slot.linear
        sparsity = _adjoint_sparsity(residual, solver)
        if isinstance(sparsity, Exception):
            return Refusal(str(sparsity))
        kind = HessianSolver if is_fit else JacobianSolver
        return kind(sparsity, getattr(slot.linear, "method", method))

    return replace_slots(replace, adjoint)


def _can_differentiate_as_root(residual: Residual, solver: Any, adjoint: Any) -> bool:
    """Whether J is square and has a JVP, and the user has chosen no solver for the Hessian."""
    if type(adjoint) is not optx.ImplicitAdjoint or not all(map(is_open, slots_of(adjoint))):
        return False
    sparsity = _adjoint_sparsity(residual, solver)
    if isinstance(sparsity, Exception):
        return False
    m, n = Pattern.from_matrix(sparsity).shape
    return m == n and (not residual.may_reverse or residual.jacobian.has_forward_mode)


def _adjoint_sparsity(residual: Residual, solver: Any) -> Any:
    """The Jacobian's pattern, or the error that stands in its way."""
    if residual.sparsity is not None:
        return residual.jacobian.sparsity
    if (given := _chosen(solver).sparsity) is not None:
        pattern = Pattern.from_matrix(given)
        m, n = pattern.shape  # `SparseSolver` adds the diagonal, so the user may have left it out
        return union(pattern, Pattern.banded(n, 0, 0)) if m == n else pattern
    try:
        return residual.jacobian.sparsity
    except Exception as error:  # JAX has no one error for a function that has no derivative
        return error  # the steps can do without, and no derivative may be asked for


def _chosen(solver: Any) -> SparseSolver:
    """The `SparseSolver` that the user gave for the steps, or else the default one."""
    linears = (slot.linear for slot in slots_of(solver))
    return next((x for x in linears if isinstance(x, SparseSolver)), SparseSolver())


def _check(solver: Any, adjoint: Any) -> None:
    if isinstance(solver, optx.AbstractFixedPointSolver):
        raise TypeError(
            f"{type(solver).__name__} finds fixed points, not roots or fits. For a sparse "
            "fixed-point problem, call jaxjac.root_find on fn(y, args) - y with optimistix.Newton."
        )
    if not isinstance(solver, optx.AbstractIterativeSolver):
        raise TypeError(
            f"Expected an optimistix solver, such as Newton(rtol=1e-5, atol=1e-5), not {solver!r}. "
            "The arguments are (fn, solver, y0, args), and a lineax solver goes in linear_solver=."
        )
    if not isinstance(adjoint, optx.AbstractAdjoint):
        raise TypeError(
            f"Expected an optimistix adjoint, such as ImplicitAdjoint(), not {adjoint!r}."
        )
