"""What is kept of each run, so that its trials can be repeated. See docs/study-folder.md."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from sweeper.frozen import Frozen
from sweeper.study.layout import RunFolder, TrialFolder
from sweeper.study.manifest import StoredOrigin


class Code(Frozen):
    """The git repository that holds the working directory."""

    root: str
    """From the working directory."""
    commit: str | None
    has_changes: bool | None = None
    """None if git did not tell in time."""
    incomplete: tuple[str, ...] = ()
    """Changed files that the patch lacks, or has without their secrets."""


class RunRecord(Frozen):
    """The content of runs/NAME/run.json."""

    settings: dict[str, Any]
    origin: StoredOrigin
    source: str | None = None
    """A hash of the objective's source as the run began."""
    script_digest: str | None = None
    """Of the script that made the sweep in Python, if this is the first sweep that it ran."""
    executable: str | None = None
    python: str | None = None
    program: str | None = None
    """Where the first word of `command` was found."""
    libraries: dict[str, str] = {}
    git: Code | None = None


class Launch(Frozen):
    """The content of a trial's launch.json."""

    run: str | None = None
    env: dict[str, str] = {}


def read_launch(trial: TrialFolder) -> Launch:
    """A blank one for a trial that never ran, or is from before format 3."""
    with suppress(OSError, ValueError):
        return Launch.model_validate_json(trial.launch.read_bytes())
    return Launch()


def read_run(folder: RunFolder) -> RunRecord | None:
    with suppress(OSError, ValueError):
        return RunRecord.model_validate(json.loads(folder.record.read_bytes()))
    return None
