"""Draws a trial's declared parameters, again and again if they break `require`."""

from __future__ import annotations

import itertools
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler

from sweeper.config.expression_rules import DRAWS_FOR_REQUIRE
from sweeper.config.script_values import without
from sweeper.config.settings import Settings
from sweeper.config.space import Space, draw_params
from sweeper.coordinator.trial_requests import OpenTrial
from sweeper.diagnosis import Verdict
from sweeper.errors import ConfigError
from sweeper.storage import internals
from sweeper.storage.sampling import Sampling
from sweeper.study.record import Outcome, Record

_DRAWS_BY_THE_SAMPLER = 20
"""A sampler may keep to a part of the space that `require` rules out. Later draws are random."""
_MOST_DRAWS = 20 * DRAWS_FOR_REQUIRE
_MOST_DRAWS_BESIDE_FIXED = 1000


class Drawing:
    """Draws parameters for the trials of one study."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.is_drawing = False
        """A stop signal may cut a draw short."""

    def suggest(self, trial: OpenTrial, name: str, distribution: BaseDistribution) -> Any:
        try:
            self.is_drawing = True
            return self.sampling.suggest(trial.live, name, distribution)
        finally:
            self.is_drawing = False

    def draw_space(self, trial: OpenTrial, record: Record, settings: Settings) -> Verdict | None:
        """Draw what is missing of `space`. Returns a verdict if the fixed values are impossible."""
        space, fixed = without(settings.space, record.omitted), internals.fixed_params(trial.so_far)
        # A trial that has run keeps its real values, as does one that repeats another.
        kept = trial.params if record.attempts else trial.real_values
        is_new = not record.attempts and not trial.so_far.params
        most = _MOST_DRAWS_BESIDE_FIXED if fixed else _MOST_DRAWS
        for count in itertools.count(1):
            with self.sampling.held_back() as held:
                if isinstance(drawn := self._draw_once(trial, space), Verdict):
                    return drawn
                new = (name for name in drawn if name not in kept)
                values = kept | {n: space[n].given(drawn).value_of(drawn[n]) for n in new}
                if not (unmet := settings.requirements.first_unmet(values) if is_new else None):
                    break
                if count == most or drawn.keys() <= fixed.keys():
                    cause = f"breaks `{unmet.text}` of `require`"
                    if fixed:
                        return Verdict(
                            Outcome.ERROR, reason=f"was enqueued, and {cause}", cause=cause
                        )
                    held.clear()
                    raise ConfigError(f"require: each of {most:,} draws {cause}; loosen it")
                held.clear()
            sampler = None
            if count >= _DRAWS_BY_THE_SAMPLER:
                sampler = RandomSampler(hash((record.seed, trial.number, count)) % 2**32)
            trial.live = self.sampling.take_up(internals.id_of(trial.live), sampler)
        stored = trial.so_far.params
        trial.real_values = {
            n: v for n, v in values.items() if n in stored and repr(v) != repr(stored[n])
        }
        return None

    def _draw_once(self, trial: OpenTrial, space: Space) -> dict[str, Any] | Verdict:
        asked = []

        def draw(name: str) -> Any:
            asked.append(name)
            if name in trial.so_far.params:
                return trial.so_far.params[name]
            return self.suggest(trial, name, space[name].distribution)

        try:
            return draw_params(space, draw)
        except ValueError as error:
            if (name := asked[-1]) not in internals.fixed_params(trial.so_far):
                raise ConfigError(f"space.{name}: Optuna cannot draw it: {error}") from error
            cause = f"enqueued with an impossible `{name}`"
            return Verdict(Outcome.ERROR, reason=f"{cause}: {error}", cause=cause)
