"""Sharing GPUs and setting faulty ones aside: the real scheduler, over simulated GPUs."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.launchers.base import GpuAllocation
from sweeper.resources.gpus import Gpu, placements
from sweeper.scheduler import messages as m
from sweeper.scheduler.policies.gpu_sharing import GpuSharing
from sweeper_workers.protocol import messages as wire
from tests.diagnosis.clues import failed, link
from tests.scheduler.world import World

GIB = 2**30
ECC = "CUDA error: uncorrectable ECC error encountered"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
OOM = "CUDA error: out of memory"


@dataclass
class Running:
    start: m.StartAttempt
    number: int | None = None
    progress: float = 0.0
    held: float = 0.0


class Machine(World):
    """GPUs of 40 GiB. Up to `parallel` trials run on one at full speed, and more share the time.

    `fault(number, gpu, step)` gives an error's text, and `size(number)` a trial's GiB.
    """

    def __init__(self, gpus, trials, *, fault=None, size=None, parallel=8, steps=6, **options):
        self.most_trials = 8 if size else 1
        self.cards = [Gpu(f"GPU-{n}", 40 * GIB, False) for n in range(gpus)]
        self.fault, self.size = fault or (lambda *_: None), size or (lambda _: 1)
        self.parallel, self.steps = parallel, steps
        self.each, self.expects_more = options.get("each", 1), options.get("expects_more", False)
        self.active, self.starts, self.most_together, self.errors = {}, [], 0, []
        jobs = options.get("jobs", gpus * self.most_trials // self.each)
        super().__init__(trials, jobs, budget=options.get("budget"))
        if size:
            self.sharing = GpuSharing(self.gpus)
            self.scheduler.policies.insert(0, self.sharing)

    def fill_slots(self):
        self.tell(m.Tick())
        while len(self.alive) < self.slots and self.scheduler.demand():
            booked = [each.start.allocation.gpus for each in self.active.values()]
            choices = placements(self.cards, booked, self.each / self.most_trials)
            free = [
                replace(GpuAllocation.on(gpus, 1), most_trials=self.most_trials) for gpus in choices
            ]
            token = f"attempt-{len(self.tokens)}"
            if free:
                self.tell(m.SlotFree(token, 0, free, self.expects_more))
            if token not in self.alive:
                return

    def _carry_out(self, action):
        if isinstance(action, m.StartAttempt):
            self.active[action.token] = Running(action)
            self.starts.append(action)
            together = self.on(action.allocation)
            self.most_together = max(self.most_together, len(together))
            # Nothing is overbooked: a newcomer may take no more than the others are known to
            # leave. What a trial holds is known from its first report on.
            reported = sum(each.held for each in together if each.progress >= 1)
            assert (action.gpu_share or 1) * 40 + reported <= 40
        return super()._carry_out(action)

    def on(self, place):
        return [each for each in self.active.values() if each.start.allocation.gpus == place.gpus]

    def run(self):
        self.run_to_the_end(self.advance, limit=5000)
        return Counter(str(record.outcome) for record in self.records.values())

    def advance(self, token):
        run = self.active[token]
        place, step = run.start.allocation, int(run.progress)
        error = next(filter(None, (self.fault(run.number, g, step) for g in place.gpus)), None)
        if not error and run.number is None:
            if assignment := self.begin(token):
                run.number = assignment.number
                return None
            return self.end(token, wire.Result(pruned=True))
        run.held = 0 if error else self.size(run.number)
        total = sum(each.held for each in self.on(place))
        if error or total > 40 or run.held > 40 * (run.start.gpu_share or 1):
            self.errors.append(error or OOM)
            return self.end(token, failed(link("RuntimeError", error or OOM)))
        run.progress += min(1, self.parallel / len(self.on(place))) / 2
        peak = int(run.held * GIB)
        if int(run.progress) > step:
            self.ask(token, wire.Report(value=1.0, step=step, peak_gpu_memory=peak))
        if run.progress >= self.steps:
            self.end(token, wire.Result(values=(1.0,), peak_gpu_memory=peak))
        return None

    def end(self, token, result):
        del self.active[token]
        super().end(token, result)


def on(gpus, text, step=0):
    return lambda number, gpu, at: number is not None and gpu in gpus and at >= step and text


@pytest.mark.parametrize("text", [ECC, ILLEGAL])
@pytest.mark.parametrize(("gpus", "jobs", "bad"), [(2, 2, 1), (3, 1, 1), (6, 6, 2)])
def test_a_gpu_that_faults_follow_is_set_aside_and_costs_no_trial(text, gpus, jobs, bad):
    faulty = {f"GPU-{n}" for n in range(bad)}
    machine = Machine(gpus, 40, jobs=jobs, fault=on(faulty, text))
    assert machine.run() == {"complete": 40}
    assert machine.gpus.set_aside == faulty
    assert sorted(notice[:25] for notice in machine.notices) == [
        f"no longer using GPU {gpu}" for gpu in sorted(faulty)
    ]
    assert len(machine.errors) <= 10 * bad
    assert not any(record.retries for record in machine.records.values())


def test_a_gpu_that_fails_while_the_objective_loads_is_set_aside_too():
    machine = Machine(2, 8, fault=lambda number, gpu, step: gpu == "GPU-0" and ECC)
    assert machine.run() == {"complete": 8}
    assert machine.gpus.set_aside == {"GPU-0"}


def test_the_gpus_of_one_trial_are_judged_together():
    machine = Machine(4, 10, each=2, fault=on({"GPU-1"}, ECC))
    assert machine.run() == {"complete": 10}
    assert machine.gpus.set_aside == {"GPU-0", "GPU-1"}


# A bug that strikes at random can look like a faulty GPU, so this may fail on other seeds.
@settings(max_examples=25)
@given(st.integers(1, 4), st.floats(0, 1), st.booleans(), st.integers(0, 99))
def test_a_bug_in_a_kernel_retires_no_gpu(gpus, rate, follows_parameters, seed):
    draw = random.Random(seed)
    buggy = {number for number in range(30) if draw.random() < rate}

    def fault(number, gpu, step):
        strikes = number in buggy if follows_parameters else draw.random() < rate / 2
        return step == 1 and strikes and ILLEGAL

    machine = Machine(gpus, 30, fault=fault, steps=2)
    outcomes = machine.run()
    assert outcomes.total() == 30 and not machine.notices
    assert max(record.attempts for record in machine.records.values()) <= 2
    assert not follows_parameters or outcomes["device_fault"] == len(buggy)


@pytest.mark.parametrize("step", [1, 2])
def test_a_trial_that_gets_no_further_elsewhere_counts_against_no_gpu(step):
    def fault(number, gpu, at):
        return number is not None and at >= step and (ILLEGAL if gpu == "GPU-0" else "a bug")

    machine = Machine(2, 20, jobs=1, fault=fault)
    assert machine.run() == {"error": 20}
    assert not machine.gpus.set_aside


def test_an_assertion_is_not_tried_elsewhere():
    machine = Machine(2, 4, fault=on({"GPU-0", "GPU-1"}, "device-side assert triggered"))
    assert (machine.run(), len(machine.starts)) == ({"device_fault": 4}, 4)


def test_the_last_gpu_is_kept_with_a_warning():
    machine = Machine(1, 4, fault=on({"GPU-0"}, ECC))
    assert machine.run() == {"device_fault": 4}
    [notice] = machine.notices
    assert "GPU-0 keeps failing" in notice and "has no other" in notice


@pytest.mark.parametrize(("arrives", "outcome"), [(100, "complete"), (10**6, "device_fault")])
def test_trials_wait_a_while_for_a_clusters_next_gpu(arrives, outcome):
    machine = Machine(1, 5, jobs=2, expects_more=True, fault=on({"GPU-0"}, ECC))
    fill = machine.fill_slots

    def fill_slots():
        if machine.now == arrives:
            machine.cards.append(Gpu("GPU-1", 40 * GIB, False))
        fill()

    machine.fill_slots = fill_slots
    assert machine.run() == {outcome: 5}


def test_the_steps_on_a_faulty_gpu_are_not_taken_from_the_budget():
    machine = Machine(2, 4, budget=(100, "trainings", 5), fault=on({"GPU-0"}, ECC, step=3))
    assert machine.run() == {"complete": 4} and machine.errors
    assert machine.search.costs.spent == 4
    history = [attempt for record in machine.records.values() for attempt in record.history]
    assert sum(attempt.is_free for attempt in history) == len(machine.errors)


@pytest.mark.parametrize("steps", [1, 40])
@pytest.mark.parametrize("parallel", [1, 3])
def test_trials_are_added_until_the_gpu_gets_no_faster(parallel, steps):
    machine = Machine(1, 8 if steps > 1 else 40, size=lambda _: 2, parallel=parallel, steps=steps)
    assert set(machine.run()) == {"complete"}
    limit = machine.sharing.limit
    # Short trials spend a third of their time loading, which more of them can do at once.
    assert parallel <= limit <= (parallel if steps > 1 else 2 * parallel)
    assert machine.most_together == limit + 1
    assert "trying 2 trials a GPU: a trial takes up to 2" in machine.notices[0]
    assert f"{limit} trial" in machine.notices[-1]


def test_trials_are_added_only_while_their_peaks_leave_room():
    machine = Machine(2, 12, size=lambda _: 11, steps=20)
    assert (machine.run(), machine.most_together, machine.errors) == ({"complete": 12}, 3, [])
    assert "keeping 3 trials a GPU: a trial takes up to 11" in machine.notices[-1]


def test_a_trial_that_needs_more_than_its_neighbours_leave_runs_again_alone():
    machine = Machine(1, 12, size=lambda number: 38 if number == 5 else 4, steps=12)
    assert (machine.run(), machine.errors) == ({"complete": 12}, [OOM])
    record = machine.records[5]
    assert (record.attempts, record.misfits, record.retries) == (2, (), 0)
    again = next(start for start in machine.starts if start.trial and start.trial.number == 5)
    # It did not wait until all the other trials had run.
    assert again.gpu_share is None and again is not machine.starts[-1]


@settings(max_examples=25)
@given(
    st.integers(1, 3),
    st.integers(1, 6),
    st.lists(st.sampled_from([1, 1, 2, 2, 5, 9, 18, 30, 39, 45]), min_size=15, max_size=25),
)
def test_sharing_overbooks_no_gpu_starves_no_trial_and_blames_no_neighbour(gpus, parallel, sizes):
    machine = Machine(gpus, len(sizes), size=sizes.__getitem__, parallel=parallel)
    machine.run()
    for number, size in enumerate(sizes):
        record = machine.records[number]
        assert record.outcome == ("gpu_oom" if size > 40 else "complete")
        assert record.attempts <= 2 and len(record.misfits) == (size > 40)
