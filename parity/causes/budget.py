"""The search is bounded by its work and not by the clock, so that a busy machine names the same causes."""

from dataclasses import dataclass


class BudgetSpent(Exception):
    """Nothing more may be replayed."""


@dataclass
class Budget:
    left: float = float("inf")  # in the seconds that the work takes two idle cores

    def spend(self, seconds: float) -> None:
        self.left -= seconds
        if self.left < 0:
            raise BudgetSpent
