"""Plans a confirmation, keeps its runs in a study of their own, and hands its answer on."""

from __future__ import annotations

import math
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from sweeper.access.history import program_changes
from sweeper.access.opening import OpenStudy, disk_errors, open_study
from sweeper.access.reading import read_study
from sweeper.access.snapshot import State, StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import Answer
from sweeper.analysis.finalists import (
    choose_candidates,
    runs_expected,
    runs_of,
    state_of,
    store_plan,
    stored_plan,
    way_to_confirm,
    winner_to_keep,
)
from sweeper.analysis.results import group_failures, ranked_trials
from sweeper.analysis.standings import ConfirmationPlan, fresh_seeds, most_further_seeds
from sweeper.analysis.standings import Run as RunOnSeed
from sweeper.analysis.verdict import Confirmed, read_confirmed
from sweeper.config.algorithms import Choice
from sweeper.config.readers import Invalid
from sweeper.config.setting_readers import Confirm, read_confirm
from sweeper.config.settings import Trait, defaults_of
from sweeper.coordinator.retention import FileRetention
from sweeper.coordinator.trial_store import Hooks, TrialStore
from sweeper.errors import ConfigError, Doubt, SweepFailed
from sweeper.formatting import counted, one_line
from sweeper.objective.globals import CarriedGlobals
from sweeper.running.assembly import Run, make_launcher
from sweeper.running.program import Program
from sweeper.scheduler import messages as m
from sweeper.scheduler.policies.confirmation import CONFIRMATION, ConfirmationRuns, Planned
from sweeper.scheduler.policies.defaults import defaults_are_due
from sweeper.scheduler.specs import SEARCH
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.locks import FolderLock
from sweeper.study.manifest import read_manifest, stored_settings
from sweeper.study.record import CONFIRMS
from sweeper.study.steering import take_up_commands
from sweeper.views import events
from sweeper.views.exports import ExportsView, export_answer
from sweeper.views.overview import remember_listing
from sweeper.views.progress import progress_view
from sweeper.views.report import write_report
from sweeper.views.trackers import tracker_views


@dataclass(frozen=True)
class ConfirmRequest:
    """What to confirm. A number left out is that of the last confirmation, or of the setting."""

    top: int | None = None
    seeds: int | None = None
    carry_globals: Sequence[str] = ()
    views: Sequence[events.View] = ()

    @classmethod
    def read(cls, top: object, seeds: object, prefix: str = "") -> ConfirmRequest:
        """Checks the two numbers as a user gave them. `prefix` is for their names in an error."""
        try:
            asked = read_confirm({"top": top, "seeds": seeds})
        except Invalid as invalid:
            told = (f"{prefix}{each.path[0]}: {each.message}" for each in invalid.mistakes)
            raise ConfigError("\n".join(told)) from None
        assert asked
        return cls(None if top is None else asked.top, None if seeds is None else asked.seeds)


def confirm_ended_study(
    program: Program,
    folder: StudyFolder,
    request: ConfirmRequest,
    read: Callable[[], StudySnapshot],
) -> Confirmed | None:
    """For `sweep confirm` and `Sweeper.confirm`. Returns None if it was stopped before its end.

    The search's own storage is only read.
    """
    program.check()
    refuse_confirmation_folder(folder)
    with ExitStack() as stack:
        with disk_errors():
            stack.callback(FolderLock(folder).release)
        manifest, settings = read_manifest(folder), program.settings
        assert manifest
        cwd = manifest.working_directory(folder)
        changed = program_changes(manifest, settings, program.origin, cwd)
        if changed:
            raise ConfigError(
                f"{shown(folder.path)} was searched with another program ({'; '.join(changed)});"
                " confirm it with that one"
            )
        if program.in_python:  # A script's keywords lack what `sweep set` has changed.
            stated = manifest.but(settings=stored_settings(settings, cwd), given=(*settings.given,))
            settings = take_up_commands(manifest, stated, settings, cwd, is_resumed=False)[1]
            program = replace(program, settings=settings)
        study = read()
        _refuse_unfit(study, program)
        if settings.compare and (request.top or 1) > 1:
            raise ConfigError("top: with `compare`, the best of each value is run; leave it out")
        launcher = stack.enter_context(closing(make_launcher(program)))
        display = progress_view(quiet=settings.quiet, show_output=settings.show_output)
        opened = OpenStudy(folder, manifest, cwd, study.study, settings)
        run = stack.enter_context(closing(Run(program, opened, launcher, display)))
        confirming = Confirming(run, request, lambda: study)

        run.execute(study, [confirming.policy])

        shutdown = run.scheduler.shutdown
        doubt = None
        if isinstance(shutdown.error, Doubt):
            is_automatic = settings.confirm or program.in_python
            then = "" if is_automatic else f", and then `{way_to_confirm(study)}`"
            doubt = run.withdraw_doubted(shutdown.error, then)
        if shutdown.storage_is_lost or not confirming.end(quietly=bool(doubt)):
            if doubt:
                raise ConfigError(doubt)
            shutdown.raise_if_cut_short()
            return None
        confirming.raise_if_all_failed()
        if manifest.doubt:
            opened.store_manifest(opened.manifest.but(doubt=None))
        with disk_errors():
            write_report(study)
            remember_listing(study)
        _tell_trackers(run, study)
    return read_confirmed(study)


def _tell_trackers(run: Run, study: StudySnapshot) -> None:
    """The search's trackers have ended, and still have its best single run as the answer."""
    state = run.opened.manifest.state
    study = replace(study, state="interrupted" if state == "running" else state)
    settings = run.opened.settings
    run.bus.views[SEARCH] = [*tracker_views(settings.track, run.bus.warn, settings.env)]
    for event in events.SweepBegan(study), events.SweepEnded(study):
        run.bus.show_beside_display(SEARCH, event)


def _refuse_unfit(study: StudySnapshot, program: Program) -> None:
    if len(study.directions) > 1:
        raise ConfigError(
            f"{study.name} has several objectives, so no one trial can win; choose from its Pareto"
            " front with `sweep top`"
        )
    if study.doubts_direction:
        raise ConfigError(str(study.doubt))
    if defaults_are_due(program.settings, study):
        raise ConfigError(
            f"{study.name} has not run these `defaults` yet; run the sweep again, which tries them"
            " even if it is finished, and then confirm"
        )
    if not ranked_trials(study):
        raise ConfigError(
            f"{study.name} has no completed trial to confirm, or none that keeps its constraints;"
            " let the search run first"
        )


def refuse_confirmation_folder(folder: StudyFolder) -> None:
    if folder.is_confirmation:
        study = shlex.quote(shown(folder.path.parent))
        raise ConfigError(
            f"{shown(folder.path)} holds the runs of a confirmation; go on with them by"
            f" `sweep confirm {study}`"
        )


class Confirming:
    """What the confirmation's policy needs done outside the loop, within a run."""

    def __init__(
        self, run: Run, request: ConfirmRequest, search: Callable[[], StudySnapshot]
    ) -> None:
        top, seeds = request.top or Confirm().top, request.seeds or Confirm().seeds
        candidates = len(run.opened.settings.compared_values) or top + 1
        self.policy = ConfirmationRuns(run.opened.settings, self._begin, candidates * seeds)
        self.runs_that_fit: Callable[[], float] = lambda: math.inf
        """A `budget` of time covers the confirmation that follows its search."""
        self._run, self._request, self._search = run, request, search
        self._store: TrialStore | None = None
        self._state: State = "interrupted"
        self._has_begun = self._is_shown = False
        self._held = run.held.enter_context(ExitStack())

    def end(self, *, quietly: bool = False) -> bool:
        """Close the study of the runs, and write the answer's files. False if runs are missing."""
        if not self._store:
            return self._has_begun
        store, self._store, study = self._store, None, self._search()
        plan = stored_plan(runs := store.snapshot("running"))
        assert plan
        self._runs, shutdown = runs, self._run.scheduler.shutdown
        is_whole = not state_of(plan, runs_of(runs.trials)).missing()
        self._state = "finished" if is_whole else shutdown.state(work_left=True)
        if self._is_shown:
            store.show(events.SweepEnded(replace(runs, state=self._state)))
        if not (is_whole or quietly):
            store.show(events.Notice(f"To go on: {way_to_confirm(study)}", False))
        if is_whole:  # Dropped finalists and further seeds have changed the number of runs.
            with suppress(OSError):
                settings = {**self._opened.manifest.settings, "n_trials": runs.spent}
                self._opened.store_manifest(self._opened.manifest.but(settings=settings))
        self._held.close()
        with disk_errors():
            export_answer(study.folder.path, Answer(study))
        return is_whole

    def raise_if_all_failed(self) -> None:
        if self._state == "finished" and not any(run.values for run in self._runs.trials):
            told = "no run of the confirmation gave a value"
            for group in group_failures(self._runs.trials)[:1]:
                reason = group.example.record.reason
                told += f"; {len(group.trials)} ended as {group.outcome}: {reason}"
            again = way_to_confirm(self._search())
            raise SweepFailed(f"{told}\nOnce that is mended: {again}", self._runs.study)

    def _begin(self) -> list[m.Event]:
        self.end(quietly=True)
        study, run = self._search(), self._run
        self._has_begun = True
        if not ranked_trials(study):
            return []
        _refuse_without_baseline(study)
        folder = study.folder.confirmation
        earlier = read_study(folder.path) if folder.manifest.exists() else None
        if not (asked := self._within_the_time(self._asked(earlier), study, earlier)):
            told = "the time of `budget` is over, so the result is not confirmed; to confirm it"
            run.bus.warn(f"{told}: {way_to_confirm(study)}")
            return []
        plan = self._plan(study, earlier, asked)
        if why_anew := earlier and self._why_of_no_use(earlier, plan):
            earlier, plan = None, self._plan(study, earlier, asked, is_anew=True)
        runs = runs_of(trials := earlier.trials if earlier else ())
        missing = state_of(plan, runs).missing()
        settings = run.opened.settings.but(
            **defaults_of(Trait.SEARCH_ONLY),
            name=f"{study.name[:40]}-confirmation",
            direction=study.directions,
            n_trials=runs_expected(plan, trials),
            sampler=Choice("random"),
            pruner=Choice("none"),
            confirm=asked,
        )
        origin, cwd = run.program.origin, run.opened.cwd
        opened = open_study(settings, origin, folder=folder, fresh=bool(why_anew), cwd=cwd)
        self._opened, self._state = opened, "interrupted"
        self._held.callback(lambda: opened.close(self._state))
        store_plan(opened.study, plan)
        for key, value in study.study.user_attrs.items() if missing else ():
            opened.study.set_user_attr(key, value)
        views = [*self._request.views, ExportsView()] if missing else []
        store = self._store = run.add_study(CONFIRMATION, opened, self._hooks(), views)
        self._is_shown = bool(missing)
        if missing:
            export_answer(study.folder.path, Answer(study))
            store.show(events.SweepBegan(store.began))
            store.show(events.Notice(_announce(plan, runs), warning=False))
            anew = [f"the confirmation begins anew, because {why_anew}"] if why_anew else []
            for warning in (*anew, *opened.warnings, *settings.seed_warnings()):
                store.show(events.Notice(warning))
        store.begin()
        return [Planned(plan, study, store.began.trials)]

    def _asked(self, earlier: StudySnapshot | None) -> Confirm:
        request, setting = self._request, self._run.opened.settings.confirm
        last = Confirm(**earlier.settings["confirm"]) if earlier else setting or Confirm()
        if setting and self._run.program.in_python:  # The script may have been edited since.
            last = setting
        return Confirm(request.top or last.top, request.seeds or last.seeds)

    def _within_the_time(
        self, asked: Confirm, study: StudySnapshot, earlier: StudySnapshot | None
    ) -> Confirm | None:
        """With fewer seeds or finalists if need be. Two seeds are the least that say anything."""
        finalists, defaults = self._candidates(study, earlier, asked.top)
        runs = runs_of(earlier.trials if earlier else ())
        room = self.runs_that_fit() + sum(run.candidate in (*finalists, defaults) for run in runs)
        few, baseline = min(asked.seeds, 3), defaults is not None
        if study.settings.get("compare"):  # No value can be left out.
            seeds = int(min(asked.seeds, room / (len(finalists) + baseline or 1)))
            return Confirm(asked.top, seeds) if seeds >= 2 else None
        fewer = [
            *(Confirm(asked.top, seeds) for seeds in range(asked.seeds, few, -1)),
            *(Confirm(top, few) for top in range(asked.top, 0, -1)),
            Confirm(1, 2),
        ]
        fits = (c for c in fewer if (min(c.top, len(finalists)) + baseline) * c.seeds <= room)
        return next(fits, None)

    def _candidates(
        self, study: StudySnapshot, earlier: StudySnapshot | None, top: int
    ) -> tuple[tuple[int, ...], int | None]:
        last = earlier and stored_plan(earlier)
        return choose_candidates(study, top, last.of_the_search if last else ())

    def _plan(
        self,
        study: StudySnapshot,
        earlier: StudySnapshot | None,
        asked: Confirm,
        *,
        is_anew: bool = False,
    ) -> ConfirmationPlan:
        """A plan that begins anew takes only its winner from the `earlier` one, and no seeds."""
        finalists, defaults = self._candidates(study, earlier, asked.top)
        if not finalists:
            raise ConfigError(
                f"every result of {study.name} is from before its parameters changed; raise"
                " `n_trials` or `budget`, so that the search tries the present ones"
            )
        kept = winner_to_keep(study, earlier, finalists, defaults) if earlier else None
        finalists += () if kept is None else (kept,)
        candidates = {*finalists, defaults} - {None}
        seeds, further = self._seeds(
            study, None if is_anew else earlier, asked.seeds, len(candidates)
        )
        compare = study.settings.get("compare")
        further = () if compare else further
        minimize = study.directions[0] == "minimize"
        return ConfirmationPlan(finalists, defaults, seeds, minimize, further, compare, kept)

    def _seeds(
        self, study: StudySnapshot, earlier: StudySnapshot | None, count: int, candidates: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The seeds for every candidate, and the further ones for those that are close."""
        seeds: tuple[int, ...] = ()
        further: tuple[int, ...] = ()
        if earlier and (last := stored_plan(earlier)):
            seeds, further = last.seeds, last.further_seeds
            if count > len(seeds):
                seeds, further = seeds + further, ()
            # A seed that has been run always counts, or a user could leave out one that went badly.
            begun = {run.record.seed for run in earlier.trials}
            seeds = tuple(
                seed for place, seed in enumerate(seeds) if place < count or seed in begun
            )
        used = {*seeds, *further, *(trial.record.seed for trial in study.trials)}
        seed = self._run.opened.settings.seed
        key = secrets.randbits(64) if seed is None else seed
        seeds += fresh_seeds(key, count - len(seeds), used)
        wanted = most_further_seeds(candidates, len(seeds))
        return seeds, further + fresh_seeds(key, wanted - len(further), used.union(seeds))

    def _why_of_no_use(self, earlier: StudySnapshot, plan: ConfirmationPlan) -> str | None:
        """None if the earlier confirmation's runs may count."""
        run, manifest = self._run, read_manifest(earlier.folder)
        assert manifest
        # One failure among the first runs of a confirmation that was cut short is a result.
        if earlier.state == "finished" and not any(each.values for each in earlier.trials):
            return "all its earlier runs failed"
        runs = runs_of(earlier.trials)
        sources = {run.source.version(), *(each.record.source for each in runs.values())} - {None}
        # An edit may be only of a comment, so it leaves a finished verdict alone, unless that
        # asked for the seed to be used, or the search has gone on with the edited code.
        result = state_of(plan, runs).result()
        searched = {trial.record.source for trial in self._search().trials if trial.values}
        is_due = not result or result.may_ignore_seed or run.source.version() in searched
        is_edited = len(sources) > 1 and is_due
        if len(sources) > 1 and not is_due:
            folder = shown(earlier.folder.path)
            run.bus.warn(
                f"the verdict is for the code before your edit; for a new one, remove {folder}"
            )
        changes = program_changes(manifest, run.opened.settings, run.program.origin, run.opened.cwd)
        return "the objective has changed since some of its runs" if is_edited or changes else None

    def _hooks(self) -> Hooks:
        run, names, retention = self._run, self._request.carry_globals, None
        if (keep := run.opened.settings.keep_best) != "all":
            retention = FileRetention(max(1, keep), run.bus.warn, _finalist_of)
            self._held.callback(retention.close)
        carried = _UnchangedGlobals(run.program.objective, names) if names else None
        return Hooks(carried=carried, retention=retention)


def _refuse_without_baseline(study: StudySnapshot) -> None:
    trial = study.latest_of_defaults if study.settings.get("defaults") else None
    if trial and not study.settings.get("compare") and (why := study.why_not_the_defaults(trial)):
        raise Doubt(f"the confirmation has nothing to compare with: {why}")


class _UnchangedGlobals(CarriedGlobals):
    """Gives each run the script's globals, and takes none back."""

    def write(self, values: Mapping[str, Any]) -> None:
        pass


def _finalist_of(run: TrialSnapshot) -> object:
    """Runs from before an edit no longer count, so they must not displace those that do."""
    return run.user_attrs.get(CONFIRMS), run.record.source


def _announce(plan: ConfirmationPlan, runs: Mapping[RunOnSeed, TrialSnapshot]) -> str:
    ended = (run for run, trial in runs.items() if trial.outcome.has_ended)
    seeds = {*plan.seeds, *plan.further_seeds}
    done = sum(run.candidate in plan.candidates and run.seed in seeds for run in ended)
    missing = max(plan.most_runs - done, len(state_of(plan, runs).missing()))
    finalists = ", ".join(map(str, plan.finalists))
    who = f"trial{'s' * (len(plan.finalists) > 1)} {finalists}"
    who += "" if plan.defaults is None else " and the defaults"
    if plan.compare:
        who = f"the best trial of each {one_line(plan.compare)}"
    return (
        f"confirming {who} on {len(plan.seeds)} fresh seeds:"
        f" at most {counted(missing, 'run')} to go"
    )
