"""From a coloring to a Jacobian's values, in the compiled program."""

from .formats import check_format, check_format_name
from .run import Plan, evaluate

__all__ = ["Plan", "check_format", "check_format_name", "evaluate"]
