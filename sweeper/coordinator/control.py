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

from optuna.trial import FrozenTrial
from pydantic import ValidationError

from sweeper.access.opening import OpenStudy
from sweeper.access.reading import is_running, read_study
from sweeper.config.settings import Trait, keys_that
from sweeper.errors import ConfigError, StorageError, SweeperError
from sweeper.study.layout import StudyFolder, shown, write_atomically
from sweeper.study.locks import FolderLock, InUse, owner_of, suspension_of
from sweeper.study.manifest import Manifest, read_manifest
from sweeper.study.steering import Checked, SteeringCommand, check_command, forget_done
from sweeper.study.study_dirs import how_to_go_on, is_found_again
from sweeper.views.overview import forget_listing

PATIENCE = 60.0
"""How long the sender waits for a sweep that has the folder, but takes no commands."""
_INTERVAL = 0.2
_PATIENCE_IF_SUSPENDED = 1.0
"""Even a sweep that looks suspended is asked, since the clocks of two machines may disagree."""
_ENDED = {
    "interrupted": "was interrupted",
    "stopped": "is stopped",
    "failed": "has failed",
    "finished": "has finished",
}


def send(folder: StudyFolder, command: SteeringCommand) -> list[str]:
    """Returns what to tell the user once the command is stored. Raises if it was not."""
    where, began = shown(folder.path), time.monotonic()
    if folder.is_confirmation:
        study = shown(folder.path.parent)
        raise ConfigError(f"{where} is a confirmation, which needs all its runs; steer {study}")
    try:
        while _may_wait(folder, began):
            # These are missing, or taken, for a moment when a sweep begins or ends.
            with suppress(FileNotFoundError, InUse):
                if is_running(folder):
                    return _ask(folder, command, began)
                return _store_for_next_run(folder, command)
            time.sleep(0.05)
    except PermissionError:
        raise ConfigError(f"only the user who runs {where} can steer it") from None
    except OSError as error:
        raise StorageError(f"cannot write to {where}: {error.strerror}") from None
    raise SweeperError(
        suspension_of(folder)
        or f"{owner_of(folder) or 'the sweep'} did not answer within {PATIENCE:g} s; see"
        f" `sweep status {where}`, and try again"
    )


def preview(folder: StudyFolder, command: SteeringCommand, trials: list[FrozenTrial]) -> list[str]:
    """How the command would be read now. Nothing is stored. Raises if it would be refused."""
    if not (manifest := read_manifest(folder)):
        raise ConfigError(f"{shown(folder.path)} has no study any more")
    if not is_running(folder):
        _refuse_if_never_run(folder, manifest, command)
    return list(check_command(command, manifest, trials, manifest.working_directory(folder)).said)


def outlook(folder: StudyFolder, manifest: Manifest) -> dict[str, str]:
    """For `add`, `set` and `stop`, what they do to the study in the state that it is in."""
    if suspension := suspension_of(folder):
        return dict.fromkeys(("add", "set"), suspension) | {"stop": "It stops once it goes on."}
    if not is_running(folder):
        state = "was interrupted" if manifest.state == "running" else _ENDED[manifest.state]
        later = _next_run(f"The sweep {state}", folder, manifest)
        return {"add": later, "set": later, "stop": f"The sweep {state} already."}
    if folder.stop_request.exists():
        later = _next_run("The sweep is stopping", folder, manifest)
        return {"add": later, "set": later, "stop": "The sweep is stopping already."}
    stop = f"Running trials finish, and no more start. To go on, {how_to_go_on(folder, manifest)}"
    unless = ", unless `timeout` has passed" if manifest.settings.get("timeout") else ""
    slot = f"It takes the next free slot{unless}."
    if not is_running(folder.confirmation):
        return {
            "add": slot,
            "set": "Running trials finish as they began. A change also holds for later runs.",
            "stop": stop,
        }
    limits = "`n_jobs`, `retries` and the limits on a trial hold for the confirmation's next runs."
    unfinished = "The confirmation has no verdict until it goes on."
    if manifest.state != "running":
        later = _next_run("Only the confirmation is running", folder, manifest)
        stop = "Its running trials finish, and no more start."
        return {"add": later, "set": f"{limits} {later}", "stop": f"{unfinished} {stop}"}
    confirming, anew = "The finalists are being confirmed.", "A new finalist is confirmed too."
    return {
        "add": f"{confirming} {slot} {anew}",
        "set": f"{confirming} {limits} A higher `n_trials` or `budget` lets the search go on.",
        "stop": f"{unfinished} {stop}",
    }


def ask_to_stop(folder: StudyFolder) -> str:
    """Returns what to tell the user."""
    where = shown(folder.path)
    try:
        if is_running(folder):
            folder.stop_request.touch()
            when = "once the suspended sweep goes on, " if suspension_of(folder) else ""
            return f"{where}: {when}running trials will finish, and no more will start"
    except FileNotFoundError:
        pass  # It has just ended.
    except OSError as error:
        raise ConfigError(f"cannot write the request into {where}: {error.strerror}") from None
    return f"{where} is not running"


def _may_wait(folder: StudyFolder, began: float) -> bool:
    waited = time.monotonic() - began
    return waited < _PATIENCE_IF_SUSPENDED or (waited < PATIENCE and not suspension_of(folder))


def _ask(folder: StudyFolder, command: SteeringCommand, began: float) -> list[str]:
    request, answer = (folder.commands / f"{command.id}.{end}" for end in ("command", "answer"))
    write_atomically(request, command.model_dump_json().encode())
    try:
        # Listing a folder makes NFS look again, whereas a name that was missing stays so for long.
        while answer.name not in os.listdir(folder.commands):
            if not (_may_wait(folder, began) and is_running(folder)):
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
    study = read_study(folder.path) if is_readable else None
    lock = FolderLock(folder, announce=False)
    try:
        manifest = read_manifest(folder)
        if not manifest or not found or (manifest.owner, manifest.run) != (found.owner, found.run):
            raise InUse
        _refuse_if_never_run(folder, manifest, command)
        trials = study.study.get_trials(deepcopy=False) if study else None
        checked = check_command(command, manifest, trials, manifest.working_directory(folder))
        is_pending = _is_pending(command, checked)
        _noting(checked.manifest, {command.id} if is_pending else set()).write(folder)
        if study and command.kind == "cancel":
            forget_listing(study)
    finally:
        lock.release()
    return [*checked.said, *([outlook(folder, manifest)[command.kind]] if is_pending else [])]


def _refuse_if_never_run(folder: StudyFolder, manifest: Manifest, command: SteeringCommand) -> None:
    if command.kind != "cancel" and not is_found_again(manifest):
        where = shown(folder.path)
        raise ConfigError(
            f"{where} has no name, so its code would start a new study and never see this; run it"
            f" with the keyword dir={where!r}, and it can be steered from then on"
        )


def _is_pending(command: SteeringCommand, checked: Checked) -> bool:
    """Whether a command that no run has taken leaves something for the next one to do."""
    return command.kind != "cancel" and not checked.is_repeat


def _noting(manifest: Manifest, ids: set[str]) -> Manifest:
    """Notes commands for the next run, so that a script goes on even with an unnamed study."""
    noted = tuple(sorted({*manifest.steering.for_next_run, *ids}))
    return manifest.but(steering=manifest.steering.but(for_next_run=noted))


def _next_run(why: str, folder: StudyFolder, manifest: Manifest) -> str:
    return f"{why}, so this applies to the next run. For that, {how_to_go_on(folder, manifest)}"


class ControlChannel:
    """Answers commands on a thread of its own, so that a slow draw or callback delays none."""

    def __init__(self, opened: OpenStudy) -> None:
        self._opened = opened
        self._added: set[str] = set()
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
            with suppress(OSError, SweeperError):
                self._opened.folder.check_not_lost()
                self._opened.folder.heartbeat.unlink(missing_ok=True)
        if self._added:  # A `timeout` may have kept one of them from beginning.
            opened = self._opened
            with suppress(OSError, SweeperError):
                left = forget_done(opened.manifest, opened.study.get_trials(deepcopy=False))
                opened.store_manifest(
                    _noting(opened.manifest, self._added & {*left.steering.added})
                )

    def _serve(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            with suppress(OSError, SweeperError):  # A lost folder is for the coordinator to report.
                self._opened.folder.check_not_lost()
                for request in self._opened.folder.commands.glob("*.command"):
                    self._take(request)
                self._opened.folder.heartbeat.touch()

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
        self._added |= {command.id} & checked.manifest.steering.added.keys()
        # Under `sweep confirm` a setting takes effect, but the search has yet to see it.
        is_searching = before.state == "running"
        if _is_pending(command, checked) and not (is_applied and is_searching):
            opened.store_manifest(_noting(checked.manifest, {command.id}))
            if is_searching:
                return [*checked.said, _next_run("The search is ending", opened.folder, before)]
            return [*checked.said, outlook(opened.folder, before)[command.kind]]
        if checked.settings.keys() & keys_that(Trait.LIMITS_ATTEMPTS):
            return [*checked.said, "Attempts that are already running keep their limits."]
        return list(checked.said)
