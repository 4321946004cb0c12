"""One run of a study, from opening its folder to its summary."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import optuna

from sweeper.access.opening import OpenStudy, open_study
from sweeper.access.snapshot import State, StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import with_answer
from sweeper.analysis.results import group_failures
from sweeper.config.setting_warnings import warnings_about
from sweeper.config.settings import Settings
from sweeper.coordinator.coordinator import count_slots
from sweeper.coordinator.retention import FileRetention
from sweeper.coordinator.trial_store import Callback, Hooks, refuse_jobs_with_carried
from sweeper.errors import ConfigError, Doubt, StorageError, SweepFailed
from sweeper.formatting import counted
from sweeper.objective.globals import CarriedGlobals, globals_warning
from sweeper.running.assembly import Run, make_launcher
from sweeper.running.confirm import Confirming, ConfirmRequest, refuse_confirmation_folder
from sweeper.running.program import Program
from sweeper.running.search import make_search, prepare_sampler
from sweeper.scheduler.specs import SEARCH
from sweeper.storage.best_trial import set_best_trial
from sweeper.storage.internals import choice_of
from sweeper.study.layout import StudyFolder
from sweeper.study.study_dirs import how_to_go_on
from sweeper.views import events
from sweeper.views.exports import ExportsView
from sweeper.views.progress import progress_view
from sweeper.views.report import ReportView
from sweeper.views.summary import SummaryView
from sweeper.views.trackers import tracker_views


@dataclass(frozen=True)
class Options:
    """The options of one run. Unlike settings, they are not stored with the study."""

    fresh: bool = False
    allow_changes: bool = False
    retry_failed: bool = False
    folder: StudyFolder | None = None
    study: optuna.Study | None = None
    callbacks: Sequence[Callback] = ()
    carry_globals: Sequence[str] = ()
    on_open: Callable[[OpenStudy], None] | None = None
    views: Sequence[events.View] = ()
    """Further views, which get each event before the usual ones."""


def run_sweep(program: Program, options: Options) -> optuna.Study:
    program.check()
    if options.folder:
        refuse_confirmation_folder(options.folder)
    carried = _carried_globals(program, options.carry_globals)
    with ExitStack() as stack:
        launcher = stack.enter_context(closing(make_launcher(program)))
        opened = open_study(
            program.settings,
            program.origin,
            study=options.study,
            folder=options.folder,
            fresh=options.fresh,
            allow_changes=options.allow_changes,
        )
        state: State = "interrupted"
        stack.callback(lambda: opened.close(state))
        set_best_trial(opened.study, None)  # The user's own study may have an earlier run's.
        settings = opened.settings
        if settings.n_jobs != program.settings.n_jobs:
            launcher.resize(settings.n_jobs)
        program = replace(program, settings=settings)
        refuse_jobs_with_carried(carried, settings)
        if options.on_open:
            options.on_open(opened)
        display = progress_view(quiet=settings.quiet, show_output=settings.show_output)
        run = stack.enter_context(closing(Run(program, opened, launcher, display)))
        warn, shutdown = run.bus.warn, run.scheduler.shutdown
        value_of = partial(_compared_value, settings)
        retention = stack.enter_context(closing(FileRetention(settings.keep_best, warn, value_of)))
        trackers = tracker_views(settings.track, warn, settings.env)
        views = [*options.views, ExportsView(), ReportView(), *trackers]
        warm = prepare_sampler(opened, is_users_study=bool(options.study))
        store = run.add_study(SEARCH, opened, Hooks(options.callbacks, carried, retention), views)
        slots = count_slots(launcher, settings) or 1
        search = make_search(store, program.origin, warm, slots, retry_failed=options.retry_failed)
        confirming = None
        if asked := settings.confirm:
            request = ConfirmRequest(*asked, options.carry_globals, options.views)
            confirming = Confirming(run, request, lambda: store.snapshot("running"))
            if search.budget:
                confirming.runs_that_fit = search.budget.runs_that_fit
            search.policies.append(confirming.policy)

        began = store.snapshot("running")
        if began.budget and search.budget:  # A kill leaves what is stored out of date.
            spent = search.budget.spending()[began.budget.unit]
            began = replace(began, budget=replace(began.budget, spent=spent))
        store.show(events.SweepBegan(began))
        run.execute(began, search.policies, on_begun=partial(_show_notices, run, began, options))

        opened.folder.check_not_lost()
        if shutdown.storage_is_lost and isinstance(shutdown.error, StorageError):
            raise StorageError(f"{shutdown.error}\nOnce that is mended, {_how_to_resume(run)}")
        if shutdown.storage_is_lost:
            shutdown.raise_if_cut_short()
        retention.close()
        if search.budget:
            store.store_spending(search.budget.spending())
        doubt = run.withdraw_doubted(shutdown.error) if isinstance(shutdown.error, Doubt) else None
        is_unconfirmed = bool(confirming and not confirming.end(quietly=True))
        state = shutdown.state(work_left=run.scheduler.has_work_left or is_unconfirmed)
        ended = store.snapshot(state)
        if state == "finished" and not any(trial.values for trial in ended.trials):
            ended = replace(ended, state=(state := "failed"))
        with_answer(ended)
        if ended.trials:
            if not doubt and state in ("interrupted", "stopped"):
                store.show(events.Notice(f"To go on, {_how_to_resume(run)}", False))
            # The summary comes last, for it lists the files that the other views wrote.
            run.bus.views[SEARCH] += [] if doubt else [SummaryView()]
            store.show(events.SweepEnded(ended))
    if doubt:
        raise ConfigError(doubt)
    shutdown.raise_if_cut_short()
    if state == "failed":
        raise SweepFailed(_why_failed(program, ended, shutdown.gave_up), opened.study)
    if confirming and state == "finished":
        confirming.raise_if_all_failed()
    return opened.study


def _compared_value(settings: Settings, trial: TrialSnapshot) -> str | None:
    return choice_of(trial.stored, settings.compare) if settings.compare else None


def _carried_globals(program: Program, names: Sequence[str]) -> CarriedGlobals | None:
    if not names:
        return None
    refuse_jobs_with_carried(names, program.settings)
    return CarriedGlobals(program.objective, names)


def _show_notices(run: Run, study: StudySnapshot, options: Options) -> None:
    opened, work_left = run.opened, run.scheduler.has_work_left
    for notice in (
        *map(events.Notice, opened.warnings),
        *(events.Notice(note, warning=False) for note in opened.notes),
        *_first_notices(run.program, study, options.carry_globals, work_left=work_left),
    ):
        run.bus.show(SEARCH, notice)


def _first_notices(
    program: Program, study: StudySnapshot, carried: Sequence[str], *, work_left: bool
) -> Iterator[events.Notice]:
    fresh = program.origin.flag("fresh")
    if not work_left:
        is_cut_by_trials = study.n_trials is not None and study.spent >= study.n_trials
        limit = "budget" if study.budget and not is_cut_by_trials else "n_trials"
        more = f"raise `{limit}` to go on, or start anew with {fresh}"
        yield events.Notice(
            f"the search of {study.name} is already finished: {more}", warning=False
        )
        yield from (events.Notice(hint, warning=False) for hint in _retry_hint(program, study))
        return
    if study.trials and not any(trial.folder for trial in study.trials):
        there = f"the storage already has {counted(len(study.trials), 'trial')} of this study"
        yield events.Notice(f"{there}; this folder's trials join them", warning=False)
        if _is_unnamed(program) and (carried or not all(t.outcome.has_ended for t in study.trials)):
            yield events.Notice(
                "unfinished trials and carried globals stay with the folder that they began in; "
                "to go on there whatever has changed, pass that folder as `dir`"
            )
    yield from map(events.Notice, warnings_about(program.settings))
    if warning := globals_warning(program.objective, carried):
        yield events.Notice(warning)


def _how_to_resume(run: Run) -> str:
    return how_to_go_on(run.opened.folder, run.opened.manifest)


def _why_failed(program: Program, study: StudySnapshot, gave_up: str | None) -> str:
    lines = [gave_up or "no trial completed"]
    for group in group_failures(study.trials)[:1]:
        record = group.example.record
        lines[0] += f"; {len(group.trials)} ended as {group.outcome}: {record.reason}"
        lines += [record.traceback.rstrip()] if record.traceback else []
    return "\n".join([*lines, *_retry_hint(program, study)])


def _is_unnamed(program: Program) -> bool:
    return not (program.settings.name or program.settings.dir)


def _retry_hint(program: Program, study: StudySnapshot) -> Iterator[str]:
    if (failed := study.retriable) and not _is_unnamed(program):
        yield (
            f"Once the cause is mended, {program.origin.flag('retry_failed')} runs the "
            f"{counted(len(failed), 'failed trial')} again."
        )
