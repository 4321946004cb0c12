"""Records a run's settings, code and libraries, on a thread that no trial waits for."""

from __future__ import annotations

import importlib.metadata
import itertools
import json
import os
import platform
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

from sweeper.access.opening import OpenStudy
from sweeper.config.secrets import HIDDEN, hide_password, scrub
from sweeper.config.settings import Settings
from sweeper.errors import SweeperError
from sweeper.running.program import Program
from sweeper.study.git_changes import Git
from sweeper.study.layout import write_atomically
from sweeper.study.manifest import stored_origin, stored_settings
from sweeper.study.run_record import Code, RunRecord
from sweeper_workers.command.site.sweeper_watch import digest_of

_LIBRARIES = (
    *("torch", "torchvision", "torchaudio", "triton", "numpy", "scikit-learn", "lightning"),
    *("pytorch-lightning", "transformers", "datasets", "accelerate", "peft", "trl", "diffusers"),
    *("timm", "deepspeed", "hydra-core", "wandb", "optuna", "sweeper-hpo"),
)
_TIME_FOR_GIT = 120.0
_WAIT_AT_END = 5.0

_SECRET_NAME = r"(?:password|passwd|secret|token|credentials?|(?:api|access|private|_)key)"
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?i)({_SECRET_NAME}["'\]]*(?:: *str)? *[:=] *)(?:(["'])[\w/+=!@#$%^&*.-]{{6,}}\2"""
    r"|(?=[\w/+=-]*\d)[\w/+=-]{12,}(?![\w.(\[]))"
)
_KNOWN_TOKEN = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA)(?=[\w-]*[A-Z\d])[\w-]{16,}")
_SHORTEST_SECRET = 6
"""A shorter value of a variable, such as `1` or `true`, is found all over any code."""

_runs_of_this_process = itertools.count()


class Recording:
    """Begins at once. Close it before the folder is unlocked."""

    def __init__(self, program: Program, opened: OpenStudy, source: str | None) -> None:
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._program, self._cwd = program, opened.cwd
        self._folder = opened.folder.run(self.name)
        self._git = Git(_TIME_FOR_GIT)
        self._is_first = not next(_runs_of_this_process)
        self._thread = Thread(
            target=self._record, args=[source], name="sweeper-record", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        try:
            self._thread.join(_WAIT_AT_END)
        finally:
            self._git.stop()
        self._thread.join(_WAIT_AT_END)

    def _record(self, source: str | None) -> None:
        """Each part is written once it is known, since the run may be killed at any moment."""
        program, cwd, script = self._program, self._cwd, self._program.origin.script
        # The loop notices a full disk or a lost folder, and a run needs no git.
        with suppress(OSError, SweeperError):
            has_script = script and script.is_file() and program.in_python and self._is_first
            record = RunRecord(
                settings=stored_settings(program.settings, cwd),
                origin=stored_origin(program.origin, cwd),
                source=source,
                script_digest=digest_of(script.read_bytes()) if script and has_script else None,
                executable=sys.executable,
                python=platform.python_version(),
                program=_find_program(program.settings),
            )
            self._folder.path.parent.mkdir(exist_ok=True)
            self._folder.path.mkdir()
            self._write(record)
            self._write(record := record.but(libraries=_library_versions()))
            if not (changes := self._git.head(cwd)):
                return
            code = Code(root=os.path.relpath(changes.root, cwd.resolve()), commit=changes.commit)
            self._write(record.but(git=code))
            self._git.add_changes(changes, _secret_hider(program.settings), _withheld(program))
            if changes.patch:
                write_atomically(self._folder.patch, changes.patch)
            has_changes = bool(changes.patch or changes.incomplete)
            code = code.but(has_changes=has_changes, incomplete=tuple(changes.incomplete[:1000]))
            self._write(record.but(git=code))

    def _write(self, record: RunRecord) -> None:
        write_atomically(self._folder.record, json.dumps(record.model_dump(), indent=2).encode())


def _find_program(settings: Settings) -> str | None:
    """As a trial looks for it: on its search path, and then beside Sweeper's own Python."""
    if not settings.command or os.path.dirname(name := settings.command[0]):
        return None
    beside = os.path.dirname(sys.executable)
    return shutil.which(name, path=settings.env.get("PATH")) or shutil.which(name, path=beside)


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _withheld(program: Program) -> list[Path]:
    """The sweep's own config, if it holds what study.json hides. Its settings are recorded."""
    settings, config = program.settings, program.origin.config
    has_secrets = settings.env or (settings.slurm or {}).get("setup")
    return [config.resolve()] if config and has_secrets else []


def _secret_hider(settings: Settings) -> Callable[[str], str]:
    """Hides what study.json does, and what is named or shaped like a key."""
    named = (v for name, v in os.environ.items() if re.search(f"(?i){_SECRET_NAME}$", name))
    lines = (line for value in (*settings.env.values(), *named) for line in value.splitlines())
    values = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len)
    url = settings.storage if isinstance(settings.storage, str) else ""

    def hide(line: str) -> str:
        for value in reversed(values):
            line = line.replace(value, HIDDEN)
        line = scrub(hide_password(line), url) if url else hide_password(line)
        return _KNOWN_TOKEN.sub(HIDDEN, _SECRET_ASSIGNMENT.sub(rf'\1"{HIDDEN}"', line))

    return hide
