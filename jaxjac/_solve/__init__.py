"""From an operator to a solution: assemble its entries, choose a method, factor, and refine."""

from .choose import describe
from .solver import SparseSolver, solve

__all__ = ["SparseSolver", "describe", "solve"]
