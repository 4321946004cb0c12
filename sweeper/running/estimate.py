"""What a whole sweep will cost, going by the one trial of `sweep try`."""

from __future__ import annotations

import math
from contextlib import closing, suppress

from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.algorithms import Choice
from sweeper.config.settings import Settings
from sweeper.coordinator.coordinator import count_slots
from sweeper.errors import ConfigError
from sweeper.formatting import counted, show_duration
from sweeper.running.assembly import make_launcher
from sweeper.running.program import Program
from sweeper.scheduler.messages import Exited
from sweeper.scheduler.policies.grid import GridPoints
from sweeper.scheduler.policy import News, Policy, Sweep
from sweeper_workers.protocol.orders import Ended
from sweeper_workers.system import CAN_FORK


class ImportTime(Policy):
    """Hears how long the trial imported libraries, which the trials of a sweep inherit."""

    seconds = 0.0

    def hear(self, news: News, sweep: Sweep) -> tuple[()]:
        if isinstance(news, Exited) and isinstance(news.how, Ended):
            self.seconds += news.how.import_seconds
        return ()


def describe_cost(program: Program, tried: TrialSnapshot, imports: ImportTime) -> list[str]:
    if not (tried.values and tried.seconds):
        return []
    settings = program.settings
    inherits = CAN_FORK and settings.start_method != "spawn" and settings.preload != "none"
    once = min(imports.seconds, 0.99 * tried.seconds) if inherits else 0.0
    training = (tried.seconds - once) / _units_per_trial(settings, tried)
    return cost_lines(settings, training, _slots(program), start_up=once)


def cost_lines(
    settings: Settings, training: float, slots: int | None, start_up: float = 0.0
) -> list[str]:
    """`training` is the seconds of one. `slots` is None if a cluster decides how many there are."""
    at_once = slots or 1
    runs = _confirmation_runs(settings)
    confirming = math.ceil(runs / at_once) * training
    what, searching = _search(settings, training, at_once)
    budget = settings.budget
    limit = budget.total if budget and budget.unit == "seconds" else math.inf
    # The confirmation gets up to half of a budget of time, and whatever the search leaves.
    if (for_search := limit - min(confirming, limit / 2)) < searching:
        searching = for_search
        what = f"about {counted(int(searching * at_once / training), 'training')}"
    if settings.timeout and settings.timeout < searching:
        searching = math.ceil(settings.timeout / training) * training  # Running trials finish.
        what = f"about {counted(round(searching / training) * at_once, 'training')} until `timeout`"
    takes_budget = searching + confirming >= limit - 1e-6 and math.isfinite(limit)
    if takes_budget:
        rounds = int(max(limit - searching + 1e-6, 0) / training)
        runs, confirming = min(runs, rounds * at_once), min(confirming, rounds * training)
    how = f"{at_once} at a time" if slots else "one at a time (the cluster may run more at once)"
    lines = [f"If a training takes {_time(training)}, as this trial suggests, and they run {how}:"]
    if math.isinf(searching):
        rate = 3600 * at_once / training
        shown = f"{rate:.3g}" if rate < 100 else int(rate)
        lines.append(f"  search        no limit, {shown} trainings an hour")
    else:
        lines.append(f"  search        {what}, {_time(searching)}")
    if runs:
        lines.append(f"  confirmation  up to {counted(runs, 'training')}, {_time(confirming)}")
    if math.isinf(searching):
        return [*lines, "The whole sweep runs until you stop it; `n_trials` or `budget` ends it."]
    if takes_budget:
        whole = f"The whole sweep takes its `budget` of {_time(limit)}"
        if searching < training or runs < _fewest_confirmation_runs(settings):
            what = "both" if settings.confirm else "a training"
            return [*lines, f"{whole}, which is too short for {what}."]
        return [*lines, f"{whole}{', confirmation included' if runs else ''}."]
    whole = f"The whole sweep takes about {_time(start_up + searching + confirming)}"
    may_prune = not settings.budget and settings.pruner != Choice("none")
    less = ", or less where trials stop early" if may_prune or settings.target is not None else ""
    return [*lines, f"{whole}{', confirmation included' if runs else ''}{less}."]


def _search(settings: Settings, training: float, slots: int) -> tuple[str, float]:
    """What the search runs if no time limits it, and for how many seconds."""
    count: float = settings.n_trials or math.inf
    what = f"{count} trial{'s' * (count != 1)}"
    if settings.is_grid and (points := _grid_trials(settings)) <= count:
        count, what = points, f"a grid of {counted(points, 'trial')}"
    if (budget := settings.budget) and budget.unit == "trainings" and budget.total < count:
        # Trials are paused so that all slots stay in use, but one of them has to run to its end.
        return f"{budget.to_plain()} of training", max(budget.total / slots, 1) * training
    return what, count if math.isinf(count) else math.ceil(count / slots) * training


def _grid_trials(settings: Settings) -> int:
    """The points that `require` allows, and those of `enqueue` and `defaults` beside them."""
    listed = [*settings.enqueue, *([settings.defaults] if settings.defaults else [])]
    return GridPoints(settings, None, listed).count_left() + len(listed)


def _confirmation_runs(settings: Settings) -> int:
    if not settings.confirm:
        return 0
    if settings.compare:
        return len(settings.compared_values) * settings.confirm.seeds
    finalists = min(settings.confirm.top, settings.n_trials or settings.confirm.top)
    return (finalists + bool(settings.defaults)) * settings.confirm.seeds


def _fewest_confirmation_runs(settings: Settings) -> int:
    """Short of time, it shrinks to two seeds, and to one finalist unless values are compared."""
    candidates = len(settings.compared_values) or 1 + bool(settings.defaults)
    return 2 * candidates if settings.confirm else 0


def _units_per_trial(settings: Settings, tried: TrialSnapshot) -> float:
    """`10x` counts in trainings of `max_step`, and this trial may have had another length."""
    unit, own = settings.unit_max_step, tried.record.max_step
    if unit and own:
        return own / unit
    last = tried.last_step  # Steps may be counted from 0 or from 1.
    return last / unit if settings.budget and unit and last and abs(unit - last) > 1 else 1


def _slots(program: Program) -> int | None:
    settings = program.settings
    if not settings.ray and settings.slurm is None:
        # The config may be meant for a larger machine than the one that it is tried on.
        with suppress(ConfigError), closing(make_launcher(program)) as launcher:
            return count_slots(launcher, settings)
    return None if settings.n_jobs == "auto" else settings.n_jobs


def _time(seconds: float) -> str:
    return f"{seconds:.2g}s" if seconds < 10 else show_duration(round(seconds))
