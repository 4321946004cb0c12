"""report.html: a study in one file that works offline. See docs/report.md."""

from __future__ import annotations

from pathlib import Path

from sweeper.study.layout import write_atomically
from sweeper.study.snapshot import StudySnapshot
from sweeper.views.events import Event, SweepEnded, TrialEnded
from sweeper.views.report.page import render_page


def write_report(study: StudySnapshot) -> Path:
    path = _path_of(study)
    write_atomically(path, render_page(study))
    return path


class ReportView:
    """Writes the report when the sweep ends, unless the one that is there lacks no result."""

    def __init__(self) -> None:
        self._has_news = False

    def show(self, event: Event) -> None:
        if isinstance(event, TrialEnded):
            self._has_news = True
        elif isinstance(event, SweepEnded) and (
            self._has_news or not _path_of(event.study).exists()
        ):
            write_report(event.study)

    def close(self) -> None:
        pass


def _path_of(study: StudySnapshot) -> Path:
    return study.folder.path / "report.html"
