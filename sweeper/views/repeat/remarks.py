"""What `sweep show` says of a trial's code, and of why a repeat might give another value."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sweeper.analysis.answer import Answer
from sweeper.config.secrets import HIDDEN
from sweeper.formatting import counted, show_values
from sweeper.objective.source import SCRIPT, Source, file_of
from sweeper.storage.internals import system_attrs
from sweeper.study.layout import shown
from sweeper.study.record import Outcome
from sweeper.study.restore_secrets import has_secret, texts_in
from sweeper.views.repeat.shell import quote
from sweeper.views.repeat.subject import Subject
from sweeper_workers.command.site.sweeper_watch import digest_of
from sweeper_workers.protocol.job import Reference

_DESCRIBED_OBJECT = re.compile(r"<[\w.<>]+( [0-9a-f]{8})?>")


def heading(subject: Subject) -> Iterator[str]:
    trial = subject.trial
    ended = f"gave {show_values(trial.record.values)}" if trial.record.values else trial.outcome
    yield f"{subject.study.name}, trial {trial.number}, seed {trial.record.seed}: {ended}"
    yield " ".join(f"{name}={value}" for name, value in trial.params.items()) or "no parameters"
    yield from _confirmation(subject)
    if not subject.run_folder:
        yield "Its commit and libraries were not recorded. These are the last run's settings."
        return
    yield from _code(subject)
    if found := libraries(subject):
        yield ", ".join(f"{name} {version}" for name, version in found.items())


def _confirmation(subject: Subject) -> Iterator[str]:
    """After a verdict, neither the answer's value nor its files are those of this one run."""
    answer = Answer(subject.study)
    best, run = answer.best, answer.model_run
    if best and best.seeds and run and best.trial.number == subject.trial.number:
        yield f"On {counted(best.seeds, 'fresh seed')} its mean is {show_values([best.value])}."
        runs = quote(shown(subject.study.folder.confirmation.path))
        yield f"To repeat the one whose files are in best/: sweep show {runs} {run.number}"


def libraries(subject: Subject) -> dict[str, str]:
    """Only those of Sweeper's own Python are known, and a command may have another."""
    run, first = subject.run, subject.command.arguments[0] if subject.command else ""
    is_another = os.path.basename(first).startswith("python") and not runs_our_python(subject)
    return {} if is_another or not run.python else {"python": run.python, **run.libraries}


def runs_our_python(subject: Subject) -> bool:
    """Whether the program is Sweeper's own Python, or a command that was installed for it."""
    if not subject.command:
        return True
    program = subject.run.program or subject.command.arguments[0]
    if not subject.run.executable:
        return program.startswith("python")
    path = os.path.abspath(subject.cwd / program)
    if os.path.dirname(path) != os.path.dirname(subject.run.executable):
        return False
    with suppress(OSError), open(path, "rb") as file:
        if re.match(rb"#!.*python", file.readline(1000)):
            return True
    return os.path.basename(path).startswith("python")


def code_json(subject: Subject) -> dict[str, Any] | None:
    if not (git := subject.run.git) or not subject.run_folder:
        return None
    patch = subject.run_folder.patch
    root, changes = os.path.normpath(subject.cwd / git.root), str(patch) if patch.exists() else None
    return git.model_dump(mode="json") | {"root": root, "patch": changes}


def _code(subject: Subject) -> Iterator[str]:
    if not (code := code_json(subject)):
        yield "The code was in no git repository."
        return
    state = {
        None: "; git did not tell in time what was uncommitted",
        False: ", with nothing uncommitted",
        True: ", with uncommitted changes",
    }[code["has_changes"]]
    yield f"The code was at {f'commit {c}' if (c := code['commit']) else 'no commit yet'}{state}."
    if code["patch"]:
        yield f"To get them back, in a clean checkout's root: git apply {quote(code['patch'])}"
    if names := code["incomplete"]:
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        yield f"Not kept in full, for secrets or size: {', '.join(names[:10])}{more}"


def warnings(subject: Subject) -> Iterator[str]:
    trial, run = subject.trial, subject.run
    if _was_edited(subject):
        yield "the code has been edited since this trial ran, so the value may differ"
    if run.git and run.source and trial.record.source not in (None, run.source):
        yield "the code was edited during the run, so this trial's differs from what is recorded"
    if trial.outcome in (Outcome.PRUNED, Outcome.PAUSED):
        yield "this trial was stopped early, and the repeat trains to the end"
    if trial.was_resumed:
        yield "this trial went on from a checkpoint, and the repeat runs straight through"
    if any(key.startswith("sweeper:globals:") for key in system_attrs(subject.study.study)):
        yield "the carried globals are as the script sets them, and not as this trial found them"


def obstacles(subject: Subject) -> Iterator[str]:
    """What the user has to fill in, because the study folder does not keep it."""
    is_made_again = not (subject.command or subject.reference)
    arguments = [] if is_made_again else [*texts_in(subject.setting("objective_args"))]
    given = subject.run.origin.argv if is_made_again else subject.setting("command") or ()
    if has_secret([arguments, given]):
        yield f"write the password in place of {HIDDEN}"
    if subject.run.origin.in_python and any(map(_DESCRIBED_OBJECT.fullmatch, arguments)):
        yield "write the objects of objective_args in place of their descriptions"


def own_modules(subject: Subject) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(subject.study.folder.search.modules.read_bytes()))
    return {}


def _imported_objective(subject: Subject) -> Reference | None:
    """For a function that the script which made the sweep has imported from another file."""
    origin = subject.run.origin
    module, _, name = (origin.objective or "").partition(":")
    if not (origin.script and module) or module in SCRIPT or "<" in name:
        return None
    reference = Reference(module=module, attribute=name)
    file = file_of(reference, (subject.cwd / origin.script).parent)
    return reference.model_copy(update={"file": str(file)}) if file else None


def _was_edited(subject: Subject) -> bool:
    script, digest = subject.run.origin.script, subject.run.script_digest
    named = subject.command or subject.reference
    if objective := named or _imported_objective(subject):
        now = Source(objective, subject.cwd, own_modules(subject)).version()
        is_edited = bool(subject.run_folder) and subject.trial.record.source not in (None, now)
        if named or is_edited:
            return is_edited
    files = own_modules(subject) | ({script: digest} if script and digest else {})
    try:
        return any(digest_of((subject.cwd / n).read_bytes()) != was for n, was in files.items())
    except OSError:
        return True
