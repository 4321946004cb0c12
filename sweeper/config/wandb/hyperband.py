"""W&B's Hyperband, which unlike Optuna's has one bracket and judges by rank at fixed bands."""

from __future__ import annotations

import math
from typing import Any

from optuna.pruners import BasePruner
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial

from sweeper.config import readers
from sweeper.config.mistakes import Invalid

NAME = "wandb-hyperband"


def _eta(value: object) -> float:
    if (eta := readers.number(value)) < 1.001:
        raise readers.expected("a number above 1, such as 2 or 3", value)
    return eta


OPTIONS: dict[str, readers.Reader[Any]] = {
    "min_iter": readers.whole(1),
    "max_iter": readers.whole(1),
    "s": readers.whole(1, 100),
    "eta": _eta,
    "strict": readers.boolean,
}


class Hyperband(BasePruner):
    def __init__(
        self, min_iter: int = 0, max_iter: int = 0, s: int = 0, eta: float = 3, strict: bool = False
    ) -> None:
        self._eta = eta
        self._strict = strict
        self._bands: set[int] = set()
        if max_iter and s:
            band = float(max_iter)
            self._bands = {int(band := band / eta) for _ in range(s)} - {0}
            if not self._bands:
                raise Invalid("has no band, as `max_iter` is below `eta`; raise `max_iter`")
        elif min_iter:
            powers = range(int(math.log(readers.MAX_WHOLE, eta)) + 1)
            self._bands = {int(min_iter * eta**power) for power in powers}
        else:
            raise Invalid("needs `min_iter`, or `max_iter` with `s`")

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        reports = trial.intermediate_values
        band = max((band for band in self._bands if band <= len(reports)), default=0)
        if not band:
            return False
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1

        def loss(value: float) -> float:
            return math.inf if math.isnan(value) else sign * value

        step = sorted(reports)[band - 1]
        at_band = {
            each.number: loss(each.intermediate_values[step])
            for each in (*study.get_trials(deepcopy=False), trial)
            if step in each.intermediate_values
        }
        threshold = sorted(at_band.values())[int(len(at_band) / self._eta)]
        judged = at_band[trial.number] if self._strict else min(map(loss, reports.values()))
        return judged > threshold
