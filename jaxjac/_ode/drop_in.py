"""`diffrax.diffeqsolve`, with sparse solvers put in before diffrax's jit hides the indices."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from .._errors import warn
from .._pattern import Pattern
from .._solve import SparseSolver
from .._space import PyTree
from .implicit import SparseImplicit, needs_pattern
from .rosenbrock import Rosenbrock, require_ode
from .sparsity import Sparsity, detect
from .tableau import Tableau

# From a term, and a pattern that its solver holds, to the pattern to use.
Finder = Callable[[Any, Any], Sparsity | None]


def diffeqsolve(
    terms: PyTree,
    solver: diffrax.AbstractSolver,
    t0: Any,
    t1: Any,
    dt0: Any,
    y0: PyTree,
    args: PyTree = None,
    *,
    saveat: diffrax.SaveAt = diffrax.SaveAt(t1=True),  # noqa: B008
    stepsize_controller: diffrax.AbstractStepSizeController = diffrax.ConstantStepSize(),  # noqa: B008
    adjoint: diffrax.AbstractAdjoint = diffrax.RecursiveCheckpointAdjoint(),  # noqa: B008
    event: diffrax.Event | None = None,
    max_steps: int | None = 4096,
    throw: bool = True,
    progress_meter: diffrax.AbstractProgressMeter = diffrax.NoProgressMeter(),  # noqa: B008
    solver_state: PyTree = None,
    controller_state: PyTree = None,
    made_jump: Any = None,
    discrete_terminating_event: Any = None,
    sparsity: Any = None,
) -> diffrax.Solution:
    """`diffrax.diffeqsolve` with no dense Jacobian, in the solve or in its derivatives.

    It serves diffrax's implicit solvers and `Rosenbrock`. Explicit solvers run as they are. A
    linear solver that was chosen for the root finder or the adjoint is kept.

    Args:
        sparsity: The pattern of the vector field's Jacobian in y, in any form that `sparse_jacfwd`
            takes; for an IMEX solver, that of the implicit term. If it misses an entry, the solve
            raises. By default it is detected, and may rely on concrete integer arrays in `terms`
            and `args`.

    The other arguments and the result are diffrax's.
    """
    if isinstance(solver, type):
        raise TypeError(f"The solver must be an instance, not a class: write {solver.__name__}().")
    given = Sparsity.of(sparsity)

    def find(term: Any, own: Any) -> Sparsity | None:
        t, y = _as_solved(y0, t0, t1, dt0, saveat)
        if known := given or Sparsity.of(own):
            return known
        # diffrax explains what is wrong with anything else.
        return detect(term, t, y, args) if isinstance(term, diffrax.AbstractTerm) else None

    adjoint = _sparse_adjoint(adjoint, solver, terms, find)
    return diffrax.diffeqsolve(
        terms,
        _sparse_solver(solver, terms, find),
        t0,
        t1,
        dt0,
        y0,
        args,
        saveat=saveat,
        stepsize_controller=stepsize_controller,
        adjoint=adjoint,
        event=event,
        max_steps=max_steps,
        throw=throw,
        progress_meter=progress_meter,
        solver_state=solver_state,
        controller_state=controller_state,
        made_jump=made_jump,
        discrete_terminating_event=discrete_terminating_event,
    )


def _sparse_solver(solver: Any, terms: PyTree, find: Finder) -> Any:
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        inner = _sparse_solver(solver.solver, terms, find)
        if inner is solver.solver:
            return solver
        if type(solver) is diffrax.HalfSolver and isinstance(inner, SparseImplicit):
            return _HalfImplicit(inner)
        return eqx.tree_at(lambda wrapper: wrapper.solver, solver, inner)
    if type(solver) is Rosenbrock:
        require_ode(terms)
        return Rosenbrock(find(terms, solver._sparsity))
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    if not Tableau.can_read(solver):
        warn(
            f"{type(solver).__name__} has a step of its own, which jaxjac can't make sparse. It "
            "runs as in diffrax, where its Jacobians and its derivative may be dense. Use "
            "jaxjac.Rosenbrock, or a solver that is defined by a Butcher tableau."
        )
        return solver

    tableau, chosen = Tableau.of(solver), getattr(solver.root_finder, "linear_solver", None)
    if chosen is None:
        warn(
            f"The root finder {type(solver.root_finder).__name__} has no linear_solver for jaxjac "
            "to set, so any Jacobian that it makes may be dense. Use diffrax.VeryChord, "
            "optimistix.Chord or optimistix.Newton."
        )
    parts = getattr(terms, "terms", ()) if tableau.is_split else (terms,)
    term = parts[tableau.implicit] if len(parts) > tableau.implicit else None
    sparsity = find(term, getattr(chosen, "sparsity", None)) if needs_pattern(chosen) else None
    return SparseImplicit(solver, sparsity, plain=isinstance(term, diffrax.ODETerm))


def _sparse_adjoint(adjoint: Any, solver: Any, terms: PyTree, find: Finder) -> Any:
    if isinstance(adjoint, diffrax.BacksolveAdjoint):
        # Its state is larger, so the pattern is detected when that is known. Only a solver that
        # was meant for the backward pass may bring one.
        own = "solver" in adjoint.kwargs
        backward = adjoint.kwargs.get("solver", solver)
        sparse = _sparse_solver(backward, None, lambda _, held: Sparsity.of(held) if own else None)
        if sparse is backward:
            return adjoint
        return diffrax.BacksolveAdjoint(**{**adjoint.kwargs, "solver": sparse})
    if not isinstance(adjoint, diffrax.ImplicitAdjoint):
        return adjoint
    chosen = adjoint.linear_solver
    if not needs_pattern(chosen) or getattr(chosen, "sparsity", None) is not None:
        return adjoint
    # It differentiates `solver.func`, which for other terms may not have the shape of the state.
    fits = isinstance(terms, diffrax.ODETerm) or isinstance(solver, Rosenbrock)
    sparsity = find(terms, getattr(solver, "_sparsity", None)) if fits else None
    pattern = sparsity and Pattern.from_matrix(sparsity.pattern)
    sparse = SparseSolver(pattern, getattr(chosen, "method", "auto"))
    return eqx.tree_at(lambda x: x.linear_solver, adjoint, sparse)


def _as_solved(y0: PyTree, *times: Any) -> tuple[jax.ShapeDtypeStruct, PyTree]:
    """The types that the vector field will see: diffrax promotes the state to that of the times."""
    numbers = [x for x in jax.tree.leaves(times[:3]) if eqx.is_array_like(x)]
    numbers += filter(eqx.is_inexact_array, jax.tree.leaves(times[3:]))
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*numbers, float)
        like = lambda y: jax.ShapeDtypeStruct(jnp.shape(y), jnp.result_type(y, dtype))
        return jax.ShapeDtypeStruct((), dtype), jax.tree.map(like, y0)


class _HalfImplicit(diffrax.HalfSolver):
    """diffrax reads these from a `HalfSolver` of an implicit solver, though its own has neither."""

    root_finder = property(lambda self: self.solver.root_finder)
    scan_kind = property(lambda self: self.solver.scan_kind)
