"""`sweep show`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from sweeper.access.reading import read_study
from sweeper.analysis.answer import pick_trial
from sweeper.views.repeat import describe_repeat


def show(path: Path, which: str, *, as_json: bool) -> None:
    study = read_study(path)
    repeat = describe_repeat(study, pick_trial(study, which))
    print(json.dumps(repeat, indent=2) if as_json else repeat["script"], flush=True)
    if not sys.stdout.isatty():  # A terminal has just shown them, as comments.
        for warning in repeat["warnings"]:
            print(f"warning: {warning}", file=sys.stderr)
