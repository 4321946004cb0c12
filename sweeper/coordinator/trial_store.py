"""Does the scheduler's tasks on one Optuna study: it creates trials, stores them and ends them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from sweeper.access.opening import OpenStudy
from sweeper.access.snapshot import (
    State,
    StudySnapshot,
    TrialSnapshot,
    snapshot_trial,
    spending_key,
)
from sweeper.config.expressions import derive
from sweeper.config.readers import Invalid
from sweeper.config.settings import Settings
from sweeper.coordinator.drawing import Drawing
from sweeper.coordinator.recovery import drop_replaced_reports, recover
from sweeper.coordinator.retention import FileRetention, has_own_checkpoint, set_files_aside
from sweeper.coordinator.trial_requests import OpenTrial, TrialRequestHandler, answer
from sweeper.diagnosis import Verdict
from sweeper.errors import ConfigError
from sweeper.objective.globals import CarriedGlobals
from sweeper.resources.oom_history import OomHistory
from sweeper.scheduler import messages as m
from sweeper.scheduler.ledger import Ledger
from sweeper.scheduler.run_state import RECEIPT
from sweeper.scheduler.specs import SEARCH, TrialId, TrialSpec
from sweeper.storage import amending, internals, storages
from sweeper.storage.pruning_mirror import PruningMirror
from sweeper.storage.sampling import Sampling
from sweeper.study.record import Outcome, Record, is_doubted, record_of
from sweeper.views import events
from sweeper_workers.protocol.messages import Assignment, Enqueue, Reply, StopStudy
from sweeper_workers.system import files

Callback = Callable[[optuna.Study, FrozenTrial], object]

CANCELLED = Verdict(Outcome.CANCELLED, reason="cancelled by the user")

_OPTIMIZER_STEPS_KEY = "sweeper:optimizer_steps"
_REFRESH_INTERVAL = 2.0
"""How often to look for what other folders and programs have done to the study."""


@dataclass(frozen=True)
class Hooks:
    """The code that runs between trials, on the thread that owns the study."""

    callbacks: Sequence[Callback] = ()
    carried: CarriedGlobals | None = None
    retention: FileRetention | None = None


def refuse_jobs_with_carried(carried: object, settings: Settings) -> None:
    if carried and settings.n_jobs != 1:
        raise ConfigError("carry_globals: needs `n_jobs` of 1, as each trial sees the one before")


class CallbackError(Exception):
    """Carries what a user's callback raised, so that it is not taken for an error of ours."""


class TrialStore:
    """The coordinator's side of a study. Only the thread that owns the study calls it."""

    def __init__(
        self, name: str, opened: OpenStudy, show: Callable[[events.Event], None], hooks: Hooks
    ) -> None:
        self.name, self.opened, self.show, self.hooks = name, opened, show, hooks
        self.study = opened.study
        self.events: list[m.Event] = []
        """What the scheduler has yet to be told."""
        self.count_left: Callable[[], int] | None = None
        """Without `n_trials`: how many trials are still to be created, if that is known."""
        self.oom_history = OomHistory(opened.settings.memory_grows_with)
        self.mirror = PruningMirror(self.study, compare := opened.settings.compare)
        self.drawing = Drawing(
            Sampling(self.study, opened.settings.space, opened.earlier_parameters, compare)
        )
        self._unfinished: dict[int, OpenTrial] = {}
        self._owner = opened.manifest.owner
        self._requests = TrialRequestHandler(self)
        self._enqueued = internals.Queue(self.study)
        self._next_refresh = 0.0
        self._globals_key = f"sweeper:globals:{self._owner}"
        self._stored_globals: Mapping[str, Any] = {}
        if hooks.carried:
            self._stored_globals = internals.system_attrs(self.study).get(self._globals_key, {})
            self._carry(self._stored_globals, store=False)
        self._counts_optimizer_steps = self._keep_unit_of_steps()
        self._finished_on_resume = self._take_up_earlier_trials()
        self.began = opened.snapshot("running")
        """The study as this run found it."""
        self.ledger = Ledger.of(self.began.trials)

    def begin(self) -> None:
        """Tell the scheduler of the study, and make up for what a kill left undone."""
        own = [trial for trial in self.began.trials if trial.folder]
        self.events.append(m.Opened(self.name, self._owner, self.ledger, own))
        if self.hooks.retention:
            self.hooks.retention.begin(self.began)
        self._call_back(self._finished_on_resume)
        for number in self._unfinished.keys() & self.opened.manifest.steering.cancelled:
            self.rule_out(self._unfinished[number], CANCELLED)
        self._refresh()

    def catch_up(self) -> None:
        self.save_reports()
        if (began := time.monotonic()) >= self._next_refresh:
            self._refresh()
            self._next_refresh = began + max(_REFRESH_INTERVAL, 50 * (time.monotonic() - began))

    def perform(self, task: m.StudyTask | m.AskPruner) -> Reply | None:
        match task:
            case m.Survey():
                self._survey()
            case m.AssignTrial():
                self._assign(task)
            case m.StoreSpending(spent=spent):
                self.store_spending(spent)
            case m.TrialTask(number=number) | m.AskPruner(trial=(_, number)):
                if trial := self._unfinished.get(number):
                    with self._unless_ended_elsewhere(trial):
                        return self._work_on(trial, task)
        return None

    def _work_on(self, trial: OpenTrial, task: m.StudyTask | m.AskPruner) -> Reply | None:
        match task:
            case m.AskPruner():
                study = self.study
                if self.opened.settings.compare:
                    study = self.drawing.sampling.study_of_peers(trial.live)
                return answer(lambda: internals.should_prune(study, trial.live))
            case m.ServeRequest(request=request):
                reply = self._requests.serve(trial, task)
                if isinstance(request.message, Enqueue | StopStudy):
                    self._survey()
                return reply
            case m.StoreResult(record=record, carried=carried):
                self._carry(carried)
                self._store(trial, record)
                return RECEIPT
            case m.StoreRecord(record=record, why=why):
                self._store(trial, record)
                if why:
                    self.show(events.AttemptEnded(self._describe(trial), why))
            case m.StorePause(record=record):
                self._store(trial, record)
                self._follow_pause(trial, task)
            case m.FinishTrial():
                self._finish(trial, task)
        return None

    @contextlib.contextmanager
    def _unless_ended_elsewhere(self, trial: OpenTrial) -> Iterator[None]:
        """Another program may end a running trial with `study.tell`."""
        try:
            yield
        except UpdateFinishedTrialError:
            self.rule_out(trial, Verdict(self._describe(trial).outcome))

    # A trial's beginning.

    def _assign(self, task: m.AssignTrial) -> None:
        which, before = task.trial, task.before
        trial = self._unfinished[which] if isinstance(which, int) else self._create(which, task)
        if trial:
            with self._unless_ended_elsewhere(trial):
                # A trial that a kill caught between two of its draws gets the rest now.
                verdict = self.drawing.draw_space(trial, before, self.opened.settings)
                if not (verdict or isinstance(which, int)):
                    reason = self.oom_history.rules_out(trial.so_far, task.room)
                    verdict = Verdict(Outcome.SKIPPED, reason=reason) if reason else None
                if verdict := verdict or self._prepare_folder(trial, task):
                    self.rule_out(trial, verdict)
                else:
                    self._begin_attempt(trial, task)
        if isinstance(which, TrialSpec) and (which.params or which.is_waiting):
            self._survey()

    def _create(self, spec: TrialSpec, task: m.AssignTrial) -> OpenTrial | None:
        """None if another folder has taken the waiting trial."""
        record = task.before
        if not spec.is_waiting:
            trial_id = internals.create_trial(
                self.study, record, spec.params, spec.user_attrs, spec.distributions
            )
        elif (claimed := self._enqueued.claim(record)) is None:
            return None
        else:
            trial_id = claimed
        sampler = RandomSampler((record.seed + trial_id) % 2**32) if spec.at_random else None
        trial = self._take_up(trial_id, record, sampler)
        self.events.append(m.Created(task.launched.token, trial.number, record))
        return trial

    def _prepare_folder(self, trial: OpenTrial, task: m.AssignTrial) -> Verdict | None:
        """Make the folder ready, and work out the derived values, which may look into it."""
        folder, settings, record = trial.folder, self.opened.settings, task.record
        if _starts_over(trial, task.before):
            set_files_aside(folder, record.attempts)
        folder.files.mkdir(parents=True, exist_ok=True)
        if isinstance(task.trial, TrialSpec):
            files.link_or_move(Path(task.launched.log), folder.log)
        own = {"trial_dir": str(folder.files.resolve()), "trial_number": trial.number}
        try:
            values = {**own, "seed": record.seed, **trial.params}
            trial.derived_values = derive(settings.derived, values, self.opened.cwd)
        except Invalid as invalid:
            (_, name), message, _ = invalid.mistakes[0]
            return Verdict(Outcome.ERROR, reason=f"derived.{name}: {message}", cause=str(name))
        try:
            settings.checked_max_step_for(trial.params)
        except Invalid as invalid:
            reason = f"max_step: {invalid.mistakes[0].message}"
            return Verdict(Outcome.ERROR, reason=reason, cause="max_step")
        return None

    def _begin_attempt(self, trial: OpenTrial, task: m.AssignTrial) -> None:
        folder, record, settings = trial.folder, task.record, self.opened.settings
        length = settings.max_step_for(trial.params)
        record = record.but(max_step=record.max_step or length)
        self._store(trial, record)
        stored = self._stored(trial)
        self.mirror.follow(stored)
        seeds = (n for n, v in trial.real_values.items() if type(v) is int and v == record.seed)
        assignment = Assignment(
            number=trial.number,
            trial_id=internals.id_of(trial.live),
            attempt=record.attempts,
            seed=record.seed,
            started=stored.datetime_start.isoformat() if stored.datetime_start else None,
            files=str(folder.files.resolve()),
            checkpoints=str(folder.checkpoints),
            log=str(folder.log),
            params=trial.params | trial.derived_values,
            seed_parameters=tuple(seeds),
            study_name=self.study.study_name,
            directions=self.began.directions,
            confirms=settings.confirm is not None,
            final_step=task.final_step,
            budget_max_step=(length or settings.unit_max_step) if settings.budget else None,
            counts_optimizer_steps=self._counts_optimizer_steps,
            step_limit=storages.step_limit(self.study),
            carried=self.hooks.carried.read() if self.hooks.carried else {},
        )
        self.events.append(trial.drawn_in(task.study))
        self.events.append(
            m.Assigned(task.launched.token, assignment, record, _starts_over(trial, task.before))
        )
        earlier_output = folder.log.stat().st_size if record.attempts > 1 else 0
        self.show(events.AttemptBegan(self._describe(stored), earlier_output))

    def _take_up(
        self, trial_id: int, record: Record, sampler: RandomSampler | None = None
    ) -> OpenTrial:
        live = self.drawing.sampling.take_up(trial_id, sampler)
        folder = self.opened.folder.trial(live.number)
        trial = OpenTrial(live, folder, record.real_values, record.derived_values)
        self._unfinished[trial.number] = trial
        return trial

    # While it runs.

    def _store(self, trial: OpenTrial, record: Record) -> None:
        record = record.but(real_values=trial.real_values, derived_values=trial.derived_values)
        internals.update_record(trial.live, record)
        if self.opened.settings.memory_grows_with:
            self.oom_history.learn(trial.so_far, record)

    def _follow_pause(self, trial: OpenTrial, task: m.StorePause) -> None:
        if task.change == "thawed":
            size = trial.folder.log.stat().st_size if trial.folder.log.exists() else 0
            self.show(events.AttemptBegan(self._describe(trial), size, is_thawed=True))
            return
        self.show(events.MemoryFrozen(trial.number, task.record.frozen_memory))
        if task.change == "gone" and self.hooks.retention:
            self.hooks.retention.trim_paused(trial.folder)

    def rule_out(self, trial: OpenTrial, verdict: Verdict) -> None:
        self.events.append(m.RuledOut(TrialId(self.name, trial.number), verdict))

    def save_reports(self) -> None:
        for number, news in self.mirror.take_unsaved().items():
            if trial := self._unfinished.get(number):
                with self._unless_ended_elsewhere(trial):
                    internals.add_reports_and_attrs(trial.live, news)

    # Its end.

    def _finish(self, trial: OpenTrial, task: m.FinishTrial) -> None:
        self._carry(task.carried)
        try:
            if task.record.attempts > 1 and task.record.outcome is Outcome.COMPLETE:
                drop_replaced_reports(self.study, trial)
            frozen = self._tell(trial, task.record)
        except UpdateFinishedTrialError:
            frozen = self._stored(trial)
            del self._unfinished[trial.number]
            told = f"another program ended trial {trial.number} as {frozen.state.name}"
            self.show(events.Notice(f"{told}, and that stands in place of its own result"))
        self.mirror.update([frozen])
        snapshot = self._describe(frozen)
        self.events.append(m.TrialStored(TrialId(self.name, trial.number), snapshot))
        self.show(events.TrialEnded(snapshot))
        try:
            self._call_back([frozen] * task.record.outcome.is_counted)
        finally:
            if self.hooks.retention:  # Only now, because a callback may want the trial's files.
                self.hooks.retention.rank(snapshot)
        self._survey()

    def _tell(self, trial: OpenTrial, record: Record) -> FrozenTrial:
        self._store(trial, record)
        if record.outcome not in (Outcome.COMPLETE, Outcome.PRUNED):
            # Optuna's states do not tell these outcomes apart, and its dashboard shows only user
            # attributes.
            trial.live.set_user_attr("sweeper_outcome", record.outcome.value)
            trial.live.set_user_attr("sweeper_reason", record.reason)
        frozen = self.drawing.sampling.tell(trial.live, record)
        del self._unfinished[trial.number]
        return frozen

    def withdraw(self, numbers: Collection[int], reason: str) -> bool:
        """Take the values of ended trials back. Returns False if the storage does not allow it."""
        trials = self.study.get_trials(deepcopy=False)
        ended = [t for t in trials if t.number in numbers and t.state.is_finished()]
        ended = [trial for trial in ended if not is_doubted(trial)]
        if ended and not amending.reopen_trials(self.study, list(map(internals.id_of, ended))):
            return False
        for frozen in ended:
            record = record_of(frozen)
            assert record
            trial = self._take_up(internals.id_of(frozen), record, RandomSampler())
            self._tell(trial, record.but(outcome=Outcome.DOUBTED, values=None, reason=reason))
        return True

    def _call_back(self, ended: Sequence[FrozenTrial]) -> None:
        if not (self.hooks.callbacks and ended):
            return
        try:
            for trial in ended:
                for callback in self.hooks.callbacks:
                    callback(self.study, trial)
        except Exception as error:
            raise CallbackError(error) from None
        self._carry({})
        # A callback may add trials.
        self.mirror.update_all(self.study.get_trials(deepcopy=False))

    def _carry(self, values: Mapping[str, Any], *, store: bool = True) -> None:
        """Set the script's `carry_globals` to these values, and store them for a resume."""
        if not (carried := self.hooks.carried):
            return
        carried.write({name: values[name] for name in carried.read().keys() & values.keys()})
        if store and (now := carried.read()) != self._stored_globals:
            internals.set_system_attr(self.study, self._globals_key, now)
            self._stored_globals = now

    # The study as a whole.

    def snapshot(self, state: State) -> StudySnapshot:
        snapshot = self.opened.snapshot(state)
        if self.count_left and snapshot.n_trials is None:
            total = snapshot.spent + len(self._unfinished) + self.count_left()
            return replace(snapshot, n_trials=total)
        return snapshot

    def store_spending(self, spent: Mapping[str, float]) -> None:
        internals.set_system_attr(self.study, spending_key(self._owner), dict(spent))
        self.show(events.BudgetSpent(spent))

    def follow(self, settings: Settings) -> None:
        """Only the search draws, so no other study has a use for changed settings."""
        if self.name == SEARCH:
            before, self.opened.settings = self.opened.settings, settings
            if settings.space != before.space:
                self.drawing.sampling.set_space(settings.space)
            self.show(events.SettingsChanged(self.snapshot("running")))

    def _survey(self) -> list[FrozenTrial]:
        trials = self.study.get_trials(deepcopy=False)
        new = (trial for trial in self._enqueued.survey(trials) if not is_doubted(trial))
        params = [trial.params | internals.fixed_params(trial) for trial in new]
        waiting, is_stopped = len(self._enqueued.waiting), internals.was_stopped(self.study)
        self.events.append(m.Surveyed(self.name, waiting, is_stopped, params))
        return trials

    def _refresh(self) -> None:
        trials = self._survey()
        self.mirror.update_all(trials)
        for trial in self._unfinished.values():
            if (stored := trials[trial.number]).state.is_finished():
                self.rule_out(trial, Verdict(self._describe(stored).outcome))

    def _describe(self, trial: OpenTrial | FrozenTrial) -> TrialSnapshot:
        stored = self._stored(trial) if isinstance(trial, OpenTrial) else trial
        return snapshot_trial(stored, self.opened.folder, self._owner)

    def _stored(self, trial: OpenTrial) -> FrozenTrial:
        return internals.storage_of(self.study).get_trial(internals.id_of(trial.live))

    def _keep_unit_of_steps(self) -> bool:
        """Whether the study began before format 3. That is stored, as records are written anew."""
        if internals.system_attrs(self.study).get(_OPTIMIZER_STEPS_KEY):
            return True
        records = map(record_of, self.study.get_trials(deepcopy=False))
        if is_old := any(record and record.version < 3 for record in records):
            internals.set_system_attr(self.study, _OPTIMIZER_STEPS_KEY, True)
        return is_old

    def _take_up_earlier_trials(self) -> list[FrozenTrial]:
        """Take up the trials that earlier runs left. Returns those that it finishes at once."""
        told, has_budget, continued = [], bool(self.opened.settings.budget), False
        for frozen in self.study.get_trials(deepcopy=False):
            if not (record := record_of(frozen)):
                continue
            self.oom_history.learn(frozen, record)
            if record.owner != self._owner or frozen.state is not TrialState.RUNNING:
                continue
            trial = self._take_up(internals.id_of(frozen), record)
            if record.outcome.has_ended:  # The last run was killed once it had the result.
                frozen = self._tell(trial, record)
                told += [frozen] * record.outcome.is_counted
            elif (recovered := recover(trial, record, has_budget=has_budget)) != record:
                self._store(trial, recovered)
                continued |= record.outcome is Outcome.PAUSED and not has_budget
        if continued:
            self.opened.warnings.append("with no `budget`, every paused trial is now continued")
        return told


def _starts_over(trial: OpenTrial, record: Record) -> bool:
    """A paused trial goes on only from `trial.checkpoint()`. Other files may lack some state."""
    return record.starts_over or (record.was_paused_last and not has_own_checkpoint(trial.folder))
