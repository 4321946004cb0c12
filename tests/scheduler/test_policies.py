from hypothesis import given
from hypothesis import strategies as st
from sweeper.scheduler.budget import Budget

from sweeper.diagnosis import Verdict
from sweeper.resources.oom_history import MemoryLimits
from sweeper.scheduler.policies.retries import AttemptProgress, Cut, Finish, next_step
from sweeper.study.record import Ladder, Outcome, Record

ENDED = [outcome for outcome in Outcome if outcome.has_ended]
RUNG = (
    Ladder(name="checkpointing", kind="fallback", options=(False, True)),
    Ladder(name="micro_batch", kind="micro_batch", options=(4, 2, 1)),
)
ROOM = MemoryLimits(gpu=None, host=None)
ENDINGS = st.one_of(
    st.just(Cut.LOST), st.builds(Verdict, st.sampled_from(ENDED), crowded=st.booleans())
)
PROGRESS = st.builds(AttemptProgress, st.just(ROOM), st.none() | st.integers(0, 5), st.booleans())


@given(st.lists(st.tuples(ENDINGS, PROGRESS), min_size=1), st.integers(0, 3))
def test_no_trial_is_run_again_for_ever(pattern, retries):
    record = Record(owner="me", seed=0, rung=RUNG)
    for ending, progress in (pattern * 40)[:40]:
        step = next_step(record, ending, progress, retries)
        record = step.record
        if isinstance(step, Finish):
            break
    assert record.outcome.has_ended
    assert record.retries <= retries


def test_out_of_memory_goes_down_the_ladders_in_order():
    record, rungs = Record(owner="me", seed=0, rung=RUNG), []
    while not record.outcome.has_ended:
        rungs.append(tuple(ladder.value for ladder in record.rung))
        record = next_step(record, Verdict(Outcome.GPU_OOM), AttemptProgress(ROOM), 0).record
    assert rungs == [(False, 4), (True, 4), (True, 2), (True, 1)]
    assert len(record.misfits) == 4


def test_a_neighbours_greed_teaches_nothing_about_what_fits():
    verdict = Verdict(Outcome.GPU_OOM, crowded=True)
    assert not next_step(
        Record(owner="me", seed=0), verdict, AttemptProgress(ROOM), 0
    ).record.misfits


@given(st.lists(st.sampled_from(ENDED)), st.integers(0, 3))
def test_a_sweep_gives_up_exactly_when_the_settings_say(outcomes, limit):
    budget = Budget(max_failures=limit)
    for outcome in outcomes:
        budget.count(outcome)
    trained = [outcome for outcome in outcomes if outcome is not Outcome.SKIPPED]
    in_a_row = len(trained) >= limit and all(outcome.is_fault for outcome in trained[-limit:])
    hopeless = Outcome.COMPLETE not in trained and sum(o.is_failure for o in trained) >= 4 * limit
    assert budget.spent == len(trained)
    assert bool(budget.why_give_up()) == bool(limit and (in_a_row or hopeless))
