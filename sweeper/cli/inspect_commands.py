"""The commands that run no trial: those that look at studies, and those that steer one."""

from __future__ import annotations

import codecs
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeper.access.reading import find_folder, read_study
from sweeper.analysis import explanation
from sweeper.analysis.answer import pick_trial
from sweeper.analysis.results import jsonable
from sweeper.config.loading import load_config, parse_assignments
from sweeper.config.setting_warnings import warnings_about
from sweeper.coordinator import control
from sweeper.errors import ConfigError, StorageError
from sweeper.formatting import one_line, printable
from sweeper.study.layout import shown
from sweeper.study.record import Outcome
from sweeper.study.steering import SteeringCommand
from sweeper.views import overview
from sweeper.views.explanation import print_explanation
from sweeper.views.repeat import describe_repeat
from sweeper.views.report import write_report
from sweeper.views.status import print_status, status_json, watch_study

_FOLLOW_INTERVAL = 0.2


def check(config: Path, assignments: Sequence[str], *, as_json: bool) -> None:
    settings = load_config(config, parse_assignments(assignments))
    warnings = warnings_about(settings)
    if settings.warm_start:
        from sweeper.search.warm_start import warm_start_of  # It imports scipy, which is slow.

        warnings += warm_start_of(settings, Path()).warnings
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    plain = jsonable(settings.to_plain())
    plain["dir"] = plain["dir"] or str(Path("sweeps", plain["name"]))
    if settings.budget and "sampler" not in settings.given:
        plain["sampler"] = None  # The budgeted search draws, and no config can name its sampler.
    if as_json:
        print(json.dumps(plain, indent=2))
        return
    for key, value in plain.items():
        if value and isinstance(value, dict):
            print(f"{key}:", *(f"  {_yaml(k)}: {_yaml(v)}" for k, v in value.items()), sep="\n")
        else:
            print(f"{key}: {_yaml(value)}")


def _yaml(value: object) -> str:
    """JSON is YAML, and a word needs no quotes unless it would be read as something else."""
    is_word = isinstance(value, str) and value.isidentifier()
    if is_word and str(value).lower() not in ("null", "true", "false"):
        return str(value)
    return printable(json.dumps(value, ensure_ascii=False))


def status(study: Path, *, as_json: bool, watch: bool) -> None:
    snapshot = watch_study(find_folder(study)) if watch else read_study(study)
    if as_json:
        print(json.dumps(status_json(snapshot), indent=2))
    else:
        print_status(snapshot)


def top(studies: Sequence[Path], count: int, *, as_json: bool) -> None:
    snapshots = [read_study(path) for path in dict.fromkeys(find_folder(s).path for s in studies)]
    for snapshot in snapshots:
        if snapshot.doubts_direction:
            raise ConfigError(str(snapshot.doubt))
    if len({snapshot.directions for snapshot in snapshots}) > 1:
        print("warning: the studies' directions differ, so each is ranked alone", file=sys.stderr)
    ranked = overview.best_trials(snapshots, count)
    if as_json:
        print(json.dumps(overview.top_json(ranked), indent=2))
    elif ranked:
        overview.print_top(ranked, with_study=len(snapshots) > 1)
    for snapshot in snapshots:
        if not any(trial.values and trial.feasible for trial in snapshot.trials):
            print(f"{printable(shown(snapshot.folder.path))} has no result yet", file=sys.stderr)


def list_(folder: Path | None, *, as_json: bool) -> None:
    if folder and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder; name one that holds studies, such as sweeps")
    folder = folder or Path("sweeps")
    listed = overview.list_studies(folder)
    if as_json:
        print(json.dumps([study.to_json() for study in listed], indent=2))
    elif listed:
        overview.print_list(listed)
    else:
        print(f"there is no study in {printable(str(folder))}", file=sys.stderr)
    for study in listed:
        if study.problem:
            print(f"warning: {one_line(study.problem)}", file=sys.stderr)


def explain(study: Path, at: str | None, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(explanation.explain(study, at), indent=2))
        return
    snapshot = read_study(study)
    predicted = [] if at is None else explanation.prediction_of(snapshot, at).sentences
    print_explanation(snapshot, explanation.explanation_of(snapshot), predicted)


def show(path: Path, which: str, *, as_json: bool) -> None:
    study = read_study(path)
    repeat = describe_repeat(study, pick_trial(study, which))
    print(json.dumps(repeat, indent=2) if as_json else repeat["script"], flush=True)
    if not sys.stdout.isatty():  # A terminal has just shown them, as comments.
        for warning in repeat["warnings"]:
            print(f"warning: {warning}", file=sys.stderr)


def report(study: Path) -> None:
    snapshot = read_study(study)
    try:
        print(printable(shown(write_report(snapshot))))
    except OSError as error:
        raise StorageError(f"cannot write the report: {error.strerror}") from None


def stop(study: Path) -> None:
    print(printable(control.ask_to_stop(find_folder(study))), file=sys.stderr)


def steer(study: Path, **command: Any) -> None:
    for line in control.send(find_folder(study), SteeringCommand(**command)):
        print(printable(line), file=sys.stderr)


def logs(study: Path, which: str, *, follow: bool) -> None:
    trial = pick_trial(read_study(study), which)
    if trial.folder is None:
        raise ConfigError(
            f"trial {trial.number} was started from another folder, which has its log"
        )
    if not trial.folder.log.exists():
        raise ConfigError(f"trial {trial.number} has no log, as it never ran ({trial.outcome})")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with trial.folder.log.open("rb") as log:
        while True:
            while data := log.read(2**16):
                _put(data, decoder)
            if not follow or trial.outcome is not Outcome.RUNNING:
                return
            began = time.monotonic()
            trial = pick_trial(read_study(study), trial.number)
            # A long study takes a while to read, and that must not become all that we do.
            time.sleep(max(_FOLLOW_INTERVAL, 5 * (time.monotonic() - began)))


def _put(data: bytes, decoder: codecs.IncrementalDecoder) -> None:
    """A file or a pipe gets the very bytes; a terminal gets nothing that could steer it."""
    if sys.stdout.isatty():
        lines = (line.split("\r") for line in decoder.decode(data).split("\n"))
        sys.stdout.write("\n".join("\r".join(map(printable, line)) for line in lines))
    else:
        sys.stdout.buffer.write(data)
    sys.stdout.flush()
