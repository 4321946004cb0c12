import itertools
import math
import signal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sweeper.diagnosis import Verdict
from sweeper.errors import ConfigError, Doubt
from sweeper.launchers.base import Lost
from sweeper.scheduler import messages as m
from sweeper.scheduler.run_state import DISMISSAL, RECEIPT
from sweeper.scheduler.specs import SEARCH, TrialId
from sweeper.study.record import Outcome
from sweeper_workers.protocol import messages as wire
from sweeper_workers.protocol.job import Limits
from sweeper_workers.protocol.orders import Ended
from tests.scheduler.world import Stored, World

LIMITS = Limits(timeout=1, stall=1, memory=10**9)


def raised(kind, rank=0):
    chain = (wire.Raised(types=(kind, "Exception"), message="it failed"),)
    return wire.Result(rank=rank, failure=wire.Failure(chain=chain, traceback=kind))


def new_world(n_trials=5, slots=1, stored=None, **options):
    world = World(n_trials, slots, stored, limits=LIMITS, **options)
    world.fill_slots()
    return world


REQUESTS = st.sampled_from(
    [
        *[wire.Ready()] * 10,
        wire.Report(step=0, value=1.0),
        wire.Report(step=1, value=math.nan),
        wire.Report(step=2, value=2.0),
        wire.Log(step=None, metrics={"a": 1.0}),
        *(wire.ShouldPrune(rank=rank) for rank in (None, 0, 1)),
        wire.Suggest(name="x", distribution=""),
        wire.Checkpointed(),
        wire.Result(values=(1.0,)),
        wire.Result(values=(1.0, 2.0)),
        wire.Result(rank=1),
        wire.Result(values=(math.inf,)),
        wire.Result(values=(1.0,), signals=(signal.SIGTERM,)),
        wire.Result(pruned=True),
        raised("ValueError"),
        raised("ValueError", rank=1),
        raised("MemoryError"),
    ]
)
ENDINGS = st.fixed_dictionaries(
    {
        "statuses": st.sampled_from([(0,), (1,), (-9,), (-11,), (-15,)]),
        "stop": st.sampled_from([None, None, None, "timeout", "stall", "memory", "stale"]),
    }
)
MISHAPS = st.sampled_from(["lost", "preempted", "wait", "wait", "ruled out", "signal"])
# The number picks an attempt, which may have ended long ago.
STEPS = st.tuples(
    st.integers(0, 3),
    st.one_of(REQUESTS, REQUESTS, REQUESTS, st.just("work"), st.just("work"), ENDINGS, MISHAPS),
    st.booleans(),
)


def play(world, back, step, then_work):
    token = world.tokens[max(0, len(world.tokens) - 1 - back)] if world.tokens else ""
    if isinstance(step, wire.Request):
        asked = world.ask(token, step)
        if token not in (*world.alive, *world.frozen, *world.leaving):
            assert world.replies[asked] == DISMISSAL
        elif isinstance(step, wire.Measure) and token not in world.frozen:
            assert asked in world.replies, "a report waits for nothing"
    elif isinstance(step, dict):
        world.exit(Ended(token=token, **step))
    elif step in ("lost", "preempted"):
        world.exit(Lost(token, "gone", routine=step == "preempted"))
    elif step == "ruled out":
        world.tell(m.RuledOut(TrialId(SEARCH, back), Verdict(Outcome.PRUNED)))
    elif step == "signal":
        world.tell(m.Signalled(signal.SIGINT))
    world.now += 5 * (step == "wait")
    if world.tasks and (then_work or step == "work"):
        world.work()
    world.fill_slots()


@settings(max_examples=200)
@given(
    scripts=st.lists(st.lists(STEPS, min_size=10, max_size=70), min_size=1, max_size=2),
    slots=st.integers(1, 3),
    retries=st.integers(0, 1),
    ranks=st.integers(1, 2),
    killed=st.booleans(),
)
def test_each_trial_ends_and_each_request_is_answered_once(scripts, slots, retries, ranks, killed):
    stored = Stored()
    records = stored.records
    for script in [*scripts, []]:
        world = new_world(5, slots, stored, retries=retries, ranks=ranks)
        for step in script:
            play(world, *step)
        if not (killed and script):
            world.run_to_the_end()
            error = world.scheduler.shutdown.error
            assert not error or "objective cannot" in str(error) or "no trial process" in str(error)
        numbers = {}
        for request in world.requests:
            if isinstance(reply := world.replies.get(request.sender), wire.Assignment):
                assert numbers.setdefault(request.token, reply.number) == reply.number
    assert [record.outcome.has_ended for record in records.values()] == [True] * 5
    assert all(bool(r.values) == (r.outcome is Outcome.COMPLETE) for r in records.values())
    assert stored.spent == 5 and not world.limits.has_room(0)


WAYS_TO_END = st.tuples(
    st.booleans(),
    st.sampled_from([None, raised("ValueError"), raised("MemoryError")]),
    st.booleans(),
    ENDINGS | st.sampled_from(["lost", "preempted", "outlasted"]),
)


@settings(max_examples=60)
@given(st.lists(WAYS_TO_END, min_size=1, max_size=4), st.integers(1, 2), st.integers(0, 2))
@example([(True, None, True, {"stop": "stale"})], 1, 0)
@example([(True, None, True, "outlasted")], 1, 0)
def test_nothing_is_run_again_for_ever(pattern, slots, retries):
    world = new_world(2, slots, retries=retries)

    def misbehave(token):
        loads, result, checkpoints, ending = pattern[world.tokens.index(token) % len(pattern)]
        # Pre-emptions that come before any trial is at work are waited out, like the queue.
        loads |= ending == "preempted"
        if loads and world.begin(token) and checkpoints:
            world.ask(token, wire.Checkpointed())
        if result:
            world.ask(token, result)
        if isinstance(ending, dict):
            world.exit(Ended(token=token, **ending))
        else:
            is_routine, is_outlasted = ending != "lost", ending == "outlasted"
            world.exit(Lost(token, "gone", routine=is_routine, outlasted=is_outlasted))

    world.run_to_the_end(misbehave)
    assert world.scheduler.shutdown.error or sum(world.finished.values()) == 2


@given(st.integers(1, 6), st.randoms())
def test_every_rank_gets_the_answers_of_rank_0_whoever_asks_first(questions, random):
    world = new_world(ranks=3)
    world.begin(token := world.tokens[0])
    turns, asked = [0, 1, 2] * questions, {0: [], 1: [], 2: []}
    random.shuffle(turns)
    for rank in turns:
        asked[rank].append(world.ask(token, wire.ShouldPrune(rank=rank)))
    answers = [[world.replies[place].value for place in asked[rank]] for rank in asked]
    assert answers == [[False, False, True, False, False, True][:questions]] * 3


def test_a_result_is_stored_before_it_is_acknowledged():
    world = new_world()
    world.begin(token := world.tokens[0])
    asked = world.ask(token, wire.Result(values=(0.25,)))
    assert asked not in world.replies
    world.work()
    assert (world.replies[asked], world.records[0].values) == (RECEIPT, (0.25,))


@pytest.mark.parametrize(("rank", "outcome"), [(0, Outcome.COMPLETE), (1, Outcome.INTERRUPTED)])
def test_a_signal_stops_a_trial_of_which_one_rank_has_returned(rank, outcome):
    world = new_world(ranks=2)
    world.begin(token := world.tokens[0])
    world.ask(token, wire.Result(rank=rank, values=None if rank else (1.0,)))
    world.tell(m.Signalled(signal.SIGTERM))
    assert world.stopped == {token}
    world.exit(Ended(token=token, statuses=(0, -15), stop="order"))
    world.run_to_the_end()
    assert world.records[0].outcome is outcome


@pytest.mark.parametrize("first", [Doubt("first", [(SEARCH, 0)]), ConfigError("first")])
def test_a_doubt_that_comes_while_the_sweep_is_stopping_still_takes_its_values_back(first):
    world, earlier = new_world(), getattr(first, "trials", set())
    world.tell(m.Failed(first), m.Failed(Doubt("second", [(SEARCH, 1)])))
    assert world.scheduler.shutdown.error.trials == {*earlier, (SEARCH, 1)}


def test_an_objective_that_stays_broken_ends_the_sweep_after_some_minutes():
    world = new_world()
    world.succeed(world.tokens[0])

    def fail_to_load(token):
        world.ask(token, raised("SyntaxError"))
        world.exit(Ended(token=token, statuses=(1,)))

    world.run_to_the_end(fail_to_load)
    assert 300 <= world.now < 330
    assert "cannot be loaded" in str(world.scheduler.shutdown.error)
    assert (len(world.notices), world.stored.spent) == (1, 1)


@pytest.mark.ci
@settings(max_examples=100)
@given(
    script=st.lists(STEPS, max_size=60),
    slots=st.integers(1, 3),
    total=st.integers(2, 5),
    saves=st.booleans(),
    most_frozen=st.sampled_from([1000, 1, 0]),
    values=st.lists(st.floats(0, 1), min_size=1, max_size=20).map(itertools.cycle),
)
def test_a_budget_ends_with_nothing_frozen(script, slots, total, saves, most_frozen, values):
    world = new_world(None, slots, budget=(total, "trainings", 8))
    world.most_frozen = most_frozen
    for step in script:
        play(world, *step)
    reached, thawed = {}, set()

    def train(token):
        if assignment := world.begin(token):
            number, result = assignment.number, wire.Result(values=(1.0,))
            for step in range(reached.get(number, 0) * (saves or token in thawed) + 1, 9):
                reached[number] = step
                world.ask(token, wire.Report(step=step, value=next(values)))
                if (stops := world.should_prune(token)) is None:
                    thawed.add(token)
                    return
                if stops:
                    result = wire.Result(pruned=True)
                    break
            world.ask(token, result)
        world.exit(Ended(token=token, statuses=(0,)))

    world.run_to_the_end(train)
    assert not (world.alive or world.frozen or world.leaving)
    assert all(record.frozen_memory is None for record in world.records.values())
    if not world.scheduler.shutdown.is_draining:
        assert all(r.outcome.has_ended or r.outcome == "paused" for r in world.records.values())
    if not script:
        assert world.search.costs.spent <= total
        assert any(record.outcome is Outcome.COMPLETE for record in world.records.values())
