"""report.html: a study in one file that works offline. See docs/results.md.

The page, its style and its scripts are also the front end of `sweep ui`.
"""

from __future__ import annotations

import json
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from sweeper.access.snapshot import StudySnapshot
from sweeper.study.layout import write_atomically
from sweeper.views.events import Event, SweepEnded
from sweeper.views.report.data import report_data

_SCRIPTS = (
    "study.js",
    "plotting.js",
    "plots.js",
    "explanation.js",
    "comparison.js",
    "table.js",
    "views.js",
)


def write_report(study: StudySnapshot) -> Path:
    # With no `<`, nothing in the data can end the element that holds it.
    data = json.dumps(report_data(study), separators=(",", ":"), allow_nan=False)
    parts = [
        empty_page(f"{study.name} · Sweeper", "script-src 'unsafe-inline' 'unsafe-eval'"),
        b'<script id="data" type="application/json">%b</script>\n'
        % data.encode().replace(b"<", b"\\u003c"),
        *(b"<script>%b</script>\n" % script for script in (plotly_script(), *page_scripts())),
    ]
    write_atomically(path := study.folder.path / "report.html", b"".join(parts))
    return path


def empty_page(title: str, policy: str) -> bytes:
    """The page without scripts. `policy` is the part of its content security policy for those."""
    assets = files(__package__)
    page = Template((assets / "page.html").read_text("utf-8")).substitute(
        title=escape(title), policy=policy, style=(assets / "page.css").read_text("utf-8")
    )
    return page.encode(errors="replace")


def page_scripts() -> list[bytes]:
    """In the order in which they run."""
    return [(files(__package__) / name).read_bytes() for name in _SCRIPTS]


def plotly_script() -> bytes:
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()


class ReportView:
    """Writes the report when a run ends."""

    def show(self, event: Event) -> None:
        if isinstance(event, SweepEnded):
            write_report(event.study)

    def close(self) -> None:
        pass
