"""`parity selftest`: faults must be caught, located and named, and honest variants must pass."""

from parity.selftest.planting import Selftest

__all__ = ["Selftest"]
