"""One run of a study, from opening its folder to its summary."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import optuna

from sweeper.config.settings import Settings
from sweeper.coordinator.control import ControlChannel
from sweeper.coordinator.coordinator import count_slots
from sweeper.coordinator.event_bus import EventBus
from sweeper.coordinator.retention import FileRetention
from sweeper.coordinator.trial_store import Callback, Hooks, TrialStore, refuse_jobs_with_carried
from sweeper.errors import ConfigError, Doubt, StorageError, SweepFailed
from sweeper.objective.globals import CarriedGlobals, globals_warning
from sweeper.resources.gpus import find_gpus
from sweeper.running.assembly import (
    make_launcher,
    make_scheduler,
    prepare_search,
    run_coordinator,
)
from sweeper.running.confirm import ConfirmRequest, confirm_study, refuse_confirmation_folder
from sweeper.running.program import Program
from sweeper.study import internals
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.opening import OpenStudy, open_study
from sweeper.study.record import Outcome
from sweeper.study.snapshot import State, StudySnapshot
from sweeper.views import events
from sweeper.views.exports import ExportsView
from sweeper.views.formatting import counted
from sweeper.views.progress import progress_view
from sweeper.views.report import ReportView
from sweeper.views.results import group_failures, ranked_trials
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
    bus = _bus(program.settings)
    bus.views[:0] = options.views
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
        if opened.settings.n_jobs != program.settings.n_jobs:
            launcher.resize(opened.settings.n_jobs)
        program = replace(program, settings=opened.settings)
        refuse_jobs_with_carried(carried, program.settings)
        control = stack.enter_context(closing(ControlChannel(opened)))
        if options.on_open:
            options.on_open(opened)
        stack.enter_context(closing(bus))
        stack.enter_context(internals.stoppable(opened.study))

        keep = program.settings.keep_best
        retention = stack.enter_context(closing(FileRetention(keep, bus.warn)))

        hooks = Hooks(options.callbacks, carried, retention=retention)
        first = prepare_search(program.settings, opened, is_users_study=bool(options.study))
        store = TrialStore(
            opened,
            program.settings,
            bus.show,
            hooks,
            retry_failed=options.retry_failed,
            first=first,
        )
        began = store.snapshot("running")
        scheduler = make_scheduler(
            program, store, began, count_slots(launcher, program.settings) or 1
        )
        if began.budget and (search := scheduler.budget.search):  # A kill leaves it out of date.
            began = replace(began, budget=replace(began.budget, spent=search.spent))
        bus.show(events.SweepBegan(began))
        work_left = scheduler.has_work_left
        for notice in (
            *map(events.Notice, opened.warnings),
            *(events.Notice(note, warning=False) for note in opened.notes),
            *_first_notices(program, began, options.carry_globals, work_left=work_left),
        ):
            bus.show(notice)

        run_coordinator(program, opened, store, scheduler, launcher, bus, control)

        shutdown, how_to_resume = scheduler.shutdown, _how_to_resume(program, opened)
        opened.folder.check_not_lost()
        if shutdown.storage_is_lost and isinstance(shutdown.error, StorageError):
            raise StorageError(f"{shutdown.error}\nOnce that is mended, {how_to_resume}")
        if shutdown.storage_is_lost:
            shutdown.raise_if_cut_short()
        store.close()
        retention.close()
        if scheduler.budget.search:
            store.store_spending(scheduler.budget.spending())
        state = shutdown.state(work_left=scheduler.has_work_left)
        if isinstance(doubt := shutdown.error, Doubt):
            opened.store_manifest(opened.manifest.but(doubt=str(doubt)))
            if (ended := store.snapshot(state)).trials:
                bus.show(events.SweepEnded(ended))
            raise ConfigError(f"{doubt}\nOnce that is mended, {_how_to_go_on(program)}")
        ended = store.snapshot(state)
        if state == "finished" and not any(trial.values for trial in ended.trials):
            ended = replace(ended, state=(state := "failed"))
        if state in ("interrupted", "stopped") and ended.trials:
            bus.show(events.Notice(f"To go on, {how_to_resume}", False))
        goes_on = state == "finished" and not shutdown.signal and ranked_trials(ended)
        if not (asked := store.settings.confirm if goes_on else None):
            bus.views.append(SummaryView())  # Last, for it lists the files that the others wrote.
        if ended.trials:
            bus.show(events.SweepEnded(ended))
        if asked:
            bus.close()
            state = "interrupted"  # The study is not finished until its confirmation is.
            request = ConfirmRequest(
                *asked, carry_globals=options.carry_globals, views=options.views
            )
            program = replace(program, settings=store.settings.model_copy(update={"remarks": ()}))
            try:
                confirmed = confirm_study(program, ended, opened.cwd, request)
                state = "finished" if confirmed else "stopped"
            finally:
                SummaryView().show(events.SweepEnded(replace(ended, state=state)))
    shutdown.raise_if_cut_short()
    if state == "failed":
        raise SweepFailed(_why_failed(program, ended, shutdown.gave_up), opened.study)
    return opened.study


def _carried_globals(program: Program, names: Sequence[str]) -> CarriedGlobals | None:
    if not names:
        return None
    refuse_jobs_with_carried(names, program.settings)
    return CarriedGlobals(program.objective, names)


def _bus(settings: Settings) -> EventBus:
    bus = EventBus(progress_view(quiet=settings.quiet, show_output=settings.show_output))
    bus.views += [ExportsView(), ReportView(), *tracker_views(settings.track, bus.warn)]
    return bus


def _first_notices(
    program: Program, study: StudySnapshot, carried: Sequence[str], *, work_left: bool
) -> Iterator[events.Notice]:
    fresh = program.origin.flag("fresh")
    if not work_left:
        is_cut_by_trials = study.n_trials is not None and study.spent >= study.n_trials
        limit = "budget" if study.budget and not is_cut_by_trials else "n_trials"
        more = f"raise `{limit}` to go on, or start anew with {fresh}"
        yield events.Notice(f"{study.name} is already finished: {more}", warning=False)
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
    yield from map(events.Notice, program.settings.warnings())
    if not study.budget and any(t.folder and t.outcome is Outcome.PAUSED for t in study.trials):
        yield events.Notice("with no `budget`, every paused trial is now continued")
    if _lacks_gpus(program.settings):
        yield events.Notice(
            "`gpus_per_trial` is set, but no GPU was found, so trials are given none"
        )
    if warning := globals_warning(program.objective, carried):
        yield events.Notice(warning)


def _how_to_resume(program: Program, opened: OpenStudy) -> str:
    if program.in_python:
        return "run the same script again"
    return f"run: sweep resume {shlex.quote(shown(opened.folder.path))}"


def _how_to_go_on(program: Program) -> str:
    """After a doubt. `sweep resume` would not see the edit of the config."""
    config = None if program.in_python else program.origin.config
    again = f"run `sweep start {shlex.quote(shown(config))}`" if config else "run the sweep"
    return f"{again} again. It keeps the sound trials, and the doubted ones cost no budget."


def _why_failed(program: Program, study: StudySnapshot, gave_up: str | None) -> str:
    lines = [gave_up or "no trial completed"]
    for group in group_failures(study.trials)[:1]:
        record = group.example.record
        lines[0] += f"; {len(group.trials)} ended as {group.outcome}: {record.reason}"
        lines += [record.traceback.rstrip()] if record.traceback else []
    return "\n".join([*lines, *_retry_hint(program, study)])


def _lacks_gpus(settings: Settings) -> bool:
    expects_some = "gpus_per_trial" in settings.given and settings.gpus == "auto"
    is_local = not settings.ray and settings.slurm is None
    return expects_some and is_local and not find_gpus("auto", os.environ)


def _is_unnamed(program: Program) -> bool:
    return not (program.settings.name or program.settings.dir)


def _retry_hint(program: Program, study: StudySnapshot) -> Iterator[str]:
    if (failed := study.retriable) and not _is_unnamed(program):
        yield (
            f"Once the cause is mended, {program.origin.flag('retry_failed')} runs the "
            f"{counted(len(failed), 'failed trial')} again."
        )
