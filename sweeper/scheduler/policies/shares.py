"""Divides `n_trials` and `budget` equally among the values of `compare`."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sweeper.config.setting_readers import BudgetSize
from sweeper.config.settings import Settings
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.specs import SEARCH
from sweeper.views.events import Notice

if TYPE_CHECKING:
    from sweeper.scheduler.policies.budgeted import BudgetedSearch


@dataclass(frozen=True)
class SearchPolicies:
    """What decides on the new trials of a search, or of one value's part of it."""

    limits: SearchLimits
    budget: BudgetedSearch | None
    proposers: Sequence[p.Policy]
    """In the order of their urgency. The budget is among them."""
    count_left: Callable[[], int] | None = None


@dataclass(eq=False)
class Part:
    """The search for one value."""

    value: Any
    key: str
    name: str
    """The value as text: `key` as it is stored, and this as messages show it."""
    ledger: Ledger
    search: SearchPolicies
    seconds: float
    """Its part of the sweep's time."""
    slot_seconds: float
    used_up: float
    """A share of time that it was found to have used up."""
    gave_up: bool = False

    @property
    def policies(self) -> list[p.Policy]:
        return [self.search.limits, *self.search.proposers]


class Shares:
    """What each value may spend, and what it has spent."""

    def __init__(self, settings: Settings, slots: int, stored: Mapping[str, float]) -> None:
        """`stored` is what `spending` returned in the last run."""
        self.settings, self.slots, self._stored = settings, slots, dict(stored)
        self.parts: dict[str, Part] = {}
        self._is_divided = False
        self._side_by_side = 1
        """How many values have slots at one time. Each sees its time pass that much faster."""

    def stored_for(self, key: str) -> dict[str, float]:
        """One value's own entries of the last run's `spending`."""
        entries = ((*name.partition(" "), amount) for name, amount in self._stored.items())
        return {name: amount for name, _, of, amount in entries if of == key}

    def spending(self) -> dict[str, float]:
        """What is spent by unit, in all and then by each value."""
        spent = {**self._stored, "seconds": self._seconds}
        for key, part in self.parts.items():
            own = part.search.budget.spending() if part.search.budget else {}
            # Before the shares are set, a search takes the whole budget for its own.
            if own.pop("used_up", None) and self._is_divided:
                own["used_up"] = self._share_of_budget
            own |= {"seconds": part.seconds, "slot_seconds": part.slot_seconds}
            spent |= {f"{name} {key}": amount for name, amount in own.items()}
        if self.settings.budget and not self._is_timed:
            spent["trainings"] = round(sum(map(self._spent, self.parts.values())), 4)
        return spent

    def has_spare(self) -> bool:
        budgets = (part.search.budget for part in self.open_parts())
        return all(budget and budget.has_spare() for budget in budgets)

    def runs_that_fit(self) -> float:
        """How many more trainings a confirmation may run, if the values take turns."""
        costs = (part.search.budget.costs for part in self.parts.values() if part.search.budget)
        repeats = [seconds for each in costs if (seconds := each.seconds_per_repeat())]
        if not (self._is_timed and repeats):
            return math.inf
        left = self._share_of_budget * len(self.parts) - self._seconds
        return max(left, 0) // statistics.fmean(repeats) * self.slots

    def count_left(self) -> int:
        counters = (part.search.count_left for part in self.parts.values())
        return sum(count() for count in counters if count)

    def open_parts(self) -> list[Part]:
        return [e for e in self.parts.values() if not (e.gave_up or self._is_used_up(e))]

    def had(self, part: Part) -> float:
        """How much of the sweep the value has had, for comparing it with the others."""
        if self._is_timed:
            return part.slot_seconds
        return self._spent(part) if self.settings.budget else part.search.limits.taken

    def match_earlier_values(self) -> Iterator[p.Order]:
        """A value that is added gets as much as the others have had, even beyond the sweep's limit.

        That least share is stored with the limit, and lapses if the user lowers the limit.
        """
        parts, size = self.parts.values(), self.settings.budget
        new = ", ".join(part.name for part in parts if not part.ledger.trainings)
        trials, total = self.settings.n_trials or 0, size.total if size else 0.0
        most_trials = max(part.search.limits.taken for part in parts)
        for name, limit, share, had in (
            ("n_trials", trials, math.ceil(trials / len(parts)), most_trials),
            ("budget", total, total / len(parts), max(map(self._spent, parts))),
        ):
            if new and limit and had > max(share, self._least(name, limit)):
                self._stored |= {f"least_{name}": had, f"limit_{name}": limit}
                told = f"{new} gets as much as each earlier value has had, which is beyond `{name}`"
                yield Notice(told, warning=False)
                yield m.StoreSpending(SEARCH, self.spending())

    def divide(self) -> Iterator[tuple[Part, m.Steered]]:
        """Each value, with the news that tells its search its share."""
        waiting = sum(not self._is_used_up(part) for part in self.parts.values())
        self._side_by_side = max(min(waiting, self.slots), 1)
        slots = max(self.slots // self._side_by_side, 1)
        for place, part in enumerate(self.parts.values()):
            part.gave_up = False
            settings = self.settings.for_value(part.value).but(**self._limits_of(place))
            yield part, m.Steered(settings, slots=slots)
        self._set_clocks()
        self._is_divided = True

    def pass_time(self, passed: float, working: Counter[Part]) -> None:
        """Share out those seconds, so that the values' times add up to the sweep's.

        `working` counts each value's slots. No value's clock may run faster than its trials do, or
        it could not plan to finish them. So where few values have slots, those that wait bear the
        rest of the time. They all do during the confirmation.
        """
        each = passed / max(len(working), self._side_by_side)
        for part, slots in working.items():
            part.seconds += each
            part.slot_seconds += slots * passed
        waiting = [part for part in self.open_parts() if part not in working]
        for part in waiting:
            part.seconds += min((passed - each * len(working)) / len(waiting), each)
        self._set_clocks()

    def _set_clocks(self) -> None:
        for part in self.parts.values():
            if budget := part.search.budget:
                budget.costs.elapsed = part.seconds * self._side_by_side

    def _least(self, name: str, limit: float) -> float:
        holds = limit >= self._stored.get(f"limit_{name}", 0.0)
        return self._stored.get(f"least_{name}", 0.0) * holds

    def _limits_of(self, place: int) -> dict[str, Any]:
        limits: dict[str, Any] = {}
        if trials := self.settings.n_trials:
            each, rest = divmod(trials, len(self.parts))
            limits["n_trials"] = max(each + (place < rest), int(self._least("n_trials", trials)))
        if size := self.settings.budget:
            speed = self._side_by_side if self._is_timed else 1
            limits["budget"] = BudgetSize(size.unit, self._share_of_budget * speed)
        return limits

    @property
    def _share_of_budget(self) -> float:
        total = self.settings.budget.total if self.settings.budget else 0.0
        return max(total / len(self.parts), self._least("budget", total))

    @property
    def _is_timed(self) -> bool:
        return self.settings.budget is not None and self.settings.budget.unit == "seconds"

    @property
    def _seconds(self) -> float:
        return sum(part.seconds for part in self.parts.values())

    def _is_used_up(self, part: Part) -> bool:
        return self._is_timed and part.used_up >= self._share_of_budget

    def _spent(self, part: Part) -> float:
        budget = part.search.budget
        return budget.costs.spent if budget and not self._is_timed else part.seconds
