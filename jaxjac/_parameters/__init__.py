"""Jacobians in a model's parameters: dense, but with structure in each row."""

from .sample import sample_jacobian

__all__ = ["sample_jacobian"]
