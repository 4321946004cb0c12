"""One run of a study, from opening its folder to its summary."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import optuna

from sweeper.config.settings import Settings
from sweeper.coordinator.audience import Audience
from sweeper.coordinator.carrying import Carrier
from sweeper.coordinator.ledger import Ledger
from sweeper.coordinator.registrar import Callback, Registrar
from sweeper.coordinator.winding import Winding
from sweeper.errors import ConfigError, StorageError, SweepFailed
from sweeper.objective.globals import CarriedGlobals, globals_warning
from sweeper.running.assembly import Assembly, make_launcher
from sweeper.running.program import Program
from sweeper.study import internals
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.opening import OpenStudy, open_study
from sweeper.study.snapshot import State, StudySnapshot
from sweeper.views import events
from sweeper.views.exports import ExportsView
from sweeper.views.failures import group_failures
from sweeper.views.progress import progress_view
from sweeper.views.report import ReportView
from sweeper.views.retention import RetentionView
from sweeper.views.summary import SummaryView
from sweeper.views.trackers import tracker_views


@dataclass(frozen=True)
class Options:
    """What is said of one run, and is not a setting."""

    fresh: bool = False
    allow_changes: bool = False
    retry_failed: bool = False
    folder: StudyFolder | None = None
    study: optuna.Study | None = None
    callbacks: Sequence[Callback] = ()
    carry_globals: Sequence[str] = ()
    on_open: Callable[[OpenStudy], None] | None = None


def run_sweep(program: Program, options: Options) -> optuna.Study:
    program.check()
    carried = _carried_globals(program, options.carry_globals)
    audience = _audience(program.settings)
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
        if options.on_open:
            options.on_open(opened)
        stack.enter_context(closing(audience))
        stack.enter_context(internals.stoppable(opened.study))

        ledger = Ledger(opened, program.settings, retry_failed=options.retry_failed)
        carrier = Carrier(carried, opened) if carried else None
        registrar = Registrar(ledger, audience.show, options.callbacks, carrier)
        audience.show(events.SweepBegan(ledger.snapshot("running")))
        _say_first(program, options, opened, ledger, audience)

        winding = Assembly(program, opened, ledger, registrar, launcher, audience).run()

        if winding.storage_is_lost:
            raise StorageError(f"{winding.error}\nOnce that is mended, {_way_on(program, opened)}")
        state = winding.state(work_left=ledger.has_work_left)
        if state == "finished" and not ledger.tally.has_success:
            state = "failed"
        ended = ledger.snapshot(state)
        if state in ("interrupted", "stopped") and ended.trials:
            audience.show(events.Notice(f"To go on, {_way_on(program, opened)}", False))
        if ended.trials:
            audience.show(events.SweepEnded(ended))
    winding.raise_if_cut_short()
    if state == "failed":
        raise SweepFailed(_why_failed(winding, ended), opened.study)
    return opened.study


def _carried_globals(program: Program, names: Sequence[str]) -> CarriedGlobals | None:
    if not names:
        return None
    if program.function is None:
        raise ConfigError("carry_globals: pass the objective itself to `Sweeper`, not its name")
    if program.settings.n_jobs != 1:
        raise ConfigError("carry_globals: needs `n_jobs` of 1, as each trial sees the one before")
    return CarriedGlobals(program.function, names)


def _audience(settings: Settings) -> Audience:
    audience = Audience([progress_view(quiet=settings.quiet, show_output=settings.show_output)])
    if settings.keep_best != "all":
        audience.views.append(RetentionView(settings.keep_best))
    audience.views += [ExportsView(), ReportView(), *tracker_views(settings.track, audience.warn)]
    audience.views.append(SummaryView())  # Last, for it lists the files that the others wrote.
    return audience


def _say_first(
    program: Program, options: Options, opened: OpenStudy, ledger: Ledger, audience: Audience
) -> None:
    if ledger.has_work_left:
        about_globals = globals_warning(program.objective, options.carry_globals)
        warnings = [*opened.warnings, *program.settings.warnings(), about_globals]
    else:
        warnings = [*opened.warnings]
        more = "raise `n_trials` to go on, or start anew with " + (
            "run(fresh=True)" if program.in_python else "--fresh"
        )
        audience.show(events.Notice(f"{opened.name} is already finished: {more}", False))
    for warning in filter(None, warnings):
        audience.warn(warning)


def _way_on(program: Program, opened: OpenStudy) -> str:
    if program.in_python:
        return "run the same script again"
    return f"run: sweep resume {shlex.quote(shown(opened.folder.path))}"


def _why_failed(winding: Winding, study: StudySnapshot) -> str:
    why = winding.gave_up or "no trial completed"
    for group in group_failures(study.trials)[:1]:
        record = group.example.record
        why += f"; {len(group.trials)} ended as {group.outcome}: {record.reason}"
        why += f"\n{record.traceback.rstrip()}" if record.traceback else ""
    return why
