"""What a sender is told, one JSON line each: a `Destination`, `TrialNews`, and last an `End`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Destination:
    tracker: str
    uri: str | None
    experiment: str | None
    study: str
    folder: str


@dataclass(frozen=True)
class TrialNews:
    """All that is known of a trial but its metrics. It replaces earlier news of that trial."""

    number: int
    owner: str
    outcome: str
    has_ended: bool
    has_failed: bool
    reason: str | None
    params: dict[str, Any]
    results: dict[str, float]
    started: float
    ended: float | None
    metrics_file: str


@dataclass(frozen=True)
class End:
    state: str
    best: TrialNews | None


Message = Destination | TrialNews | End


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)], default=_plain).encode() + b"\n"


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    if kind == "End":
        return End(fields["state"], fields["best"] and TrialNews(**fields["best"]))
    return TrialNews(**fields) if kind == "TrialNews" else Destination(**fields)


def _plain(value: object) -> object:
    return vars(value) if isinstance(value, TrialNews) else str(value)
