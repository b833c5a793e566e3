"""From a pattern to a coloring: which columns, or rows, can share one derivative pass."""

from .bounds import lower_bound
from .choose import color
from .coloring import Coloring, period, sources

__all__ = ["Coloring", "color", "lower_bound", "period", "sources"]
