"""Results across trials and studies: the tables of `sweep top` and `sweep list`."""

from __future__ import annotations

import heapq
import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from sweeper.access.reading import read_study
from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.answer import Answer, Result, basis_of
from sweeper.analysis.results import Leaders
from sweeper.errors import ConfigError, SweeperError
from sweeper.formatting import one_line, show_value, show_values
from sweeper.study.layout import StudyFolder, shown, write_atomically
from sweeper.study.manifest import read_manifest
from sweeper.study.study_dirs import folder_at
from sweeper.views.console import write_lines
from sweeper.views.event_lines import aligned

_LISTING = ".listing.json"

Ranked = list[tuple[str, Result]]
"""Results, each with the name of its study."""


def best_trials(studies: Sequence[StudySnapshot], count: int) -> Ranked:
    """The best `count` of each study, merged into one ranking where their values compare."""
    names = Counter(study.name for study in studies)
    rankings = [
        [
            (study.name if names[study.name] == 1 else shown(study.folder.path), result)
            for result in Answer(study).ranking()[:count]
        ]
        for study in studies
    ]
    if len({study.directions for study in studies}) != 1:
        return [entry for ranking in rankings for entry in ranking]
    # Merging keeps each study's own order, in which a lucky run does not pass the answer.
    losses = Leaders(studies[0].directions).losses
    return list(heapq.merge(*rankings, key=lambda entry: losses(entry[1].trial) or ()))


def top_json(ranked: Ranked) -> list[dict[str, Any]]:
    return [{"study": name, **result.to_json()} for name, result in ranked]


def print_top(ranked: Ranked, *, with_study: bool) -> None:
    params = list(dict.fromkeys(name for _, each in ranked for name in each.trial.params))
    logged = list(dict.fromkeys(name for _, each in ranked for name in each.logged))
    rows = [["study", "trial", "value", *params, *(f"last {name}" for name in logged), "value is"]]
    for study, result in ranked:
        trial = result.trial
        rows.append([study, str(trial.number), show_values(trial.values or (), 6)])
        for names, values in ((params, trial.params), (logged, result.logged)):
            rows[-1] += [show_value(values[name]) if name in values else "" for name in names]
        rows[-1].append(result.basis)
    is_confirmed = any(result.candidate for _, result in ranked)
    _print_table(row[0 if with_study else 1 : None if is_confirmed else -1] for row in rows)
    if not is_confirmed:
        print("Each value is from a single run.", file=sys.stderr)


@dataclass(frozen=True)
class Listed:
    """A study's row in `sweep list`."""

    name: str
    folder: StudyFolder
    state: str
    """As in `sweep status`, or `damaged` for a study that cannot be read."""
    spent: int | None = None
    best: dict[str, Any] | None = None
    problem: str | None = None

    def to_json(self) -> dict[str, Any]:
        where = {"name": self.name, "dir": shown(self.folder.path)}
        return {**where, "state": self.state, "spent": self.spent, "best": self.best}


def list_studies(folder: Path) -> list[Listed]:
    return [listed(study) for study in study_folders(folder).values()]


def study_folders(folder: Path) -> dict[str, StudyFolder]:
    """The studies in a folder, by their names there; or the folder itself, if it is a study."""
    try:
        paths = [folder] if _is_study(folder) else sorted(filter(_is_study, folder.iterdir()))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from None
    return {path.absolute().name: folder_at(path) for path in paths}


def print_list(studies: Sequence[Listed]) -> None:
    rows = [["name", "state", "ended trials", "best", "dir"]]
    for study in studies:
        spent = "" if study.spent is None else str(study.spent)
        rows.append([study.name, study.state, spent, _best_cell(study), shown(study.folder.path)])
    _print_table(rows)


def _best_cell(study: Listed) -> str:
    if not (best := study.best):
        return ""
    name = "your defaults" if best.get("defaults") else f"trial {best['number']}"
    return f"{show_values(best['values'], 6)} ({name}), {basis_of(best)}"


def remember_listing(study: StudySnapshot) -> None:
    """Saves an ended study's row, because reading hundreds of storages would take minutes."""
    row = {**_row_of(study), "journal": _checksum(study.folder)}
    write_atomically(study.folder.path / _LISTING, json.dumps(row).encode())


def forget_listing(study: StudySnapshot) -> None:
    (study.folder.path / _LISTING).unlink(missing_ok=True)


def _is_study(path: Path) -> bool:
    folder = StudyFolder(path)
    return os.path.exists(folder.manifest) or all(
        map(os.path.exists, (folder.lock, folder.journal))
    )


def listed(folder: StudyFolder, read: Callable[[Path], StudySnapshot] = read_study) -> Listed:
    name = folder.path.name
    try:
        if manifest := read_manifest(folder):
            name = manifest.name
            if manifest.state != "running" and (row := _remembered(folder)):
                return Listed(name, folder, manifest.state, **row)
        study = read(folder.path)
        return Listed(name, folder, study.state, **_row_of(study))
    except SweeperError as error:
        problem = str(error)
    except Exception as error:  # Whatever is wrong with one study, the others are still listed.
        problem = f"cannot read {shown(folder.path)}: {type(error).__name__}: {error}"
    return Listed(name, folder, "damaged", problem=problem)


def _row_of(study: StudySnapshot) -> dict[str, Any]:
    best = Answer(study).best
    return {"spent": study.spent, "best": best and best.to_json()}


def _remembered(folder: StudyFolder) -> dict[str, Any] | None:
    """The saved row, unless a journal has changed since."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        row = json.loads((folder.path / _LISTING).read_bytes())
        if row["journal"] == _checksum(folder):
            return {"spent": row["spent"], "best": row["best"]}
    return None


def _checksum(folder: StudyFolder) -> int | None:
    journals = [path for path in (folder.journal, folder.confirmation.journal) if path.exists()]
    return zlib.crc32(b"".join(path.read_bytes() for path in journals)) if journals else None


def _print_table(rows: Iterable[Sequence[str]]) -> None:
    heading, *body = aligned([list(map(one_line, row)) for row in rows], indent=0)
    write_lines([Text(heading.plain, "bold"), *body], sys.stdout)
