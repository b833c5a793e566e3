"""optimistix's root finding and least squares, with sparse linear solvers put in."""

from .wrappers import least_squares, root_find

__all__ = ["least_squares", "root_find"]
