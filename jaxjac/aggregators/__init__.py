"""Aggregators for Jacobian descent: from the Gramian J Jᵀ of m losses to m weights.

The update is `weights @ J`. Any function `aggregator(gramian, *, key=None)` that returns one weight
for each loss will do in `jaxjac.aggregated_grad` and `jaxjac.jac_to_grad`.
"""

from ._adaptive import IMTLG, MGDA, AlignedMTL, CAGrad, DualProj, PCGrad, UPGrad
from ._fixed import Constant, Mean, Sum

__all__ = [
    "IMTLG",
    "MGDA",
    "AlignedMTL",
    "CAGrad",
    "Constant",
    "DualProj",
    "Mean",
    "PCGrad",
    "Sum",
    "UPGrad",
]
