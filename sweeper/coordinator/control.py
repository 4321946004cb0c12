"""The control channel: how `sweep add`, `cancel` and `set` reach the owner of a study folder.

A command and its answer are files in a folder that only the sweep's user may enter. Unlike a
socket, that also works from another machine that shares the disk, such as a cluster's login node.
If nobody has the study, the sender takes its lock and stores the command itself.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from sweeper.access.opening import OpenStudy
from sweeper.access.reading import is_running, stored_study
from sweeper.config.settings import Trait, keys_that
from sweeper.errors import ConfigError, StorageError, SweeperError
from sweeper.study.layout import StudyFolder, shown, write_atomically
from sweeper.study.manifest import Manifest, read_manifest
from sweeper.study.steering import Checked, SteeringCommand, check_command
from sweeper.study.study_dirs import FolderLock, InUse, owner_of

PATIENCE = 60.0
"""How long the sender waits for a sweep that has the folder, but takes no commands."""
_INTERVAL = 0.2
_NEXT_RUN = "The sweep is not running, so this applies to its next run."


def send(folder: StudyFolder, command: SteeringCommand) -> list[str]:
    """Returns what to tell the user once the command is stored. Raises if it was not."""
    where, deadline = shown(folder.path), time.monotonic() + PATIENCE
    if folder.is_confirmation:
        study = shown(folder.path.parent)
        raise ConfigError(f"{where} is a confirmation, which needs all its runs; steer {study}")
    try:
        while time.monotonic() < deadline:
            # These are missing, or taken, for a moment when a sweep begins or ends.
            with suppress(FileNotFoundError, InUse):
                if is_running(folder):
                    return _ask(folder, command, deadline)
                return _store_for_next_run(folder, command)
            time.sleep(0.05)
    except PermissionError:
        raise ConfigError(f"only the user who runs {where} can steer it") from None
    except OSError as error:
        raise StorageError(f"cannot write to {where}: {error.strerror}") from None
    raise SweeperError(
        f"{owner_of(folder) or 'the sweep'} did not answer within {PATIENCE:g} s, as if it were"
        f" suspended; see `sweep status {where}`, and try again"
    )


def ask_to_stop(folder: StudyFolder) -> str:
    """Returns what to tell the user."""
    where = shown(folder.path)
    try:
        if is_running(folder):
            folder.stop_request.touch()
            return f"{where}: running trials will finish, and no more will start"
    except FileNotFoundError:
        pass  # It has just ended.
    except OSError as error:
        raise ConfigError(f"cannot write the request into {where}: {error.strerror}") from None
    return f"{where} is not running"


def _ask(folder: StudyFolder, command: SteeringCommand, deadline: float) -> list[str]:
    request, answer = (folder.commands / f"{command.id}.{end}" for end in ("command", "answer"))
    write_atomically(request, command.model_dump_json().encode())
    try:
        # Listing a folder makes NFS look again, whereas a name that was missing stays so for long.
        while answer.name not in os.listdir(folder.commands):
            if time.monotonic() > deadline or not is_running(folder):
                raise FileNotFoundError
            time.sleep(0.02)
        told = json.loads(answer.read_bytes())
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    if "refusal" in told:
        raise ConfigError(told["refusal"])
    if "failure" in told:
        raise StorageError(told["failure"])
    return list(told["said"])


def _store_for_next_run(folder: StudyFolder, command: SteeringCommand) -> list[str]:
    # A large study takes seconds to read, and a start would not wait so long for the lock.
    found = read_manifest(folder)
    is_readable = not found or found.storage.kind not in ("memory", "other")
    study = stored_study(folder) if is_readable else None
    lock = FolderLock(folder, announce=False)
    try:
        manifest = read_manifest(folder)
        if not manifest or not found or (manifest.owner, manifest.run) != (found.owner, found.run):
            raise InUse
        trials = study.get_trials(deepcopy=False) if study else None
        checked = check_command(command, manifest, trials, manifest.working_directory(folder))
        checked.manifest.write(folder)
    finally:
        lock.release()
    return [*checked.said, _NEXT_RUN, *_how_to_find_again(manifest, folder)]


def _how_to_find_again(manifest: Manifest, folder: StudyFolder) -> list[str]:
    """A script goes on with a study that has no name only if that study was cut short."""
    if not (manifest.unnamed and manifest.origin.in_python):
        return []
    return [
        "The study has no name, so once it has ended its script starts a new one. To go on with"
        f" this one, give `Sweeper` the keyword dir={shown(folder.path)!r}."
    ]


class ControlChannel:
    """Answers commands on a thread of its own, so that a slow draw or callback delays none."""

    def __init__(self, opened: OpenStudy) -> None:
        self._opened = opened
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="sweeper-control", daemon=True)

    def open(self, apply: Callable[[SteeringCommand, Checked], bool]) -> None:
        """`apply` carries a command out or raises. It returns False if the search is ending."""
        self._apply = apply
        self._opened.folder.commands.mkdir(mode=0o700)
        # On some shared disks, files do not belong to the id that the process has.
        self._user = self._opened.folder.commands.stat().st_uid
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            with suppress(OSError, SweeperError):  # A lost folder is for the coordinator to report.
                self._opened.folder.check_not_lost()
                for request in self._opened.folder.commands.glob("*.command"):
                    self._take(request)

    def _take(self, request: Path) -> None:
        # Whoever may write to the study's folder could have put another in place of ours.
        is_ours = request.lstat().st_uid in (self._user, 0) and not request.is_symlink()
        text = request.read_bytes() if is_ours else b""
        request.unlink()
        told: dict[str, object]
        try:
            told = {"said": self._carry_out(SteeringCommand.model_validate_json(text))}
        except ValidationError:
            told = {"refusal": "the sweep does not take this command, or none from this user"}
        except ConfigError as error:
            told = {"refusal": str(error)}
        except Exception as error:  # No command may end the sweep.
            told = {"failure": f"the command could not be stored: {error}"}
        write_atomically(request.with_suffix(".answer"), json.dumps(told).encode())

    def _carry_out(self, command: SteeringCommand) -> list[str]:
        opened = self._opened
        trials = opened.study.get_trials(deepcopy=False)
        checked = check_command(command, opened.manifest, trials, opened.cwd)
        before = opened.manifest
        opened.store_manifest(checked.manifest)  # A kill must not undo what has taken effect.
        try:
            is_applied = self._apply(command, checked)
        except ConfigError:
            opened.store_manifest(before)
            raise
        if not is_applied:
            ending = "The search is ending, so this applies to its next run."
            return [*checked.said, ending, *_how_to_find_again(before, opened.folder)]
        if checked.settings.keys() & keys_that(Trait.LIMITS_ATTEMPTS):
            return [*checked.said, "Attempts that are already running keep their limits."]
        return list(checked.said)
