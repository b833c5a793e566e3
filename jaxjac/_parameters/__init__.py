"""Jacobians in a model's parameters: dense, but with structure in each row."""

from .descent import aggregated_grad, gramian, jac_to_grad
from .sample import sample_jacobian

__all__ = ["aggregated_grad", "gramian", "jac_to_grad", "sample_jacobian"]
