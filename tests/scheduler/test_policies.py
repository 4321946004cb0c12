from hypothesis import given
from hypothesis import strategies as st

from sweeper.diagnosis import Verdict
from sweeper.scheduler import messages as m
from sweeper.scheduler import policy as p
from sweeper.scheduler.ledger import Progress
from sweeper.scheduler.policies.limits import SearchLimits
from sweeper.scheduler.policies.retries import Retries
from sweeper.scheduler.specs import SEARCH, TrialId, TrialSpec
from sweeper.scheduler.states import Attempt, Cut, ScheduledTrial, with_verdict
from sweeper.study.record import Ladder, Outcome, Record
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.orders import Ended
from tests.scheduler.world import settings_with

ENDED = [outcome for outcome in Outcome if outcome.has_ended]
RUNG = (
    Ladder(name="checkpointing", kind="fallback", options=(False, True)),
    Ladder(name="micro_batch", kind="micro_batch", options=(4, 2, 1)),
)
ENDINGS = st.one_of(
    st.just(Cut.LOST), st.builds(Verdict, st.sampled_from(ENDED), crowded=st.booleans())
)
PROGRESS = st.tuples(st.none() | st.integers(0, 5), st.booleans())


def record_after(record, ending, last_step=None, checkpointed=False, *, retries=0):
    attempt = Attempt(m.Launched("token"), 0, 0.0, Limits(), SEARCH, checkpointed=checkpointed)
    attempt.trial = ScheduledTrial(TrialId(SEARCH, 0), record)
    attempt.progress = Progress(last_step=last_step)
    end = p.AttemptEnd(attempt, ending, Ended(token="token"), record)
    step = Retries(retries).review(end, p.Sweep()) or with_verdict(record, ending)
    return step.record if isinstance(step, p.Rerun) else step


@given(st.lists(st.tuples(ENDINGS, PROGRESS), min_size=1), st.integers(0, 3))
def test_no_trial_is_run_again_for_ever(pattern, retries):
    record = Record(owner="me", seed=0, rung=RUNG)
    for ending, progress in (pattern * 40)[:40]:
        record = record_after(record, ending, *progress, retries=retries)
        if record.outcome.has_ended:
            break
    assert record.outcome.has_ended
    assert record.retries <= retries


def test_out_of_memory_goes_down_the_ladders_in_order():
    record, rungs = Record(owner="me", seed=0, rung=RUNG), []
    while not record.outcome.has_ended:
        rungs.append(tuple(ladder.value for ladder in record.rung))
        record = record_after(record, Verdict(Outcome.GPU_OOM))
    assert rungs == [(False, 4), (True, 4), (True, 2), (True, 1)]
    assert len(record.misfits) == 4


def test_a_neighbours_greed_teaches_nothing_about_what_fits():
    verdict = Verdict(Outcome.GPU_OOM, crowded=True)
    assert not record_after(Record(owner="me", seed=0), verdict).misfits


@given(st.lists(st.sampled_from(ENDED)), st.integers(0, 3))
def test_a_sweep_gives_up_exactly_when_the_settings_say(outcomes, limit):
    limits, orders = SearchLimits(settings_with(1000, limit), [], 0.0), []
    for number, outcome in enumerate(outcomes):
        trial = ScheduledTrial(TrialId(SEARCH, number), Record(owner="me", seed=0, outcome=outcome))
        for news in p.TrialCreated(trial, TrialSpec("sampled")), p.TrialChanged(trial):
            orders = list(limits.hear(news, p.Sweep()))
    trained = [each for each in outcomes if each not in (Outcome.SKIPPED, Outcome.DOUBTED)]
    in_a_row = len(trained) >= limit and all(outcome.is_fault for outcome in trained[-limit:])
    hopeless = Outcome.COMPLETE not in trained and sum(o.is_failure for o in trained) >= 4 * limit
    assert limits.has_room(999 - len(trained)) and not limits.has_room(1000 - len(trained))
    assert bool(orders) == bool(limit and (in_a_row or hopeless))
