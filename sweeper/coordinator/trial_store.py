"""Does the scheduler's tasks on the Optuna study: it draws trials, stores them and ends them."""

from __future__ import annotations

import contextlib
import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from sweeper.config.readers import Invalid
from sweeper.config.settings import Settings
from sweeper.config.space import draw_params, read_params
from sweeper.coordinator.grid import grid_of
from sweeper.coordinator.pruning import PruningMirror
from sweeper.coordinator.recovery import recover_attempt
from sweeper.coordinator.retention import FileRetention
from sweeper.coordinator.signal_queue import DrawInterrupted
from sweeper.coordinator.trial_requests import OpenTrial, TrialRequestHandler, answer
from sweeper.coordinator.unused_settings import UnusedSettings
from sweeper.diagnosis import Verdict
from sweeper.errors import ConfigError, StorageError
from sweeper.objective.globals import CarriedGlobals
from sweeper.resources.oom_history import OomHistory
from sweeper.scheduler import messages as m
from sweeper.scheduler.scheduler import DISMISSAL, RECEIPT
from sweeper.study import internals, storages
from sweeper.study.opening import OpenStudy
from sweeper.study.record import Outcome, Record, Rung, is_doubted, real_params, record_of
from sweeper.study.sampling import Sampling
from sweeper.study.snapshot import State, StudySnapshot, TrialSnapshot, snapshot_trial, spending_key
from sweeper.views import events
from sweeper_workers.protocol.messages import Assignment, Enqueue, Reply, StopStudy
from sweeper_workers.system import files

Callback = Callable[[optuna.Study, FrozenTrial], object]

CANCELLED = Verdict(Outcome.CANCELLED, reason="cancelled by the user")

_MOST_POINTS_COUNTED = 256
_REFRESH_INTERVAL = 2.0
"""How often to look for what other folders and programs have done to the study."""


@dataclass(frozen=True)
class Hooks:
    """The code that runs between trials, on the thread that owns the study."""

    callbacks: Sequence[Callback] = ()
    carried: CarriedGlobals | None = None
    planner: Callable[[TrialStore], None] | None = None
    """Called at the start and after each trial's end. It may call `queue_trial`."""
    retention: FileRetention | None = None


def refuse_jobs_with_carried(carried: object, settings: Settings) -> None:
    if carried and settings.n_jobs != 1:
        raise ConfigError("carry_globals: needs `n_jobs` of 1, as each trial sees the one before")


class _CallbackError(Exception):
    """Carries what a user's callback raised, so that it is not taken for an error of ours."""


class TrialStore:
    """The coordinator's side of the study. Only the thread that owns the study calls it."""

    def __init__(
        self,
        opened: OpenStudy,
        settings: Settings,
        show: Callable[[events.Event], None],
        hooks: Hooks,
        *,
        retry_failed: bool = False,
        first: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`first` are parameters to try after the `defaults` and the enqueued ones."""
        self.study = opened.study
        self.settings = settings
        self.show = show
        self.hooks = hooks
        self.oom_history = OomHistory(settings.memory_grows_with)
        self.mirror = PruningMirror(self.study)
        self.unfinished: dict[int, OpenTrial] = {}
        self.latest_source: str | None = None
        self.is_drawing = False
        self.is_halting = False
        """The loop sets this, so that tasks that are already queued draw nothing more."""
        self._opened = opened
        self._requests = TrialRequestHandler(self)
        self.sampling = Sampling(opened, settings.space)
        self._grid = grid_of(settings, self.study)
        self._enqueued = internals.Queue(self.study)
        self._events: list[m.Event] = []
        self._unused = UnusedSettings(settings)
        self._is_lost = False
        self._next_refresh = 0.0
        self._globals_key = f"sweeper:globals:{opened.owner}"
        self._stored_globals: Mapping[str, Any] = {}
        if hooks.carried:
            self._stored_globals = internals.system_attrs(self.study).get(self._globals_key, {})
            self._carry(self._stored_globals, store=False)
        self._defaults_are_due = defaults_are_due(self.study, opened.owner, settings.defaults)
        self._added = dict[str, Mapping[str, Any]](opened.steering.added)
        self._seen_added = set(self._added)
        self._finished_on_resume = self._take_up_earlier_trials()
        snapshot = opened.snapshot("running")
        self.directions = snapshot.directions
        self._on_target = any(map(self._meets_target, snapshot.trials))
        failed = snapshot.retriable if retry_failed else ()
        self._failed = deque(t for t in self.study.get_trials(deepcopy=False) if t.number in failed)
        self._to_enqueue = [*settings.enqueue, *first]
        if not self._defaults_are_due:  # Otherwise they wait, so that `defaults` is trial 0.
            self._enqueue_once(self._to_enqueue)

    # What the coordinator calls. Each returns the events for the scheduler, and raises nothing.

    def begin(self) -> list[m.Event]:
        """Make up for what a kill left undone, and say what there is to draw."""
        with self._guarded():
            if self.hooks.retention:
                self.hooks.retention.begin(self._opened.snapshot("running"))
            self._call_back(self._finished_on_resume)
            self._drop_unfit_added()
            for number in self.unfinished.keys() & self._opened.steering.cancelled:
                self.rule_out(self.unfinished[number], CANCELLED)
            self._refresh()
            self._plan()
        return self._take_events()

    def perform(self, task: m.Task | m.AskPruner) -> list[m.Event]:
        reply = None
        if not self._is_lost:
            with self._guarded():
                self._opened.folder.check_not_lost()
                self._save_reports()
                reply = self._do(task)
        if isinstance(task, m.AskPruner):
            return [*self._take_events(), m.PrunerAnswered(task.request, reply or DISMISSAL)]
        return [*self._take_events(), m.TaskDone(task, reply)]

    def catch_up(self) -> list[m.Event]:
        """Use a moment with no task to store reports, and to see what others have changed."""
        if not self._is_lost:
            with self._guarded():
                self._save_reports()
                if (began := time.monotonic()) >= self._next_refresh:
                    self._refresh()
                    cost = time.monotonic() - began
                    self._next_refresh = began + max(_REFRESH_INTERVAL, 50 * cost)
        return self._take_events()

    def _do(self, task: m.Task | m.AskPruner) -> Reply | None:
        if isinstance(task, m.AssignTrial):
            self._assign(task)
            return None
        if isinstance(task, m.StoreSpending):
            self.store_spending(task.spent)
            return None
        if isinstance(task, m.FollowSteering):
            self._follow(task.steered)
            return None
        assert isinstance(task, m.TrialTask | m.AskPruner)
        if not (trial := self.unfinished.get(task.number)):
            return None
        with self._unless_ended_elsewhere(trial):
            match task:
                case m.AskPruner():
                    return answer(lambda: internals.should_prune(self.study, trial.live))
                case m.ServeRequest(request=request, room=room):
                    reply = self._requests.serve(trial, request.message, room)
                    if isinstance(request.message, Enqueue | StopStudy):
                        self._count_supply()
                    return reply
                case m.StoreResult(record=record, carried=carried):
                    self._carry(carried)
                    internals.update_record(trial.live, record)
                    return RECEIPT
                case m.SuspendTrial(record=record, why=why):
                    self.store(trial, record)
                    self.show(events.AttemptEnded(self.describe(trial), why))
                case m.FinishTrial():
                    self._finish(trial, task)
        return None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turns whatever goes wrong into an event."""
        try:
            yield
        except DrawInterrupted:
            pass
        except BaseException as raised:
            error = raised
            if isinstance(raised, _CallbackError):
                error = raised.args[0]
            elif isinstance(raised, OSError):
                error = self._opened.folder.explain(raised)
            self.is_halting = True
            self._is_lost |= isinstance(error, StorageError)
            self._events.append(m.Failed(error))

    @contextlib.contextmanager
    def _unless_ended_elsewhere(self, trial: OpenTrial) -> Iterator[None]:
        """Another program may end a running trial with `study.tell`."""
        try:
            yield
        except UpdateFinishedTrialError:
            self.rule_out(trial, Verdict(self.describe(trial).outcome))

    def _take_events(self) -> list[m.Event]:
        taken, self._events = self._events, []
        return taken

    # A trial's beginning.

    def queue_trial(
        self,
        earlier: FrozenTrial,
        *,
        seed: int,
        rung: Rung = (),
        user_attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Queue a trial with an earlier one's parameters and this seed, behind all other work."""
        record = Record(owner=self._opened.owner, seed=seed, rung=rung, outcome=Outcome.INTERRUPTED)
        record, fixed = _repeat_of(earlier, record)
        trial_id = internals.create_trial(self.study, record, fixed, user_attrs)
        trial = self._take_up(trial_id, record)
        self._events.append(m.TrialAdded(trial.number, record))

    def _assign(self, task: m.AssignTrial) -> None:
        if self.is_halting:
            return
        trial = self._new_trial(task) if task.number is None else self.unfinished[task.number]
        self._count_supply()
        if not trial:
            return
        with self._unless_ended_elsewhere(trial):
            # A trial that a kill caught between two of its draws gets the rest now.
            if verdict := self._draw_space(trial):
                self.rule_out(trial, verdict)
            elif task.number is None and (
                reason := self.oom_history.rules_out(trial.so_far, task.room)
            ):
                self.rule_out(trial, Verdict(Outcome.SKIPPED, reason=reason))
            else:
                self._begin_attempt(trial, task)

    def _new_trial(self, task: m.AssignTrial) -> OpenTrial | None:
        """None if the study has been stopped, or another folder took the grid's last point."""
        record = Record(owner=self._opened.owner, seed=task.seed, source=task.launched.source)
        trial_id: int | None = None
        if added := self._take_added():
            record = record.but(added=added[0])
            trial_id = internals.create_trial(self.study, record, added[1])
        elif self._failed:
            failed = self._failed.popleft()
            is_defaults = ran_defaults(failed, self.settings.defaults)
            record = record.but(replaces=failed.number, is_defaults=is_defaults)
            record, fixed = _repeat_of(failed, record)
            trial_id = internals.create_trial(self.study, record, fixed)
        elif self._defaults_are_due:
            self._defaults_are_due, record = False, record.but(is_defaults=True)
            trial_id = internals.create_trial(self.study, record, self.settings.defaults)
            self._enqueue_once(self._to_enqueue)
        elif not self._is_stopped and (trial_id := self._enqueued.claim(record)) is None:
            point = self._grid.take() if self._grid else None
            if point or not self._grid:
                trial_id = internals.create_trial(self.study, record, point)
        if trial_id is None:
            return None
        sampler = RandomSampler((task.seed + trial_id) % 2**32) if task.at_random else None
        trial = self._take_up(trial_id, record, sampler)
        self._events.append(m.TrialAdded(trial.number, record, task.launched.token))
        return trial

    def _take_added(self) -> tuple[str, dict[str, Any]] | None:
        """The id of the next `sweep add`, and its parameters as the sampler would draw them."""
        if not (id := next(iter(self._added), None)):
            return None
        return id, read_params(self.settings.space, self._added.pop(id))

    def _drop_unfit_added(self) -> None:
        for id, params in list(self._added.items()):
            try:
                read_params(self.settings.space, params)
            except Invalid:
                del self._added[id]
                told = f"the added trial {_spelled(params)} lies outside `space` now, and waits"
                self.show(events.Notice(f"{told} for a run in which it does not"))

    def _draw_space(self, trial: OpenTrial) -> Verdict | None:
        """Draw the declared parameters. Returns a verdict if an enqueued value is impossible."""
        space, asked = self.settings.space, []
        # A trial that has run keeps its real values, as does one that repeats another.
        kept = trial.params if trial.record.attempts else trial.record.derived

        def draw(name: str) -> Any:
            asked.append(name)
            if name in trial.so_far.params:
                return trial.so_far.params[name]
            return self.suggest(trial, name, space[name].distribution)

        try:
            drawn = draw_params(space, draw)
        except ValueError as error:
            if (name := asked[-1]) not in internals.fixed_params(trial.so_far):
                raise ConfigError(f"space.{name}: Optuna cannot draw it: {error}") from error
            cause = f"enqueued with an impossible `{name}`"
            return Verdict(Outcome.ERROR, reason=f"{cause}: {error}", cause=cause)
        values = kept | {n: space[n].value_of(v) for n, v in drawn.items() if n not in kept}
        stored = trial.so_far.params
        derived = {n: v for n, v in values.items() if n in stored and repr(v) != repr(stored[n])}
        if derived != trial.record.derived:
            self.store(trial, trial.record.but(derived=derived))
        return None

    def suggest(
        self, trial: OpenTrial, name: str, distribution: optuna.distributions.BaseDistribution
    ) -> Any:
        """Draw one parameter. A stop signal may cut this short."""
        try:
            self.is_drawing = True
            return self.sampling.suggest(trial.live, name, distribution)
        finally:
            self.is_drawing = False

    def _begin_attempt(self, trial: OpenTrial, task: m.AssignTrial) -> None:
        folder, launched = trial.folder, task.launched
        if task.number is None:
            folder.files.mkdir(parents=True, exist_ok=True)
            files.link_or_move(Path(launched.log), folder.log)
        record = trial.record.but(
            outcome=Outcome.RUNNING,
            attempts=trial.record.attempts + 1,
            source=launched.source,
            place=launched.allocation.place,
            gpus=launched.allocation.gpus,
            gpu_capacity=launched.allocation.capacity,
        )
        self.store(trial, record)
        stored = self._stored(trial)
        self.mirror.follow(stored)
        assignment = Assignment(
            number=trial.number,
            trial_id=internals.id_of(trial.live),
            attempt=record.attempts,
            seed=record.seed,
            started=stored.datetime_start.isoformat() if stored.datetime_start else None,
            files=str(folder.files.resolve()),
            checkpoints=str(folder.checkpoints),
            log=str(folder.log),
            params=trial.params,
            study_name=self.study.study_name,
            directions=self.directions,
            pauses=bool(self.settings.budget) and not record.is_users_choice,
            confirms=self.settings.confirm is not None,
            step_limit=storages.step_limit(self.study),
            carried=self.hooks.carried.read() if self.hooks.carried else {},
        )
        self._events.append(m.Assigned(launched.token, assignment, stored.last_step))
        earlier_output = folder.log.stat().st_size if record.attempts > 1 else 0
        self.show(events.AttemptBegan(self.describe(stored), earlier_output))

    def _take_up(
        self, trial_id: int, record: Record, sampler: RandomSampler | None = None
    ) -> OpenTrial:
        live = self.sampling.take_up(trial_id, sampler)
        trial = OpenTrial(live, record, self._opened.folder.trial(live.number))
        self.unfinished[trial.number] = trial
        return trial

    # While it runs.

    def store(self, trial: OpenTrial, record: Record) -> None:
        trial.record = record
        internals.update_record(trial.live, record)
        if self.settings.memory_grows_with:
            self.oom_history.learn(trial.so_far, record)
        if record.outcome is Outcome.RUNNING:  # The scheduler itself made the other records.
            self._events.append(m.RecordChanged(trial.number, record))

    def rule_out(self, trial: OpenTrial, verdict: Verdict) -> None:
        self._events.append(m.RuledOut(trial.number, verdict))

    def _save_reports(self) -> None:
        for number, news in self.mirror.take_unsaved().items():
            if trial := self.unfinished.get(number):
                with self._unless_ended_elsewhere(trial):
                    internals.add_reports_and_attrs(trial.live, news)

    # Its end.

    def _finish(self, trial: OpenTrial, task: m.FinishTrial) -> None:
        self._carry(task.carried)
        try:
            self.store(trial, task.record)
            frozen = self._tell(trial)
        except UpdateFinishedTrialError:
            frozen = self._stored(trial)
            told = f"another program ended trial {trial.number} as {frozen.state.name}"
            self.show(events.Notice(f"{told}, and that stands in place of its own result"))
        del self.unfinished[trial.number]
        self.mirror.update([frozen])
        snapshot = self.describe(frozen)
        self._on_target |= self._meets_target(snapshot)
        self.show(events.TrialEnded(snapshot, task.spent))
        for warning in self._unused.warnings(frozen, self.study.pruner):
            self.show(events.Notice(warning))
        try:
            if task.record.outcome.is_counted:
                self._call_back([frozen])
        finally:
            if self.hooks.retention:  # Only now, because a callback may want the trial's files.
                self.hooks.retention.rank(snapshot)
        self._plan()

    def _tell(self, trial: OpenTrial) -> FrozenTrial:
        record, live = trial.record, trial.live
        if record.outcome not in (Outcome.COMPLETE, Outcome.PRUNED):
            # Optuna's states do not tell these outcomes apart, and its dashboard shows only user
            # attributes.
            live.set_user_attr("sweeper_outcome", record.outcome.value)
            live.set_user_attr("sweeper_reason", record.reason)
        return self.sampling.tell(live, record)

    def _call_back(self, ended: Sequence[FrozenTrial]) -> None:
        if not (self.hooks.callbacks and ended):
            return
        try:
            for trial in ended:
                for callback in self.hooks.callbacks:
                    callback(self.study, trial)
        except Exception as error:
            raise _CallbackError(error) from None
        self._carry({})
        # A callback may add trials.
        self.mirror.update_all(self.study.get_trials(deepcopy=False))

    def _plan(self) -> None:
        if self.hooks.planner and not self.is_halting:
            self.hooks.planner(self)
        self._count_supply()

    def _carry(self, values: Mapping[str, Any], *, store: bool = True) -> None:
        """Set the script's `carry_globals` to these values, and store them for a resume."""
        if not (carried := self.hooks.carried):
            return
        carried.write({name: values[name] for name in carried.read().keys() & values.keys()})
        if store and (now := carried.read()) != self._stored_globals:
            internals.set_system_attr(self.study, self._globals_key, now)
            self._stored_globals = now

    def _meets_target(self, trial: TrialSnapshot) -> bool:
        target = self.settings.target
        if target is None or not (trial.values and trial.feasible):
            return False
        value = trial.values[0]
        return value >= target if self.directions[0] == "maximize" else value <= target

    # The study as a whole.

    def snapshot(self, state: State) -> StudySnapshot:
        snapshot = self._opened.snapshot(state)
        if self._grid and snapshot.n_trials is None:
            total = snapshot.spent + len(self.unfinished) + self._grid.count_left()
            return replace(snapshot, n_trials=total)
        return snapshot

    def describe(self, trial: OpenTrial | FrozenTrial) -> TrialSnapshot:
        stored = self._stored(trial) if isinstance(trial, OpenTrial) else trial
        return snapshot_trial(stored, self._opened.folder, self._opened.owner)

    def close(self) -> None:
        """Mark the trials that were waiting to run again as interrupted."""
        for trial in self.unfinished.values():
            if trial.record.outcome is Outcome.RUNNING:
                with self._unless_ended_elsewhere(trial):
                    self.store(trial, trial.record.but(outcome=Outcome.INTERRUPTED))

    def stored_spending(self) -> Mapping[str, float]:
        return dict(internals.system_attrs(self.study).get(spending_key(self._opened.owner), {}))

    def store_spending(self, spent: Mapping[str, float]) -> None:
        internals.set_system_attr(self.study, spending_key(self._opened.owner), dict(spent))
        self.show(events.BudgetSpent(spent))

    def _follow(self, steered: m.Steered) -> None:
        before, settings = self.settings, steered.settings
        self.settings = self._opened.settings = settings
        if settings.space != before.space:
            self.sampling.set_space(settings.space)
            self._grid = grid_of(settings, self.study)
        self._added |= {id: p for id, p in steered.added.items() if id not in self._seen_added}
        self._seen_added.update(steered.added)
        self._drop_unfit_added()
        study = self.snapshot("running")
        self._on_target = any(map(self._meets_target, study.trials))
        self.show(events.SettingsChanged(study))
        self._count_supply()

    def supply(self) -> m.Supply:
        points = self._grid.left(_MOST_POINTS_COUNTED) if self._grid else None
        enqueued, added = 0, len(self._added) + self._defaults_are_due
        if self._grid or self.settings.budget:
            enqueued = len(self.study.get_trials(False, (TrialState.WAITING,)))
        return m.Supply(enqueued, points, len(self._failed), self._is_stopped, added)

    @property
    def _is_stopped(self) -> bool:
        return self._on_target or internals.was_stopped(self.study)

    def _count_supply(self) -> None:
        self._events.append(self.supply())

    def _refresh(self) -> None:
        trials = self.study.get_trials(deepcopy=False)
        self.mirror.update_all(trials)
        for trial in self.unfinished.values():
            if (stored := trials[trial.number]).state.is_finished():
                self.rule_out(trial, Verdict(self.describe(stored).outcome))
        self._count_supply()

    def _stored(self, trial: OpenTrial) -> FrozenTrial:
        return internals.storage_of(self.study).get_trial(internals.id_of(trial.live))

    def _take_up_earlier_trials(self) -> list[FrozenTrial]:
        """Take up the trials that earlier runs left. Returns those that it finishes at once."""
        told = []
        for frozen in self.study.get_trials(deepcopy=False):
            if not (record := record_of(frozen)):
                continue
            self.oom_history.learn(frozen, record)
            if record.owner != self._opened.owner:
                continue
            self.latest_source = record.source or self.latest_source
            if frozen.state is not TrialState.RUNNING:
                continue
            trial = self._take_up(internals.id_of(frozen), record)
            if record.outcome is Outcome.RUNNING and len(self.study.directions) == 1:
                recover_attempt(trial, has_budget=bool(self.settings.budget))
            if record.outcome.has_ended:  # The last run was killed once it had the result.
                frozen = self._tell(self.unfinished.pop(trial.number))
                told += [frozen] * record.outcome.is_counted
            elif record.outcome is not Outcome.PAUSED:
                self.store(trial, trial.record.but(outcome=Outcome.INTERRUPTED))
        return told

    def _enqueue_once(self, wanted: Sequence[Mapping[str, Any]]) -> None:
        if not wanted:
            return
        attrs = (t.system_attrs for t in self.study.get_trials(deepcopy=False) if not is_doubted(t))
        stored = Counter(_spelled(each.get(internals.FIXED_PARAMS)) for each in attrs)
        for params in wanted:
            stored[_spelled(params)] -= 1
            if stored[_spelled(params)] < 0:
                self.study.enqueue_trial(dict(params))


def _spelled(params: object) -> str:
    return json.dumps(params, sort_keys=True, default=repr)


def _repeat_of(earlier: FrozenTrial, record: Record) -> tuple[Record, dict[str, Any]]:
    """The record and the fixed parameters that give a new trial an earlier one's real values."""
    # Only a drawn float can stand for another value once its distribution has changed.
    values = real_params(earlier)
    derived = {name: values[name] for name, v in earlier.params.items() if isinstance(v, float)}
    return record.but(derived=derived), internals.fixed_params(earlier) | earlier.params


def ran_defaults(trial: FrozenTrial, defaults: Mapping[str, Any]) -> bool:
    """Whether the trial was started as `defaults`, when they had these values."""
    record, fixed = record_of(trial), internals.fixed_params(trial)
    has_all = _spelled({name: fixed.get(name) for name in defaults}) == _spelled(defaults)
    return bool(defaults and record and record.is_defaults and has_all)


def defaults_are_due(study: optuna.Study, owner: str, defaults: Mapping[str, Any]) -> bool:
    """Whether they differ from the folder's latest trial of `defaults`, which results go by."""
    for trial in filterfalse(is_doubted, reversed(study.get_trials(deepcopy=False))):
        if (record := record_of(trial)) and record.owner == owner and record.is_defaults:
            return bool(defaults) and not ran_defaults(trial, defaults)
    return bool(defaults)
