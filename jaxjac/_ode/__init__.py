"""Stiff ODEs in diffrax: its implicit solvers made sparse, and a Rosenbrock solver."""

from .drop_in import diffeqsolve
from .rosenbrock import Rosenbrock

__all__ = ["Rosenbrock", "diffeqsolve"]
