"""When a sweep has done enough, and when it should give up. Pure."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sweeper.study.record import Outcome

RANDOM_AFTER_SKIPS = 10
MAX_SKIPS = 300


@dataclass(frozen=True)
class Tally:
    spent: int
    """Ended trials that count against the budget, over all runs. The rest is of this run."""
    has_success: bool
    faults_in_a_row: int = 0
    failures: int = 0
    skips_in_a_row: int = 0

    def after(self, outcome: Outcome) -> Tally:
        if outcome is Outcome.SKIPPED:
            return replace(self, skips_in_a_row=self.skips_in_a_row + 1)
        return Tally(
            spent=self.spent + 1,
            has_success=self.has_success or outcome is Outcome.COMPLETE,
            faults_in_a_row=self.faults_in_a_row + 1 if outcome.is_fault else 0,
            failures=self.failures + outcome.is_failure,
        )

    @property
    def sampler_is_stuck(self) -> bool:
        return self.skips_in_a_row >= RANDOM_AFTER_SKIPS

    def why_give_up(self, max_failures: int, *, finite: bool) -> str | None:
        """Skipping through a `finite` list of points ends by itself."""
        if self.skips_in_a_row >= MAX_SKIPS and not finite:
            return (
                f"nothing fits in memory: {MAX_SKIPS} draws in a row were each at least as large "
                "as a trial that ran out; allow smaller values in the space, or add a fallback"
            )
        if 0 < max_failures <= self.faults_in_a_row:
            return f"gave up after {self.faults_in_a_row} failures in a row (see `max_failures`)"
        if 0 < 4 * max_failures <= self.failures and not self.has_success:
            return f"gave up after {self.failures} failures and no success (see `max_failures`)"
        return None


def meets(target: float | None, value: float, direction: str) -> bool:
    if target is None:
        return False
    return value >= target if direction == "maximize" else value <= target
