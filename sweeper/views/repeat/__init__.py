"""`sweep show`: what it takes to run a trial again without Sweeper. See docs/results.md."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot
from sweeper.analysis.results import jsonable
from sweeper.views.repeat import remarks, shell, snippets
from sweeper.views.repeat.commands import Invocation, WithVariables, config_file_in, invocation
from sweeper.views.repeat.shell import quote
from sweeper.views.repeat.subject import Subject
from sweeper_workers.command.wandb_agent import ENVIRONMENT_MACRO


def describe_repeat(study: StudySnapshot, trial: TrialSnapshot) -> dict[str, Any]:
    """The object of `sweep show --json`. Its `script` is what `sweep show` prints."""
    subject = Subject.of(study, trial)
    command, run = subject.command, subject.run
    warnings = list(remarks.warnings(subject))
    notes = [*remarks.heading(subject), *(f"Warning: {each}." for each in warnings)]
    ran = invocation(subject, subject.folder, {}) if command or subject.is_hydra else None
    is_shell = bool(command or subject.reference or run.script_digest)
    if is_shell:
        script = shell.program([*map(shell.comment, notes), *_shell_lines(subject)])
    else:
        notes.append(
            "This is Python. Run it where the objective is defined, in place of the sweep."
        )
        script = "\n".join([*map(shell.comment, notes), snippets.call_in_place(subject).rstrip()])
    config = config_file_in(subject.folder, command) if command and command.base_config else None
    described = {
        "number": trial.number,
        "outcome": trial.outcome.value,
        "values": trial.record.values,
        "seed": trial.record.seed,
        "params": trial.params,
        "derived": trial.record.derived_values,
        "command": ran and [str(each) for each in ran.arguments],
        "objective": None if ran else subject.setting("objective") or run.origin.objective,
        "config_file": config,
        "cwd": subject.cwd,
        "env": {**(subject.setting("env") or {}), **subject.launch.env},
        "git": remarks.code_json(subject),
        "libraries": remarks.libraries(subject),
        "warnings": warnings,
        "language": "shell" if is_shell else "python",
        "script": script,
    }
    return dict(jsonable(described))


def _shell_lines(subject: Subject) -> Iterator[str]:
    home, relative = subject.home, subject.relative
    for obstacle in remarks.obstacles(subject):
        yield f"echo {quote(f'First {obstacle}, and remove this line.')} >&2; exit 1"
    for name in (subject.setting("env") or {}).keys() - subject.launch.env.keys():
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            yield f': "${{{name}?export it as in the env of the sweep, which is not recorded}}"'
    yield f"cd {quote(str(subject.cwd))}"
    # Making it fails if it exists, so that a repeat never goes on from the files of another.
    yield f"mkdir -p repeats; mkdir {quote(relative(home.path))} {quote(relative(home.files))}"
    found, site = _repeat_of(subject)
    for path, text in found.files.items():
        yield shell.write_file(relative(path), text)
    if env := subject.launch.env | found.env:
        yield " ".join(["export", *(f"{name}={quote(value)}" for name, value in env.items())])
    yield from _gpu_mask(subject)
    words = [*map(_word, found.arguments)]
    if site:
        words.insert(0, f'PYTHONPATH={quote(relative(site))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    if (ranks := subject.setting("ranks_per_trial") or 1) > 1:
        torchrun = "-m torch.distributed.run --standalone --no-python --nproc-per-node"
        words.insert(0, f"{quote(_python(subject))} {torchrun} {ranks} env")
    yield " ".join(words)


def _gpu_mask(subject: Subject) -> Iterator[str]:
    """A trainer that sees more GPUs than the trial did would use them, with a larger batch."""
    if count := len(subject.trial.record.gpus):
        visible = f"${{CUDA_VISIBLE_DEVICES-{','.join(map(str, range(count)))}}}"
        yield f'export CUDA_VISIBLE_DEVICES="$(echo "{visible}" | cut -d, -f1-{count})"'
    elif subject.setting("gpus") == "none":
        yield "export CUDA_VISIBLE_DEVICES="


def _repeat_of(subject: Subject) -> tuple[Invocation, Path | None]:
    """What to run, and the folder with a `sitecustomize` for it, if it needs one."""
    home = subject.home
    if not (subject.command or subject.is_hydra):
        call = snippets.call_of_reference if subject.reference else snippets.call_through_script
        file = home.path / "repeat.py"
        return Invocation([_python(subject), subject.relative(file)], {file: call(subject)}), None
    found = invocation(subject, home, subject.moved)
    if subject.is_hydra:
        found.arguments[0] = _python(subject)
    elif subject.run.program and os.path.exists(subject.run.program):
        found.arguments[0] = subject.run.program
    asks = _asks_for_trial(subject)
    if not (asks or remarks.runs_our_python(subject)):
        return found, None
    found.files[home.path / "sitecustomize.py"] = snippets.site_module(subject, with_trial=asks)
    return found, home.path


def _asks_for_trial(subject: Subject) -> bool:
    """Whether a script calls `sweeper.current_trial()`, which outside a sweep gives None."""
    if subject.trial.params.keys() - (subject.setting("space") or {}).keys():
        return True
    own = subject.command.arguments if subject.command else [subject.setting("objective")]
    for name in (*(each.partition(":")[0] for each in own), *remarks.own_modules(subject)):
        with suppress(OSError):
            if name.endswith(".py") and b"current_trial" in (subject.cwd / name).read_bytes():
                return True
    return False


def _python(subject: Subject) -> str:
    """The project may have moved to another machine."""
    recorded = subject.run.executable
    return recorded if recorded and os.path.exists(recorded) else sys.executable


def _word(argument: str) -> str:
    if not isinstance(argument, WithVariables):
        return quote(argument)
    parts = enumerate(ENVIRONMENT_MACRO.split(argument))
    return "".join(f'"${{{p}-{p}}}"' if index % 2 else quote(p) for index, p in parts if p)
