"""SIGKILL at seeded random moments. SWEEPER_CHAOS_KILLS says how many."""

import os
import random
import re
import time
from pathlib import Path

import pytest

from sweeper.access.reading import is_running
from sweeper.study.layout import StudyFolder
from tests.pausing import gallery
from tests.project import wait_until
from tests.study.staging import SPACE, wait_for

KILLS = int(os.environ.get("SWEEPER_CHAOS_KILLS", 4))

SOURCE = """
    import fcntl, os, time

    def objective(trial):
        alone = open(trial.dir / "alone", "w")
        fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
        value = trial.params["x"] + trial.suggest_int("k", 0, 9)
        last = trial.last_checkpoint
        first, saved = eval((last / "state").read_text()) if last else (0, value)
        assert saved == value
        for step in range(first, 4):
            time.sleep(0.02)
            trial.report(value, step)
            with trial.checkpoint() as folder:
                (folder / "state").write_text(repr((step + 1, value)))
        # However quick the machine is, the sweep must last until the final kill.
        while trial.number >= int(os.environ["CHAOS_LIMIT"]):
            time.sleep(0.02)
        if trial.number % 7 == 3:
            raise RuntimeError("planned")
        return value
"""


def shown_in(output):
    return {(int(n), outcome) for n, outcome in re.findall(r"trial (\d+) (complete|error)", output)}


def kill_after(sweep, folder, starts, delay, limit):
    """Counting trials' starts spreads the kills alike on any machine. 0 falls into the opening."""

    def is_due():
        started = [int(number) for number in re.findall(r"trial (\d+) started", sweep.output())]
        return is_running(folder) and (len(started) >= starts or limit in started)

    wait_for(sweep, is_due)
    time.sleep(delay)
    assert sweep.poll() is None, sweep.output()
    sweep.kill()
    sweep.wait()


def survives_kills(project, **settings):
    n_trials, chance = 4 * KILLS, random.Random(0)
    project.config(SOURCE, n_trials=n_trials, n_jobs=3, seed=1, space=SPACE, **settings)
    folder, shown, results = StudyFolder(project.path / "sweeps/demo"), set(), {}
    for kill in range(1, KILLS + 1):
        limit = 4 * kill - 1
        sweep = project.start(env=os.environ | {"CHAOS_LIMIT": str(limit)})
        kill_after(sweep, folder, chance.randrange(10), chance.random() * 0.15, limit)
        shown |= shown_in(sweep.output())
        for trial in project.trials() if folder.manifest.exists() else ():
            if trial["values"]:
                assert results.setdefault(trial["number"], trial) == trial

    project.sweep("start", "demo.yaml", env=os.environ | {"CHAOS_LIMIT": str(n_trials)})
    wait_until(lambda: not project.processes())
    trials = project.trials()
    planned = [(n, "error" if n % 7 == 3 else "complete") for n in range(n_trials)]
    assert [(trial["number"], trial["outcome"]) for trial in trials] == planned
    assert shown <= set(planned)
    assert all(trials[number] == trial for number, trial in results.items())
    assert len({trial["params"]["x"] for trial in trials}) == n_trials
    assert not list(Path("sweeps/demo/trials").glob("*.lost*"))
    reruns = sum(trial["attempts"] - 1 for trial in trials)
    assert reruns
    print(f"{KILLS} kills, {n_trials} trials, {reruns} reruns, {len(shown)} results shown")


@pytest.mark.ci
@pytest.mark.timeout(300 + 20 * KILLS)
def test_kills_lose_nothing(project):
    survives_kills(project)


@pytest.mark.slow
@pytest.mark.timeout(300 + 20 * KILLS)
def test_kills_lose_nothing_in_a_database(project, database):
    survives_kills(project, storage=database)


@pytest.mark.slow
@pytest.mark.timeout(300 + 20 * KILLS)
def test_kills_leave_nothing_frozen_and_change_no_value(project):
    gallery.configure(project, "saves all", budget="1000x", max_step=8, n_trials=None, n_jobs=2)
    chance, with_frozen = random.Random(0), 0
    for _ in range(KILLS):
        sweep, pauses = project.start(), chance.randrange(1, 4)
        wait_for(sweep, lambda s=sweep, count=pauses: s.output().count(" paused") >= count)
        time.sleep(chance.random() * 0.3)
        with_frozen += any("frozen_memory" in trial for trial in project.trials())
        sweep.kill()
        sweep.wait()
        wait_until(lambda: not project.processes())
    project.sweep("resume", "sweeps/demo", "--set", f"n_trials={len(project.trials())}")
    complete = [trial for trial in project.trials() if trial["values"]]
    for trial in complete:
        whole = 9 * 0.7**8 + trial["params"]["x"] * (1 - 0.7**8) / 0.3
        assert trial["values"] == [pytest.approx(whole)]
    assert complete and with_frozen
    print(f"{KILLS} kills, {with_frozen} with frozen trials, {len(complete)} results")
