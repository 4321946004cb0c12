"""Proposes the trial of `defaults`, and stops a sweep whose confirmation could not use it."""

from __future__ import annotations

from collections.abc import Iterator

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.config.script_values import left_out_of_defaults
from sweeper.config.settings import Settings
from sweeper.errors import Doubt
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.policies.enqueued import ListedTrials
from sweeper.scheduler.specs import SEARCH, TrialSpec
from sweeper.study.record import DEFAULTS, Outcome, spelled


def defaults_spec(settings: Settings) -> TrialSpec:
    omitted = tuple(left_out_of_defaults(settings)[0])
    return TrialSpec(
        DEFAULTS, settings.defaults, may_pause=False, may_prune=False, is_owed=True, omitted=omitted
    )


def defaults_are_due(settings: Settings, study: StudySnapshot) -> bool:
    """Whether `defaults` has yet to run, or it or the parameters have changed since it did."""
    if not (settings.defaults and (trial := study.latest_of_defaults)):
        return bool(settings.defaults)
    omitted, drawn = left_out_of_defaults(settings)
    is_same = spelled(trial.fixed) == spelled(settings.defaults)
    is_same &= {*trial.record.omitted} == {*omitted}
    is_outdated = {*drawn} - trial.params.keys() or not study.has_present_parameters(trial)
    return not is_same or (trial.outcome is Outcome.COMPLETE and bool(is_outdated))


class Defaults(ListedTrials):
    """The defaults run even in a finished study, and are never pruned or paused."""

    def __init__(self, settings: Settings, study: StudySnapshot) -> None:
        super().__init__([defaults_spec(settings)] * defaults_are_due(settings, study))
        self._settings = settings

    def hear(self, news: p.News, sweep: p.Sweep) -> Iterator[p.Order]:
        yield from super().hear(news, sweep)
        match news:
            case m.TrialStored(id, trial) if id.study == SEARCH and trial.record.is_defaults:
                is_needed = self._settings.confirm and not self._settings.compare
                if is_needed and (problem := self._why_of_no_use(trial)):
                    told = f"`confirm` has nothing to compare with: {problem}"
                    failed = [id] * trial.outcome.is_fault
                    yield m.Failed(Doubt(told, failed, spares_running=True))

    def _why_of_no_use(self, trial: TrialSnapshot) -> str | None:
        if trial.outcome is Outcome.ERROR and (omitted := trial.record.omitted):
            entries = ", ".join(f"{name}: ..." for name in omitted)
            return (
                f"your defaults failed without {', '.join(omitted)}:\n  {trial.record.reason}\n"
                f"If the script needs them, add to `defaults`: {{{entries}}}"
            )
        return trial.why_not_the_defaults(self._settings.command)
