"""Why a study's answer is what it is, and what to do next. Every view takes it from here."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.access.reading import read_study
from sweeper.access.snapshot import StudySnapshot
from sweeper.analysis.answer import Answer
from sweeper.analysis.effects import FEWEST_TRIALS, Effect, Quantiles, effects_of
from sweeper.analysis.next_space import further, next_space, rounded, space_lines
from sweeper.analysis.results import jsonable
from sweeper.analysis.tried_space import TriedSpace
from sweeper.config.grid import grid_size
from sweeper.config.loading import parse_assignments
from sweeper.errors import ConfigError
from sweeper.formatting import counted, one_line, show_value
from sweeper.search.points import count_choices
from sweeper.study.layout import shown
from sweeper.study.record import spelled

if TYPE_CHECKING:
    from sweeper.analysis.scaling import Prediction

_MOST_NAMED = 3


class Explanation:
    """What the trials say about one of a study's objectives."""

    def __init__(self, study: StudySnapshot, objective: int = 0) -> None:
        self._study, tried, best = study, TriedSpace(study), Answer(study).best
        trials, space = tried.trials(objective), tried.distributions
        self._scope = ""
        # Each value of `compare` has its own optimum, so only that of the answer is explained.
        if by := study.settings.get("compare"):
            value = best.trial.params.get(by) if best else None
            trials = [t for t in trials if best and spelled(t.params.get(by)) == spelled(value)]
            for trial in trials:
                trial.params = {name: v for name, v in trial.params.items() if name != by}
            space = {n: d for n, d in space.items() if any(n in t.params for t in trials)}
            self._scope = f" with {one_line(by, 100)}={show_value(value)}" if best else ""
        effects = effects_of(
            [] if study.doubts_direction else trials,
            space,
            minimize=study.directions[objective] == "minimize",
            max_step=study.max_step,
            best=best.trial.number if best else None,
            mean=best.value if best and best.seeds and not objective else None,
            failed=[trial.params for trial in study.trials if trial.outcome.is_fault],
        )
        self.results = effects.results
        """By number, the result or predicted result of each trial that counts."""
        ranked = sorted(effects.parameters.items(), key=lambda pair: _rank(pair[1]))
        self.parameters = {name: _for_a_user(effect) for name, effect in ranked}
        """The most important first."""
        self._dimensions = {} if by else tried.dimensions()
        self._is_exhausted = self._has_run_every_point()
        self.gain = None if self._is_exhausted else effects.gain

    @property
    def has_enough_trials(self) -> bool:
        return len(self.results) >= FEWEST_TRIALS and bool(self.parameters)

    def to_json(self) -> dict[str, Any]:
        parameters = {
            name: {
                "importance": effect.importance and round(effect.importance.middle, 3),
                "interval": effect.importance
                and [round(effect.importance.low, 3), round(effect.importance.high, 3)],
                "good": effect.good,
                "at_edge": effect.at_edge,
            }
            for name, effect in self.parameters.items()
        }
        gain = Quantiles(0.0, 0.0, 0.0) if self._is_exhausted else self.gain
        more = {"gain": gain and gain.middle, "interval": gain and [gain.low, gain.high]}
        told: dict[str, Any] = jsonable({"parameters": parameters, "more_budget": more})
        return told

    def what_matters(self) -> str:
        if self._study.doubts_direction:
            return "Cannot tell what matters until `direction` is set."
        if not self.parameters:
            return "No parameter has more than one value, so there is nothing to explain."
        if not self.has_enough_trials:
            return (
                f"Cannot tell what matters{self._scope}: that takes {FEWEST_TRIALS} trials with a"
                f" result or a report, and this study has {len(self.results) or 'none'}."
            )
        if len(set(self.results.values())) == 1:
            return "Cannot tell what matters: all trials came to the same."
        named = [
            f"{one_line(name, 100)} ({percent(each.importance.middle)}; good: {good_of(each)})"
            for name, each in self.parameters.items()
            if each.matters and each.importance
        ]
        if not named:
            return "Cannot tell what matters: no parameter's effect is clear from these trials."
        rest = len(named) - _MOST_NAMED
        more = f" and {rest} more" * (rest > 0)
        return f"What matters{self._scope}: {', '.join(named[:_MOST_NAMED])}{more}."

    def too_narrow(self) -> str | None:
        edges = [
            f"the best {one_line(name, 100)} is at the {side} edge of its range"
            f" ({show_value(getattr(each.distribution, each.at_edge))})"
            for name, each in self.parameters.items()
            if each.at_edge and (side := "lower" if each.at_edge == "low" else "upper")
        ]
        return f"Too narrow: {'; '.join(edges)}." if edges else None

    def more_budget(self) -> str:
        if self._is_exhausted:
            return "Every point of the space has been run, so more trials would find nothing new."
        if not self.gain:
            return "Cannot tell what doubling the budget would gain."
        low, middle, high = (
            show_value(each, 2) for each in (self.gain.low, self.gain.middle, self.gain.high)
        )
        return f"Doubling the budget would likely gain {middle} ({low} to {high}){self._scope}."

    def next_space(self) -> Iterator[str]:
        """The lines to paste into a config. There are none if it would hold no parameter."""
        if not self._dimensions:
            return
        yield from space_lines(next_space(self._dimensions, self.parameters, self._study.settings))
        if left := [
            one_line(name, 100) for name in self.parameters if name not in self._dimensions
        ]:
            yield f"  # Left out, as trials lacked them or had other ranges: {', '.join(left)}"

    def _has_run_every_point(self) -> bool:
        space = self._dimensions
        if not space or self.parameters.keys() - space.keys():
            return False
        if any(each.is_derived or each.points() is None for each in space.values()):
            return False
        run = {
            repr(sorted(trial.drawn.items()))
            for trial in self._study.trials
            if trial.values
            and all(
                trial.stored.distributions[n] == space[n].distribution
                for n in space.keys() & trial.drawn.keys()
            )
        }
        return len(run) >= grid_size(space)


def _rank(effect: Effect) -> tuple[bool, float]:
    """A parameter of which the trials cannot tell may matter more than one that is known not to."""
    return not effect.matters, -(effect.importance.middle if effect.importance else 0.1)


def _for_a_user(effect: Effect) -> Effect:
    """The good range in round numbers, and an edge only where a range can go further."""
    bounds: Any = effect.distribution
    if count_choices(bounds) or not effect.matters:
        return effect
    low, high = effect.good
    if bounds.step:
        low, high = round(low, 12), round(high, 12)
    else:
        scales = [min(high - low, end) if bounds.log else high - low for end in (low, high)]
        low = max(rounded(low, scales[0], -1), bounds.low)
        high = min(rounded(high, scales[1], 1), bounds.high)
    edge = effect.at_edge
    is_stuck = edge and further(bounds, edge) == getattr(bounds, edge)
    return replace(effect, good=(low, high), at_edge=None if is_stuck else edge)


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 or not share else "<1%"


def good_of(effect: Effect) -> str:
    if effect.good == Effect.unknown(effect.distribution).good:
        return "all, so far"
    if count_choices(effect.distribution):
        return ", ".join(map(show_value, effect.good))
    return " to ".join(dict.fromkeys(show_value(end, 6) for end in effect.good))


def explanation_of(study: StudySnapshot) -> Explanation:
    """Raises `ConfigError` for a study that has no one explanation."""
    if study.folder.is_confirmation:
        raise ConfigError(
            "these runs only repeat a study's finalists; explain that study,"
            f" {shown(study.folder.search.path)}"
        )
    if len(study.directions) > 1:
        raise ConfigError(
            f"{one_line(study.name)} has {counted(len(study.directions), 'objective')}, so no one"
            " range is the best; `sweep report` plots what matters for each of them"
        )
    return Explanation(study)


def prediction_of(study: StudySnapshot, at: str | Mapping[str, Any]) -> Prediction:
    """`at` is `NAME=VALUE`, or a mapping with one entry."""
    from sweeper.analysis.scaling import predict_at  # It imports scipy, which is slow.

    if isinstance(at, str) and all(at.partition("=")):
        at = parse_assignments([at])
    if not isinstance(at, Mapping) or len(at) != 1:
        raise ConfigError(f"at: must be one NAME=VALUE, as in width=4096, not {at!r}")
    [(name, value)] = at.items()
    return predict_at(study, name, value)


def explain(
    folder: str | os.PathLike[str], at: str | Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What `sweep explain --json` prints. `at` is as in `{"width": 4096}` or `"width=4096"`."""
    study = read_study(Path(folder).expanduser())
    predicted = None if at is None else prediction_of(study, at).to_json()
    return explanation_of(study).to_json() | {"predicted": predicted}
