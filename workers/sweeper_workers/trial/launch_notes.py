"""Notes in a trial's folder what only its own process knows. See docs/study-folder.md."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from sweeper_workers.command.site import sitecustomize
from sweeper_workers.protocol.job import LAUNCH_FILE, WANDB_FILE, Command, Job
from sweeper_workers.protocol.messages import Assignment
from sweeper_workers.trial.imports import ImportWatch

_DECIDE_RESULTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED")
"""The variables that Sweeper may set, and that can change a value. None holds a secret."""


def note_launch(job: Job, assignment: Assignment, environment: dict[str, str]) -> None:
    """`environment` is from before the user's code ran."""
    kept = {name: environment[name] for name in _DECIDE_RESULTS if name in environment}
    with contextlib.suppress(OSError):  # The coordinator notices a full disk or a lost folder.
        note = json.dumps({"run": job.run, "env": kept})
        Path(assignment.log).with_name(LAUNCH_FILE).write_text(note)


def watch_for_wandb_runs(job: Job, assignment: Assignment, watch: ImportWatch) -> None:
    """Under `track: wandb`, a trial that opens a W&B run itself is not sent a second time."""
    watch.set_environment(
        {
            "WANDB_NAME": os.getenv("WANDB_NAME", f"{assignment.study_name}-{assignment.number}"),
            sitecustomize.RUNS_VARIABLE: str(Path(assignment.log).with_name(WANDB_FILE)),
        }
    )
    if not isinstance(job.objective, Command):  # A command gets all adapters as it starts.
        watch.set_environment(sitecustomize.on_search_path())
        watch.when_imported("wandb", sitecustomize.note_wandb_runs)
