"""What a user is told about a `budget`: what it comes to, and what makes it go less far."""

from __future__ import annotations

import math
from collections.abc import Iterator

from sweeper.formatting import show_duration
from sweeper.scheduler.costs import Costs
from sweeper.views.events import Notice


def budget_notices(costs: Costs, total: float, slots: int, *, is_over: bool) -> Iterator[Notice]:
    """Each has a key, so that it is shown once."""
    seconds = costs.seconds_per_training()
    if seconds and costs.unit == "trainings" and costs.spent < total / 2:
        steps = f" of {costs.unit_length:,} steps" if (costs.unit_length or 0) > 1 else ""
        rest = (total - costs.spent) * seconds / min(slots, total)
        told = f"one training{steps} takes about {_rounded(seconds)}, and the rest of the budget"
        yield Notice(f"{told} about {_rounded(rest)} plus each trial's start", False, "budget")
    is_warm = len(costs.ledger.start_ups) > 2 * slots + 2  # The first attempts import libraries.
    if is_warm and (length := costs.unit_length) and costs.fewest_steps > length / 2:
        steps = f"{min(math.ceil(costs.fewest_steps), length):,} of {length:,} steps"
        told = (
            f"a trial takes longer to start than to train, so none is paused in its first {steps}"
        )
        yield Notice(told, False, "budget:slow_start")
    for key, text in _warnings(costs, total, is_over):
        yield Notice(text, key=f"budget:{key}")


def _rounded(seconds: float) -> str:
    return show_duration(max(float(f"{seconds:.2g}"), 1))


def _warnings(costs: Costs, total: float, is_over: bool) -> Iterator[tuple[str, str]]:
    ledger = costs.ledger
    if ledger.restarts and not ledger.resumes:
        yield (
            "starts_over",
            "a paused trial was no longer frozen and started over, and the repeated steps count"
            f" against the budget: so far {ledger.redone} of {ledger.steps}. Only a Python"
            " objective can avoid that: save with `trial.checkpoint()` before it raises"
            " TrialPruned, and load `trial.last_checkpoint`",
        )
    # Trials may differ from `max_step`. If all end at one other step, the setting is a mistake.
    given, last = costs.given_max_step, min(ledger.last_steps, default=0)
    are_alike = ledger.last_steps == {ledger.furthest}
    is_sure = are_alike and len(ledger.complete) >= (1 if is_over else 2)
    if given and is_sure and not ledger.shortfalls and not 0.9 * given <= last <= given:
        yield (
            "max_step",
            f"trials end at step {last}, but the budget counts in trainings that end at `max_step`"
            f" ({given}); set that to the last step that is reported",
        )
    if ledger.silent_complete and not ledger.starts:
        yield (
            "no_reports",
            "the objective reports no steps, so every trial is a whole training; call"
            " `trial.report` and `trial.should_prune` to get more from the budget",
        )
    if _is_too_small(costs, total):
        told = (
            "the budget is too small for one training, so the sweep goes over it to finish"
            " one; raise `budget` to search"
        )
        if costs.unit == "seconds" and not ledger.furthest:
            told = (
                "the time of `budget` is over and no trial has got past step 0, so the sweep goes"
                " on until one ends; if it hangs, stop the sweep and set `stall_timeout`"
            )
        yield "too_small", told


def _is_too_small(costs: Costs, total: float) -> bool:
    if costs.unit == "trainings":
        return total < 1
    ledger = costs.ledger
    return (
        costs.elapsed > total
        and len(ledger.complete) + len(ledger.silent_complete) <= 1
        and len(ledger.trainings) <= len(ledger.running) + 1
    )
