"""Neural Galerkin: solve u_t = F(u) by moving the parameters of a model of u.

The method is that of Bruna, Peherstorfer and Vanden-Eijnden (arXiv 2203.01360). At each time, the
parameters' velocity v is the least-squares solution of J v = F on sample points.
"""

from ._fit import fit
from ._points import Weighted
from ._solution import Solution, SolveError
from ._solve import solve
from ._velocity import vector_field

__all__ = ["Solution", "SolveError", "Weighted", "fit", "solve", "vector_field"]
