"""Answers what a running trial asks of the study, as an `optuna.Trial` in its process would."""

from __future__ import annotations

import base64
import builtins
import math
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle
import optuna
from optuna.distributions import CategoricalDistribution, json_to_distribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial

from sweeper.diagnosis import Verdict
from sweeper.errors import SweeperError
from sweeper.resources.ladders import is_same_ladder
from sweeper.scheduler import messages as m
from sweeper.scheduler.specs import TrialId
from sweeper.storage import internals
from sweeper.study.layout import TrialFolder
from sweeper.study.metrics import latest_reports, read_measurements
from sweeper.study.record import RECORD_KEY, Ladder, Outcome, Record
from sweeper.views import events
from sweeper_workers.protocol import messages
from sweeper_workers.protocol.messages import Answer, Refusal, Reply

if TYPE_CHECKING:
    from sweeper.coordinator.trial_store import TrialStore


@dataclass(eq=False)
class OpenTrial:
    """One of this folder's unfinished trials, as Optuna has it. The scheduler has its state."""

    live: optuna.Trial
    folder: TrialFolder
    real_values: dict[str, Any]
    derived_values: dict[str, Any]

    @property
    def number(self) -> int:
        return self.live.number

    @property
    def so_far(self) -> FrozenTrial:
        return internals.so_far(self.live)

    @property
    def params(self) -> dict[str, Any]:
        """The parameters with their real values."""
        return self.so_far.params | self.real_values

    def drawn_in(self, study: str) -> m.Drawn:
        params, distributions = self.so_far.params, self.so_far.distributions
        return m.Drawn(TrialId(study, self.number), dict(params), dict(distributions))


def answer(compute: Callable[[], Any]) -> Reply:
    """Returns the value, or a refusal that raises Optuna's exception in the trial."""
    try:
        return Answer(value=compute())
    except (SweeperError, OSError, UpdateFinishedTrialError):
        raise
    except Exception as error:
        kind = type(error).__name__
        if getattr(builtins, kind, None) is type(error):
            return Refusal(error=kind, message=str(error))
        return Refusal(error="RuntimeError", message=f"{kind}: {error}")


class TrialRequestHandler:
    """Serves the requests that need the sampler or the storage."""

    def __init__(self, store: TrialStore) -> None:
        self._store = store
        self._study = store.study

    def serve(self, trial: OpenTrial, task: m.ServeRequest) -> Reply:
        """Answer the request. The reply carries Optuna's warnings, for the trial to raise."""
        with warnings.catch_warnings(record=True) as caught:
            reply = answer(lambda: self._do(trial, task))
        if caught and isinstance(reply, Answer):
            return Answer(value=reply.value, warnings=tuple(str(each.message) for each in caught))
        return reply

    def _do(self, trial: OpenTrial, task: m.ServeRequest) -> Any:
        match request := task.request.message:
            case messages.Suggest():
                return self._suggest(trial, request, task)
            case messages.GetFallback():
                return self._choose_fallback(trial, request, task)
            case messages.Read(what=what):
                return base64.b64encode(pickle.dumps(self._read(trial, what, task.record))).decode()
            case messages.SetUserAttr(of=of, key=key, value=value):
                (trial.live if of == "trial" else self._study).set_user_attr(key, value)
            case messages.SetSystemAttr():
                self._set_system_attr(trial, request)
            case messages.SetConstraint(key=key, value=value):
                # An earlier attempt, or another rank, may have set it.
                if trial.live.constraints.get(key) != value:
                    trial.live.set_constraint(key, value)
            case messages.Enqueue(params=params, user_attrs=user_attrs):
                self._study.enqueue_trial(params, user_attrs)
            case messages.StopStudy():
                self._study.stop()
        return None

    def _suggest(self, trial: OpenTrial, request: messages.Suggest, task: m.ServeRequest) -> Any:
        distribution = json_to_distribution(request.distribution)
        is_new = request.name not in trial.so_far.params
        value = self._store.drawing.suggest(trial, request.name, distribution)
        if is_new:
            self._store.show(events.ParamsDrawn(trial.number, trial.params))
            self._store.events.append(trial.drawn_in(task.study))
            is_first_attempt = task.record.attempts == 1
            if is_first_attempt and (
                reason := self._store.oom_history.rules_out(trial.so_far, task.room)
            ):
                self._store.rule_out(trial, Verdict(Outcome.SKIPPED, reason=reason))
        if isinstance(distribution, CategoricalDistribution):
            return int(distribution.to_internal_repr(value))
        return value if isinstance(value, int) else float(value)

    def _choose_fallback(
        self, trial: OpenTrial, request: messages.GetFallback, task: m.ServeRequest
    ) -> int:
        ladder = Ladder(name=request.name, kind=request.kind, options=request.options)
        before = task.record.rung
        rung = self._store.oom_history.choose_rung(trial.so_far, before, ladder, task.room)
        if rung != before:
            self._store.events.append(m.RungChosen(TrialId(task.study, task.number), rung))
        return next(held.position for held in rung if is_same_ladder(held, ladder))

    def _set_system_attr(self, trial: OpenTrial, request: messages.SetSystemAttr) -> None:
        key = request.key
        if key.partition(":")[0] in (RECORD_KEY, internals.FIXED_PARAMS, "constraints"):
            raise ValueError(f"the system attribute {key!r} is reserved; use another key")
        if request.of == "study":
            internals.set_system_attr(self._study, key, request.value)
        else:
            trial.live.storage.set_trial_system_attr(
                internals.id_of(trial.live), key, request.value
            )

    def _read(self, trial: OpenTrial, what: messages.Readable, record: Record) -> Any:
        study = self._study
        readers: dict[str, Callable[[], Any]] = {
            "params": lambda: trial.params | trial.derived_values,
            "max_step": lambda: record.max_step or self._store.opened.settings.plain_max_step,
            "reports": lambda: _reports(trial),
            "logged": lambda: _logged(trial),
            "trial": lambda: internals.storage_of(study).get_trial(internals.id_of(trial.live)),
            "trials": lambda: study.get_trials(deepcopy=False),
            "best_trial": lambda: study.best_trial,
            "study_user_attrs": lambda: study.user_attrs,
            "study_system_attrs": lambda: internals.system_attrs(study),
            # The trial only puts these into a backup of the study, and does not load them.
            "algorithms": lambda: cloudpickle.dumps((study.sampler, study.pruner)),
        }
        return readers[what]() if what in readers else getattr(trial.live, what)


def _reports(trial: OpenTrial) -> dict[int, float]:
    stored, latest = trial.so_far.intermediate_values, latest_reports(trial.folder.metrics)
    older = {step: value for step, value in stored.items() if step < min(latest, default=math.inf)}
    return older | {step: line.value for step, line in latest.items()}


def _logged(trial: OpenTrial) -> dict[str, list[float]]:
    logged = defaultdict(list)
    for measurement in read_measurements(trial.folder.metrics):
        for name, value in measurement.metrics.items():
            logged[name].append(value)
    return dict(logged)
