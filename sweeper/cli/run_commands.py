"""The commands that run trials: start, resume, confirm and try."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.access.reading import find_folder, read_study, recall
from sweeper.analysis.finalists import way_to_confirm
from sweeper.config.loading import load_config, parse_assignments
from sweeper.errors import ConfigError
from sweeper.running import single_trial
from sweeper.running.confirm import ConfirmRequest, confirm_ended_study
from sweeper.running.estimate import ImportTime, describe_cost
from sweeper.running.program import Program
from sweeper.running.sweep import Options as Options
from sweeper.running.sweep import run_sweep
from sweeper.study.layout import shown
from sweeper.study.manifest import Origin
from sweeper.study.study_dirs import named_folder
from sweeper.views import event_lines
from sweeper.views.console import write_lines
from sweeper.views.summary import print_confirmation


def start(config: Path, assignments: Sequence[str], options: Options) -> None:
    run_sweep(_from_config(config, parse_assignments(assignments)), options)


def resume(study: Path, assignments: Sequence[str], options: Options) -> None:
    folder = find_folder(study)
    recalled = recall(folder, parse_assignments(assignments))
    run_sweep(Program(recalled.settings, recalled.origin), replace(options, folder=folder))


def confirm(study: Path, top: str | None, seeds: str | None, *, as_json: bool) -> None:
    request = ConfirmRequest.read(top, seeds, prefix="--")
    folder = find_folder(study)
    if (snapshot := read_study(folder.path)).in_python:
        raise ConfigError(
            f"{shown(folder.path)} was made from Python; confirm it there:"
            f" {way_to_confirm(snapshot)}"
        )
    recalled = recall(folder, {})
    program = Program(recalled.settings, recalled.origin)
    confirmed = confirm_ended_study(program, folder, request, lambda: read_study(folder.path))
    if as_json:
        print(json.dumps(confirmed and confirmed.to_json(), indent=2))
    elif confirmed:
        print_confirmation(confirmed)


def try_one(
    study: Path,
    trial: str | None,
    params: Sequence[str],
    assignments: Sequence[str],
    *,
    out: Path | None,
    debug: bool,
) -> None:
    fixed, overrides = parse_assignments(params), parse_assignments(assignments)
    if study.is_dir():
        recalled = recall(find_folder(study), overrides)
        program, cwd = Program(recalled.settings, recalled.origin), recalled.cwd
    else:
        program, cwd = _from_config(study, overrides), Path.cwd()
        study = named_folder(program.settings.name, program.settings.dir, cwd).path
    stored = None if trial is None else read_study(study)
    imports = ImportTime()
    request = single_trial.TryRequest(cwd, stored, trial, fixed, out, debug, overrides, [imports])
    tried, _ = single_trial.try_trial(program, request)
    write_lines([event_lines.trial_ended(tried)], sys.stdout)
    if trial is None:  # A stored trial is run again for its own sake, often on other settings.
        for line in describe_cost(program, tried, imports):
            print(line)
    sys.exit(1 if tried.outcome.is_failure else 0)


def _from_config(config: Path, overrides: dict[str, Any]) -> Program:
    settings = load_config(config, overrides)
    return Program(settings, Origin(config=config.absolute(), overrides=overrides))
