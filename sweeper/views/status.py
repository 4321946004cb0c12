"""A study as `sweep status` shows it, from outside the coordinator."""

from __future__ import annotations

import shlex
import sys
import time
from contextlib import closing, suppress
from typing import Any

from rich.text import Text

from sweeper.access.reading import StudyReader, is_running, read_study
from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.answer import Answer
from sweeper.analysis.results import jsonable, result_json
from sweeper.formatting import printable
from sweeper.study.layout import StudyFolder, shown
from sweeper.study.locks import suspension_of
from sweeper.study.manifest import read_manifest
from sweeper.study.metrics import read_measurements
from sweeper.study.record import CONFIRMS, Outcome
from sweeper.study.steering import waiting_trials
from sweeper.study.wording import params_in_words
from sweeper.views.console import Screen, TerminalScreen, is_terminal, size_of, write_lines
from sweeper.views.event_lines import rung_of, sweep_began, trial_ended, where_to_look
from sweeper.views.live_display import DisplayState, draw
from sweeper.views.summary import print_summary

_METRICS_TAIL = 2**16
_WATCH_INTERVAL = 0.5


def status_json(study: StudySnapshot) -> dict[str, Any]:
    answer = Answer(study)
    return {
        "name": study.name,
        "state": study.state,
        **({"suspended": True} if suspension_of(study.folder) else {}),
        **({"waiting": jsonable(waiting)} if (waiting := waiting_json(study)) else {}),
        **({"doubt": study.doubt} if study.doubt else {}),
        "n_trials": study.n_trials,
        "spent": study.spent,
        "budget": vars(study.budget) if study.budget else None,
        "directions": list(study.directions),
        "best": answer.best and answer.best.to_json(),
        **({"pareto": list(map(result_json, answer.front))} if study.directions[1:] else {}),
        "confirmed": answer.confirmed and answer.confirmed.to_json(),
        "compared": (compared := answer.compared) and compared.to_json(),
        **({"queue": pending_jobs(study)} if study.settings.get("slurm") is not None else {}),
        "trials": [jsonable(_trial_json(trial)) for trial in study.trials],
    }


def _trial_json(trial: TrialSnapshot) -> dict[str, Any]:
    record, folder = trial.record, trial.folder
    return {
        "number": trial.number,
        "outcome": trial.outcome.value,
        "values": trial.values,
        "params": trial.params,
        **({"derived": record.derived_values} if record.derived_values else {}),
        "attempts": record.attempts,
        **({"resumed": True} if trial.was_resumed else {}),
        **({} if trial.frozen_memory is None else {"frozen_memory": trial.frozen_memory}),
        "reason": record.reason,
        "last_step": trial.last_step,
        "dir": shown(folder.files) if folder else None,
        "log": shown(folder.log) if folder else None,
        "seed": record.seed if record.owner else None,
        **({"finalist": trial.user_attrs[CONFIRMS]} if CONFIRMS in trial.user_attrs else {}),
        "rung": rung_of(trial),
        "source": record.source,
        "peak_host_memory": record.peak_host_memory,
        "peak_gpu_memory": record.peak_gpu_memory,
        **({"place": record.place} if record.place else {}),
    }


def pending_jobs(study: StudySnapshot) -> list[str]:
    with suppress(OSError):
        return study.folder.queue.read_text().splitlines() if study.state == "running" else []
    return []


def waiting_json(study: StudySnapshot) -> list[dict[str, Any]]:
    """The added trials that have not begun."""
    manifest = read_manifest(study.folder)
    waiting = waiting_trials(manifest, study.study.get_trials(deepcopy=False)) if manifest else {}
    return [{"name": name, "params": params} for name, params in waiting.items()]


def print_status(study: StudySnapshot) -> None:
    is_confirming = is_running(study.folder.confirmation)
    current = read_study(study.folder.confirmation.path) if is_confirming else study
    if current.state == "running":
        state, width = _display_state(current), size_of(sys.stdout).columns
        write_lines(draw(state, time.time(), width, height=sys.maxsize), sys.stdout)
    else:
        print_summary(current)
    lines = _suspension(study.folder)
    if waiting := waiting_json(study):
        withdraw = printable(f"sweep cancel {shlex.quote(shown(study.folder.path))} NAME")
        lines += [Text(), Text.assemble(("Waiting", "bold"), f" (to withdraw one: {withdraw})")]
        lines += [Text(f"  {each['name']}  {params_in_words(each['params'])}") for each in waiting]
    write_lines(lines, sys.stdout)


def _suspension(folder: StudyFolder) -> list[Text]:
    return [Text(printable(told), "yellow")] if (told := suspension_of(folder)) else []


def watch_study(folder: StudyFolder) -> StudySnapshot:
    """Shows the search and its confirmation while they run. Returns the study as it then is."""
    search, confirmation = StudyReader(folder), StudyReader(folder.confirmation)
    screen = TerminalScreen() if is_terminal(sys.stderr) else Screen()
    reader, known, suspension = None, set[int](), list[Text]()
    with closing(screen):
        while (goes_on := is_running(folder)) or reader:
            began, earlier = time.monotonic(), reader
            confirms = is_running(folder.confirmation) and folder.confirmation.manifest.exists()
            reader = confirmation if confirms else reader or search
            study = reader.read()
            ended = [trial for trial in study.trials if trial.outcome.has_ended]
            if reader is not earlier:
                screen.tell([sweep_began(study)])
            elif news := [trial for trial in ended if trial.number not in known]:
                answer = Answer(study)
                for trial in news:
                    line = trial_ended(trial, leads=trial.number in answer)
                    screen.tell([line, *where_to_look(trial, study)])
            known = {trial.number for trial in ended}
            if (now := _suspension(folder)) != suspension:
                screen.tell((suspension := now) or [Text("The sweep is no longer suspended.")])
            if not goes_on:
                break
            if room := screen.room():
                screen.paint(draw(_display_state(study), time.time(), *room))
            # A large study takes a while to go through, and that must not become all that we do.
            time.sleep(min(5, max(_WATCH_INTERVAL, 5 * (time.monotonic() - began))))
    return search.read()


def _display_state(study: StudySnapshot) -> DisplayState:
    """What the coordinator's display knows from events, as far as the files tell it."""
    state, now = DisplayState(study), time.time()
    state.pending = pending_jobs(study)
    for trial in study.trials:
        if trial.outcome is Outcome.RUNNING and trial.folder:
            row = state.add_row(trial, trial.started.timestamp() if trial.started else now)
            for measurement in read_measurements(trial.folder.metrics, last_bytes=_METRICS_TAIL):
                if measurement.attempt == trial.record.attempts:
                    state.measure(row, measurement, measurement.time)
                    row.host_memory = measurement.host_memory
            row.notice_output()
    return state
