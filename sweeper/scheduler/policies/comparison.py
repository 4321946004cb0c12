"""Gives each value of `compare` a search of its own, with an equal share of the sweep.

A value's search consists of the policies that a whole sweep would have. They see a study whose
only trials are that value's, and which lacks the compared parameter.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.setting_readers import BudgetSize
from sweeper.config.settings import Settings
from sweeper.formatting import show_params
from sweeper.launchers.base import Crowded
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.specs import SEARCH, Continue, TrialId, TrialSpec, Upcoming, Work
from sweeper.scheduler.states import Attempt
from sweeper.storage.internals import choice_of
from sweeper.study.record import spelled
from sweeper.views.events import Notice

if TYPE_CHECKING:
    from sweeper.scheduler.policies.budgeted import BudgetedSearch

T = TypeVar("T")


@dataclass(frozen=True)
class SearchPolicies:
    """What decides on the new trials of a search, or of one value's part of it."""

    limits: SearchLimits
    budget: BudgetedSearch | None
    proposers: Sequence[p.Policy]
    """In the order of their urgency. The budget is among them."""
    count_left: Callable[[], int] | None = None


MakePolicies = Callable[
    [Settings, Sequence[TrialSnapshot], Ledger, Mapping[str, float]], SearchPolicies
]
"""Takes the settings, the stored trials, their ledger, and the stored spending."""


@dataclass(eq=False)
class _Part:
    """The search for one value."""

    value: Any
    ledger: Ledger
    search: SearchPolicies
    seconds: float
    """Its part of the sweep's time."""
    slot_seconds: float
    used_up: float
    """A share of time that it was found to have used up."""
    gave_up: bool = False

    @property
    def key(self) -> str:
        return spelled(self.value)

    @property
    def policies(self) -> list[p.Policy]:
        return [self.search.limits, *self.search.proposers]


class ComparedSearches(p.Policy):
    """The policy behind `compare`."""

    def __init__(
        self,
        settings: Settings,
        trials: Sequence[TrialSnapshot],
        ledger: Ledger,
        make: MakePolicies,
        slots: int = 1,
        stored: Mapping[str, float] = {},
    ) -> None:
        """`stored` is what `spending` returned in the last run."""
        assert settings.compare
        self._name, self._settings, self._make = settings.compare, settings, make
        self._slots, self._stored = slots, dict(stored)
        self._parts: dict[str, _Part] = {}
        self._begun: dict[str, _Part] = {}
        """With those of the values that `sweep set` has since taken out."""
        self._part_of: dict[int, _Part] = {}
        self._part_of_run: dict[TrialId, _Part | None] = {}
        """The runs of the confirmation. Each value's own `Deadline` watches those of that value."""
        self._undrawn: dict[int, p.TrialCreated] = {}
        """New trials whose value the sampler has yet to draw."""
        self._trials, self._ledger = [trial for trial in trials if trial.folder], ledger
        self._last_tick: float | None = None
        self._is_divided = False
        self._side_by_side = 1
        """How many values have slots at one time. Each sees its time pass that much faster."""
        self._begin_new_values()

    def spending(self) -> dict[str, float]:
        """What is spent by unit, in all and then by each value."""
        spent = {**self._stored, "seconds": self._total("seconds")}
        for key, part in self._parts.items():
            own = part.search.budget.spending() if part.search.budget else {}
            # Before the shares are set, a search takes the whole budget for its own.
            if own.pop("used_up", None) and self._is_divided:
                own["used_up"] = self._share_of_budget
            own |= {"seconds": part.seconds, "slot_seconds": part.slot_seconds}
            spent |= {f"{name} {key}": amount for name, amount in own.items()}
        if self._settings.budget and not self._is_timed:
            spent["trainings"] = round(self._total("trainings"), 4)
        return spent

    def has_spare(self) -> bool:
        budgets = (part.search.budget for part in self._open_parts())
        return all(budget and budget.has_spare() for budget in budgets)

    def runs_that_fit(self) -> float:
        """How many more trainings a confirmation may run, if the values take turns."""
        costs = (part.search.budget.costs for part in self._parts.values() if part.search.budget)
        repeats = [seconds for each in costs if (seconds := each.seconds_per_repeat())]
        if not (self._is_timed and repeats):
            return math.inf
        left = self._share_of_budget * len(self._parts) - self._total("seconds")
        return max(left, 0) // statistics.fmean(repeats) * self._slots

    def count_left(self) -> int:
        counters = (part.search.count_left for part in self._parts.values())
        return sum(count() for count in counters if count)

    def queues(self, sweep: p.Sweep) -> Iterator[Iterable[Work | Upcoming]]:
        """The value that has the fewest slots comes first, and then the one that has had least."""
        working = Counter(map(self._part_of_attempt, sweep.attempts.values()))
        for part in sorted(self._open_parts(), key=lambda each: (working[each], self._had(each))):
            for policy in part.search.proposers:
                yield map(partial(self._with_value, part), policy.propose(self._view(part, sweep)))

    def admits(self, work: Work, ahead: Sequence[TrialSpec], sweep: p.Sweep) -> bool:
        if (work.trial if isinstance(work, Continue) else work).study != SEARCH:
            return True
        if isinstance(work, Continue):
            part = self._part_of.get(work.trial.number)
        else:
            part = self._part_of_spec(work)
        if part:
            return self._admits(part, work, ahead, sweep)
        is_owed = isinstance(work, Continue) or work.is_owed
        return is_owed or any(self._admits(each, work, ahead, sweep) for each in self._open_parts())

    def judge(self, attempt: Attempt, sweep: p.Sweep) -> p.Judgement | None:
        if (part := self._part_of_attempt(attempt)) and part.search.budget:
            return part.search.budget.judge(attempt, self._view(part, sweep))
        return None

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        match news:
            case m.Opened(study):
                if study == SEARCH:
                    yield from self._divide(sweep)
            case m.Steered(settings, slots=slots):
                self._settings, self._slots = settings, slots or self._slots
                self._begin_new_values()
                yield from self._divide(sweep)
            case p.TrialCreated(trial, spec):
                if spec.study == SEARCH:
                    self._undrawn[trial.id.number] = news
                    yield from self._take_in(trial.id.number, self._part_of_spec(spec), sweep)
            case m.Drawn(id, params):
                part = self._part_with(params)
                if id.study != SEARCH:
                    self._part_of_run[id] = part
                else:
                    yield from self._take_in(id.number, part, sweep)
                    yield from self._tell(part, self._without_value(news), sweep)
            case p.AttemptStarted(attempt) | p.Asked(attempt):
                yield from self._tell(self._part_of_attempt(attempt), news, sweep)
            case p.TrialChanged(trial):
                yield from self._tell(self._part_of_trial(trial.id), news, sweep)
            case m.TrialStored(id):
                yield from self._tell(self._part_of_trial(id), news, sweep)
            case Crowded(tokens):
                yield from self._make_room(tokens, sweep)
            case _:
                if isinstance(news, m.Tick):
                    self._pass_time(news, sweep)
                    news = replace(news, all_pending=True)  # So no budget counts it a second time.
                for part in self._parts.values():
                    yield from self._tell(part, news, sweep)

    # The shares

    def _divide(self, sweep: p.Sweep) -> Iterator[p.Order]:
        """Tell each value's search its share."""
        yield from self._match_earlier_values()
        waiting = sum(not self._is_used_up(part) for part in self._parts.values())
        self._side_by_side = max(min(waiting, self._slots), 1)
        slots = max(self._slots // self._side_by_side, 1)
        for place, part in enumerate(self._parts.values()):
            part.gave_up = False
            settings = self._settings.for_value(part.value).but(**self._limits_of(place))
            yield from self._tell(part, m.Steered(settings, slots=slots), sweep)
        self._set_clocks()
        self._is_divided = True

    def _begin_new_values(self) -> None:
        values = {spelled(value): value for value in self._settings.compared_values}
        self._begun |= {key: self._begin(values[key]) for key in values if key not in self._begun}
        self._parts = {key: self._begun[key] for key in values}

    def _begin(self, value: Any) -> _Part:
        key = spelled(value)
        trials = [each for each in self._trials if choice_of(each.stored, self._name) == key]
        ledger = Ledger.of(trials)
        keys = (each.partition(" ") for each in self._stored)
        own = {name: self._stored[f"{name} {key}"] for name, _, of in keys if of == key}
        length = {"length": own["length"]} if "length" in own else {}
        search = self._make(self._settings.for_value(value), trials, ledger, length)
        seconds = own.get("seconds", 0.0), own.get("slot_seconds", 0.0)
        part = _Part(value, ledger, search, *seconds, own.get("used_up", 0.0))
        past: list[p.News] = [m.Opened(SEARCH, "", ledger, trials)]
        for trial in trials:
            self._part_of[trial.number] = part
            self._ledger.copy_to(ledger, trial.number)
            drawn = m.Drawn(TrialId(SEARCH, trial.number), trial.drawn, trial.stored.distributions)
            past.append(self._without_value(drawn))
        # This only fills the policies' memory, so no order comes of it.
        for news in past:
            list(self._tell(part, news, p.Sweep()))
        return part

    def _match_earlier_values(self) -> Iterator[p.Order]:
        """A value that is added gets as much as the others have had, even beyond the sweep's limit.

        That least share is stored with the limit, and lapses if the user lowers the limit.
        """
        parts, stored = self._parts.values(), self._stored
        new = [part for part in parts if not part.ledger.trainings]
        size = self._settings.budget
        trials, total = self._settings.n_trials or 0, size.total if size else 0.0
        for name, limit, share, had in (
            (
                "n_trials",
                trials,
                -(-trials // len(parts)),
                max(e.search.limits.taken for e in parts),
            ),
            ("budget", total, total / len(parts), max(map(self._spent, parts))),
        ):
            if new and limit and had > max(share, self._least(name, limit)):
                stored |= {f"least_{name}": had, f"limit_{name}": limit}
                names = ", ".join(map(self._name_of, new))
                told = (
                    f"{names} gets as much as each earlier value has had, which is beyond `{name}`"
                )
                yield Notice(told, warning=False)
                yield m.StoreSpending(SEARCH, self.spending())

    def _least(self, name: str, limit: float) -> float:
        holds = limit >= self._stored.get(f"limit_{name}", 0.0)
        return self._stored.get(f"least_{name}", 0.0) * holds

    def _limits_of(self, place: int) -> dict[str, Any]:
        limits: dict[str, Any] = {}
        if trials := self._settings.n_trials:
            each, rest = divmod(trials, len(self._parts))
            limits["n_trials"] = max(each + (place < rest), int(self._least("n_trials", trials)))
        if size := self._settings.budget:
            speed = self._side_by_side if self._is_timed else 1
            limits["budget"] = BudgetSize(size.unit, self._share_of_budget * speed)
        return limits

    @property
    def _share_of_budget(self) -> float:
        total = self._settings.budget.total if self._settings.budget else 0.0
        return max(total / len(self._parts), self._least("budget", total))

    @property
    def _is_timed(self) -> bool:
        return self._settings.budget is not None and self._settings.budget.unit == "seconds"

    def _is_used_up(self, part: _Part) -> bool:
        return self._is_timed and part.used_up >= self._share_of_budget

    def _open_parts(self) -> list[_Part]:
        return [
            each for each in self._parts.values() if not (each.gave_up or self._is_used_up(each))
        ]

    def _spent(self, part: _Part) -> float:
        budget = part.search.budget
        return budget.costs.spent if budget and not self._is_timed else part.seconds

    def _total(self, unit: str) -> float:
        parts = self._parts.values()
        return sum(part.seconds if unit == "seconds" else self._spent(part) for part in parts)

    def _had(self, part: _Part) -> float:
        if self._is_timed:
            return part.slot_seconds
        return self._spent(part) if self._settings.budget else part.search.limits.taken

    def _pass_time(self, tick: m.Tick, sweep: p.Sweep) -> None:
        """Share out the time since the last tick, so that the values' times add up to the sweep's.

        No value's clock may run faster than its trials do, or it could not plan to finish them.
        So where few values have slots, those that wait bear the rest of the time. They all do
        during the confirmation.
        """
        last, self._last_tick = self._last_tick, sweep.now
        attempts = map(self._part_of_attempt, sweep.attempts.values())
        working = Counter(part for part in attempts if part)
        if last is None or tick.all_pending or not sweep.attempts:
            return
        self._slots = max(self._slots, len(sweep.attempts))  # A cluster may turn out to have more.
        passed = sweep.now - last
        each = passed / max(len(working), self._side_by_side)
        for part, slots in working.items():
            part.seconds += each
            part.slot_seconds += slots * passed
        waiting = [part for part in self._open_parts() if part not in working]
        for part in waiting:
            part.seconds += min((passed - each * len(working)) / len(waiting), each)
        self._set_clocks()

    def _set_clocks(self) -> None:
        for part in self._parts.values():
            if budget := part.search.budget:
                budget.costs.elapsed = part.seconds * self._side_by_side

    # Between the sweep and a value's own policies

    def _admits(self, part: _Part, work: Work, ahead: Sequence[TrialSpec], sweep: p.Sweep) -> bool:
        if isinstance(work, TrialSpec):
            work = replace(work, params=self._rest_of(work.params))
        ahead = [spec for spec in ahead if self._part_of_spec(spec) is part]
        view = self._view(part, sweep)
        return all(policy.admits(work, ahead, view) for policy in part.policies)

    def _take_in(self, number: int, part: _Part | None, sweep: p.Sweep) -> Iterator[p.Order]:
        if part and (created := self._undrawn.pop(number, None)):
            self._part_of[number] = part
            self._ledger.copy_to(part.ledger, number)
            spec = replace(created.spec, queue=None)
            yield from self._tell(part, replace(created, spec=spec), sweep)

    def _tell(self, part: _Part | None, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        if not part:
            return
        view = self._view(part, sweep)
        for order in [order for policy in part.policies for order in policy.hear(news, view)]:
            match order:
                case m.StoreSpending():
                    yield m.StoreSpending(SEARCH, self.spending())
                case p.GiveUp(why) if any(each is not part for each in self._hopeful_parts()):
                    part.gave_up = True
                    yield Notice(f"{self._name_of(part)}: {why}", key=f"gave up {part.key}")
                case Notice(key="budget"):
                    pass  # It would call this value's share the rest of the budget.
                case _:
                    yield order

    def _hopeful_parts(self) -> Iterator[_Part]:
        return (part for part in self._parts.values() if not part.gave_up)

    def _make_room(self, tokens: Sequence[str], sweep: p.Sweep) -> Iterator[p.Order]:
        """The value with the most frozen trials releases one."""
        owners = {t: self._part_of_attempt(sweep.paused[t]) for t in tokens if t in sweep.paused}
        for part, _ in Counter(owners.values()).most_common(1):
            own = tuple(token for token, owner in owners.items() if owner is part)
            if part:
                yield from self._tell(part, Crowded(own), sweep)
            else:  # The value is no longer among the choices.
                yield p.Release(sweep.paused[own[0]])

    def _view(self, part: _Part, sweep: p.Sweep) -> p.Sweep:
        attempts = {
            token: attempt
            for token, attempt in sweep.attempts.items()
            if self._part_of_attempt(attempt) is part
            or (attempt.trial and self._part_of_run.get(attempt.trial.id) is part)
        }
        return replace(sweep, attempts=attempts)

    def _with_value(self, part: _Part, work: Work | Upcoming) -> Work | Upcoming:
        if not isinstance(work, TrialSpec):
            return work
        return replace(work, params={**work.params, self._name: part.value}, queue=part.key)

    def _without_value(self, drawn: m.Drawn) -> m.Drawn:
        return m.Drawn(drawn.trial, self._rest_of(drawn.params), self._rest_of(drawn.distributions))

    def _rest_of(self, params: Mapping[str, T]) -> dict[str, T]:
        return {name: each for name, each in params.items() if name != self._name}

    def _part_with(self, params: Mapping[str, Any]) -> _Part | None:
        return self._parts.get(spelled(params[self._name])) if self._name in params else None

    def _part_of_spec(self, spec: TrialSpec) -> _Part | None:
        return self._part_with(spec.params) if spec.study == SEARCH else None

    def _part_of_trial(self, id: TrialId) -> _Part | None:
        return self._part_of.get(id.number) if id.study == SEARCH else None

    def _part_of_attempt(self, attempt: Attempt) -> _Part | None:
        if attempt.spec:
            return self._part_of_spec(attempt.spec)
        return self._part_of_trial(attempt.trial.id) if attempt.trial else None

    def _name_of(self, part: _Part) -> str:
        return show_params({self._name: part.value})
