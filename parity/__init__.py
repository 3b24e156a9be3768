"""Compare an engine with upstream, tap by tap.

pytest imports this package in every project, so it imports next to nothing until a function is called.
"""

from parity.api import Report, compare, gate, judge, kernels, run
from parity.errors import ParityError

__all__ = ["ParityError", "Report", "compare", "gate", "judge", "kernels", "run"]
