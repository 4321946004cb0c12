"""Gives each value of `compare` a search of its own, with an equal share of the sweep.

A value's search consists of the policies that a whole sweep would have. They see a study whose
only trials are that value's, and which lacks the compared parameter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.settings import Settings
from sweeper.formatting import show_params
from sweeper.launchers.base import Crowded
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.policies.shares import Part, SearchPolicies, Shares
from sweeper.scheduler.specs import SEARCH, Continue, TrialId, TrialSpec, Upcoming, Work
from sweeper.scheduler.states import Attempt
from sweeper.storage.internals import choice_of
from sweeper.study.record import spelled
from sweeper.views.events import Notice

T = TypeVar("T")

MakePolicies = Callable[
    [Settings, Sequence[TrialSnapshot], Ledger, Mapping[str, float]], SearchPolicies
]
"""Takes the settings, the stored trials, their ledger, and the stored spending."""


class ComparedSearches(p.Policy):
    """The policy behind `compare`."""

    def __init__(
        self, shares: Shares, trials: Sequence[TrialSnapshot], ledger: Ledger, make: MakePolicies
    ) -> None:
        self._shares, self._name, self._make = shares, str(shares.settings.compare), make
        self._trials, self._ledger = [trial for trial in trials if trial.folder], ledger
        self._begun: dict[str, Part] = {}
        """Includes the values that `sweep set` has since taken out."""
        self._part_of: dict[int, Part] = {}
        self._part_of_run: dict[TrialId, Part | None] = {}
        """The runs of the confirmation. Each value's own `Deadline` watches those of that value."""
        self._undrawn: dict[int, p.TrialCreated] = {}
        """New trials whose value the sampler has yet to draw."""
        self._last_tick: float | None = None
        self._begin_new_values()

    def queues(self, sweep: p.Sweep) -> Iterator[Iterable[Work | Upcoming]]:
        """The value that has the fewest slots comes first, and then the one that has had least."""
        working, shares = self._slots_in_use(sweep), self._shares
        for part in sorted(shares.open_parts(), key=lambda each: (working[each], shares.had(each))):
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
        parts = self._shares.open_parts()
        return is_owed or any(self._admits(each, work, ahead, sweep) for each in parts)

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
                self._shares.settings, self._shares.slots = settings, slots or self._shares.slots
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
                for part in self._shares.parts.values():
                    yield from self._tell(part, news, sweep)

    def _divide(self, sweep: p.Sweep) -> Iterator[p.Order]:
        yield from self._shares.match_earlier_values()
        for part, share in self._shares.divide():
            yield from self._tell(part, share, sweep)

    def _begin_new_values(self) -> None:
        values = {spelled(value): value for value in self._shares.settings.compared_values}
        self._begun |= {key: self._begin(values[key]) for key in values if key not in self._begun}
        self._shares.parts = {key: self._begun[key] for key in values}

    def _begin(self, value: Any) -> Part:
        key = spelled(value)
        trials = [each for each in self._trials if choice_of(each.stored, self._name) == key]
        ledger = Ledger.of(trials)
        own = self._shares.stored_for(key)
        length = {"length": own["length"]} if "length" in own else {}
        search = self._make(self._shares.settings.for_value(value), trials, ledger, length)
        spent = own.get("seconds", 0.0), own.get("slot_seconds", 0.0), own.get("used_up", 0.0)
        part = Part(value, key, show_params({self._name: value}), ledger, search, *spent)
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

    def _pass_time(self, tick: m.Tick, sweep: p.Sweep) -> None:
        last, self._last_tick, shares = self._last_tick, sweep.now, self._shares
        if last is not None and sweep.attempts and not tick.all_pending:
            shares.slots = max(shares.slots, len(sweep.attempts))  # A cluster may have more.
            shares.pass_time(sweep.now - last, self._slots_in_use(sweep))

    def _slots_in_use(self, sweep: p.Sweep) -> Counter[Part]:
        return Counter(filter(None, map(self._part_of_attempt, sweep.attempts.values())))

    # Between the sweep and a value's own policies

    def _admits(self, part: Part, work: Work, ahead: Sequence[TrialSpec], sweep: p.Sweep) -> bool:
        if isinstance(work, TrialSpec):
            work = replace(work, params=self._rest_of(work.params))
        ahead = [spec for spec in ahead if self._part_of_spec(spec) is part]
        view = self._view(part, sweep)
        return all(policy.admits(work, ahead, view) for policy in part.policies)

    def _take_in(self, number: int, part: Part | None, sweep: p.Sweep) -> Iterator[p.Order]:
        if part and (created := self._undrawn.pop(number, None)):
            self._part_of[number] = part
            self._ledger.copy_to(part.ledger, number)
            spec = replace(created.spec, queue=None)
            yield from self._tell(part, replace(created, spec=spec), sweep)

    def _tell(self, part: Part | None, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        if not part:
            return
        view = self._view(part, sweep)
        for order in [order for policy in part.policies for order in policy.hear(news, view)]:
            match order:
                case m.StoreSpending():
                    yield m.StoreSpending(SEARCH, self._shares.spending())
                case p.GiveUp(why) if self._has_other_hope(part):
                    part.gave_up = True
                    yield Notice(f"{part.name}: {why}", key=f"gave up {part.key}")
                case Notice(key="budget"):
                    pass  # It would call this value's share the rest of the budget.
                case _:
                    yield order

    def _has_other_hope(self, part: Part) -> bool:
        return any(each is not part and not each.gave_up for each in self._shares.parts.values())

    def _make_room(self, tokens: Sequence[str], sweep: p.Sweep) -> Iterator[p.Order]:
        """The value with the most frozen trials releases one."""
        owners = {t: self._part_of_attempt(sweep.paused[t]) for t in tokens if t in sweep.paused}
        for part, _ in Counter(owners.values()).most_common(1):
            own = tuple(token for token, owner in owners.items() if owner is part)
            if part:
                yield from self._tell(part, Crowded(own), sweep)
            else:  # The value is no longer among the choices.
                yield p.Release(sweep.paused[own[0]])

    def _view(self, part: Part, sweep: p.Sweep) -> p.Sweep:
        attempts = {
            token: attempt
            for token, attempt in sweep.attempts.items()
            if self._part_of_attempt(attempt) is part
            or (attempt.trial and self._part_of_run.get(attempt.trial.id) is part)
        }
        return replace(sweep, attempts=attempts)

    def _with_value(self, part: Part, work: Work | Upcoming) -> Work | Upcoming:
        if not isinstance(work, TrialSpec):
            return work
        return replace(work, params={**work.params, self._name: part.value}, queue=part.key)

    def _without_value(self, drawn: m.Drawn) -> m.Drawn:
        return m.Drawn(drawn.trial, self._rest_of(drawn.params), self._rest_of(drawn.distributions))

    def _rest_of(self, params: Mapping[str, T]) -> dict[str, T]:
        return {name: each for name, each in params.items() if name != self._name}

    def _part_with(self, params: Mapping[str, Any]) -> Part | None:
        return self._shares.parts.get(spelled(params[self._name])) if self._name in params else None

    def _part_of_spec(self, spec: TrialSpec) -> Part | None:
        return self._part_with(spec.params) if spec.study == SEARCH else None

    def _part_of_trial(self, id: TrialId) -> Part | None:
        return self._part_of.get(id.number) if id.study == SEARCH else None

    def _part_of_attempt(self, attempt: Attempt) -> Part | None:
        if attempt.spec:
            return self._part_of_spec(attempt.spec)
        return self._part_of_trial(attempt.trial.id) if attempt.trial else None
