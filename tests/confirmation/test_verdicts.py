"""The policy and the statistics of confirmation, with no process."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.confirmation import WORLDS, simulate
from sweeper.analysis.paired_statistics import Estimate, compare, estimate
from sweeper.analysis.standings import (
    ConfirmationPlan,
    ConfirmationState,
    Run,
    fresh_seeds,
    most_further_seeds,
)
from sweeper.analysis.verdict import Confirmed
from tests.views.staging import Stage

STEADY = [1.0, 1.2, 0.9, 1.1, 1.0]


def confirm(table, defaults=None, minimize=True):
    """Runs the policy over a table of each candidate's values. Those after five are further."""
    seeds = tuple(range(len(table[1])))
    finalists = tuple(number for number in table if number != defaults)
    plan = ConfirmationPlan(finalists, defaults, seeds[:5], minimize, seeds[5:])
    ended = {}
    while missing := ConfirmationState(plan, ended).missing():
        assert ConfirmationState(plan, ended).result() is None
        ended[missing[0]] = table[missing[0].candidate][missing[0].seed]
    return ConfirmationState(plan, ended).result()


def runs_made(result):
    return {one.number: len(one.values) for one in result.candidates}


def shifted(by, wobble=0.01):
    return [value + by + wobble * (place % 3) for place, value in enumerate(STEADY)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [
        "pure noise",
        "pure noise, no defaults",
        "log-normal noise",
        "the same, and defaults a third as noisy",
    ],
)
def test_noise_is_seldom_called_better_and_the_interval_holds_the_truth(world):
    rates = simulate(WORLDS[world], 1000)
    assert rates.better <= 0.05 and rates.covered >= 0.93


def test_a_gain_of_three_standard_deviations_is_found():
    rates = simulate(WORLDS["one trial gains 3"], 300)
    assert rates.better >= 0.8 and rates.covered >= 0.93


def test_intervals_are_those_of_scipy():
    other = [1.3, 1.25, 1.2, 1.5, 1.1]
    assert estimate(STEADY).interval == pytest.approx(
        stats.ttest_1samp(STEADY, 0).confidence_interval()
    )
    for tail, level in ((0.025, 0.95), (0.01, 0.98)):
        assert compare(STEADY, other, tail).gain.interval == pytest.approx(
            stats.ttest_rel(other, STEADY).confidence_interval(level)
        )


@pytest.mark.parametrize(
    ("minimize", "verdict", "winner"), [(True, "better", 1), (False, "worse", 2)]
)
def test_the_gain_is_positive_where_the_winner_is_better(minimize, verdict, winner):
    result = confirm({1: STEADY, 2: shifted(0.01, 0.03), 0: shifted(0.5)}, 0, minimize)
    assert (result.winner.number, result.against.number) == (winner, 0)
    assert result.comparison.verdict == verdict
    assert (result.comparison.gain.mean > 0) == (verdict == "better")


def test_only_a_finalist_that_is_clearly_behind_and_not_needed_is_dropped():
    table = {1: STEADY, 2: shifted(5), 3: shifted(9), 4: [1.3, 1.1, 1.2, 1.1, 1.2], 0: shifted(20)}
    counts = {one.number: len(one.values) for one in confirm(table, 0).candidates}
    assert counts == {1: 5, 2: 3, 3: 3, 4: 5, 0: 5}
    result = confirm({number: table[number] for number in (1, 2, 3)})
    assert [(one.number, one.dropped) for one in result.candidates] == [
        (1, False),
        (2, False),
        (3, True),
    ]


def test_finalists_far_behind_the_defaults_are_all_dropped_and_called_worse():
    result = confirm({1: shifted(5), 2: shifted(5.001, 0.02), 3: shifted(9), 0: STEADY}, 0)
    assert runs_made(result) == {1: 3, 2: 3, 3: 3, 0: 5}
    assert (result.comparison.verdict, result.to_use.number) == ("worse", 0)


def test_a_finalist_that_fails_is_dropped_while_another_is_stable():
    assert runs_made(confirm({1: STEADY, 2: [None] * 5, 0: shifted(1)}, 0)) == {1: 5, 2: 3, 0: 5}


@pytest.mark.parametrize(
    ("defaults", "runs", "verdict"),
    [
        ([1.3, 1.25, 1.2, 1.5, 1.1, 1.3, 1.3], 7, "better"),
        ([1.3, 1.1, 1.2, 1.0, 1.1, 0.9, 1.1], 7, "unclear"),
        ([*shifted(1), 0, 0], 5, "better"),
    ],
)
def test_the_runs_that_were_saved_go_to_a_close_pair(defaults, runs, verdict):
    result = confirm({1: [*STEADY, 1.0, 1.0], 2: shifted(5), 3: shifted(9), 0: defaults}, 0)
    assert runs_made(result) == {1: runs, 2: 3, 3: 3, 0: runs} and len(result.seeds) == runs
    assert result.comparison.verdict == verdict


def test_a_winner_is_not_trusted_to_be_steadier_than_finalists_that_are_like_it():
    lucky, defaults = [0.1, 0.5, 0.2, 0.0, 0.6], [0.9, 1.0, 1.1, 1.0, 1.0]
    like_it, unlike = [0.2, 3.0, 0.1, 0.9, 0.3], [5.2, 8.0, 5.1, 5.9, 5.3]
    assert compare(lucky, defaults, 0.0125, [like_it]).verdict == "unclear"
    assert compare(lucky, defaults, 0.0125, [unlike]).verdict == "better"


def test_a_leader_that_fails_late_loses_to_the_finalist_that_it_had_put_out():
    result = confirm({1: [*STEADY[:4], None], 2: shifted(5), 0: shifted(9)}, 0)
    assert (result.winner.number, len(result.winner.values)) == (2, 5)
    assert result.candidates[1].values[4] is None and result.candidates[1].estimate is None


@pytest.mark.parametrize(
    ("winner", "defaults", "verdict"),
    [
        (STEADY, [None] * 5, "better"),
        (STEADY, [None, *STEADY[1:]], "unclear"),
        ([None, *STEADY[1:]], shifted(9), "unclear"),
        ([float("inf"), 1e308, None, None, None], STEADY, "worse"),
        ([None] * 5, [None] * 5, "unclear"),
    ],
)
def test_a_failed_run_ranks_last_and_leaves_no_gain_to_state(winner, defaults, verdict):
    comparison = confirm({1: winner, 0: defaults}, 0).comparison
    assert (comparison.verdict, comparison.gain) == (verdict, None)


def test_seeds_that_change_nothing_give_no_certainty():
    result = confirm({1: [0.1] * 5, 2: [0.2] * 5, 3: [0.3] * 5, 0: [9.0] * 5}, 0)
    assert result.may_ignore_seed and result.comparison.verdict == "unclear"
    assert result.comparison.gain.interval is None and result.winner.estimate.interval is None
    assert not any(one.dropped for one in result.candidates)


def test_values_that_tie_on_the_first_seeds_do_not_end_a_confirmation():
    table = {1: [0.9, 0.9, 0.91, 0.89, 0.9], 0: [0.8, 0.8, 0.8, 0.81, 0.79]}
    result = confirm(table, 0, minimize=False)
    assert runs_made(result) == {1: 5, 0: 5} and result.comparison.verdict == "better"


def test_one_finalist_that_follows_the_seed_shows_that_it_is_used():
    assert not confirm({1: [0.1] * 5, 2: STEADY, 0: [9.0] * 5}, 0).may_ignore_seed


def test_gaps_that_are_equal_by_chance_give_no_certainty():
    assert compare([0.07, 0.08], [0.08, 0.09], 0.05 / 3).verdict == "unclear"
    shared = compare(STEADY, shifted(1, wobble=0), 0.05 / 3)
    assert shared.verdict == "better" and 0.01 < shared.gain.margin < 0.1


def test_the_seeds_that_are_said_to_settle_it_mostly_do():
    gains = [1.9, -0.6, 0.2, 1.6, 0.4]
    total = 5 + compare([0] * 5, gains, 0.05 / 3).more_seeds
    rng, mean, spread = random.Random(0), stats.tmean(gains), stats.tstd(gains)
    again = ([rng.gauss(mean, spread) for _ in range(total)] for _ in range(500))
    settled = sum(compare([0] * total, each, 0.05 / 3).verdict == "better" for each in again)
    assert 0.75 < settled / 500 < 0.9
    assert compare([0] * 4, [1, -1, 1, -1], 0.05 / 3).more_seeds is None


@pytest.mark.parametrize(
    ("defaults", "told"),
    [
        (
            [0.17, 0.17, 0.18, 0.16, 0.175],
            "Use trial 1: 0.150 ± 0.009 over 5 seeds, better than your defaults by 0.021"
            " (0.011 to 0.031).",
        ),
        (
            [0.13, 0.11, 0.14, 0.14, 0.125],
            "Keep your defaults: 0.129 ± 0.015 over 5 seeds. The best finalist, trial 1"
            " (0.150 ± 0.009 over 5 seeds), is worse by 0.021 (0.011 to 0.031).",
        ),
        (
            [0.17, 0.14, 0.15, 0.16, 0.16],
            "No clear winner. The best guess is trial 1: 0.150 ± 0.009 over 5 seeds, with a gain"
            " over your defaults of 0.0060 (-0.0093 to 0.0213). About 28 more seeds would"
            " settle it: sweep confirm demo --seeds 33",
        ),
        (
            [0.1699, 0.12, 0.16, 0.15, 0.15],
            "No clear winner, so keep your defaults: 0.150 ± 0.023 over 5 seeds. Trial 1:"
            " 0.150 ± 0.009 over 5 seeds, with a gain over your defaults of 0.000 (-0.019 to",
        ),
        (
            [None] * 5,
            "Use trial 1: 0.150 ± 0.009 over 5 seeds. Your defaults: unstable, failed on 5 of 5"
            " seeds. On seed 0, your defaults ended as crash (log:",
        ),
    ],
)
def test_the_verdict_is_told_in_a_sentence(tmp_path, monkeypatch, defaults, told):
    monkeypatch.chdir(tmp_path)
    stage = Stage(tmp_path, defaults={"x": 0})
    table = {1: [0.15, 0.14, 0.16, 0.15, 0.15], 0: defaults}
    searched = [stage.trial(0, 1, purpose="defaults"), stage.trial(1, 2, params={"x": 1})]
    runs = {
        Run(number, seed): stage.trial(0, outcome="complete" if value else "crash", seed=seed)
        for number, values in table.items()
        for seed, value in enumerate(values)
    }
    plan = ConfirmationPlan((1,), 0, (0, 1, 2, 3, 4), True)
    confirmed = Confirmed(stage.study(*searched), plan, confirm(table, 0), searched, runs)
    assert " ".join(confirmed.sentences()).startswith(told)


def test_more_seeds_extend_the_series_and_avoid_those_of_the_search():
    first = fresh_seeds(7, 5, ())
    assert fresh_seeds(7, 8, ())[:5] == first and len(set(first)) == 5
    assert fresh_seeds(7, 4, {first[0]}) == first[1:]
    assert not set(first) & set(fresh_seeds(8, 5, ()))


@given(st.randoms(use_true_random=False), st.integers(1, 4), st.integers(2, 6), st.booleans())
def test_runs_may_end_in_any_order(rng, finalists, seeds, has_defaults):
    further = range(seeds, seeds + most_further_seeds(finalists + has_defaults, seeds))
    plan = ConfirmationPlan(
        (*range(1, finalists + 1),),
        0 if has_defaults else None,
        (*range(seeds),),
        True,
        (*further,),
    )
    level = {number: rng.choice([0, 0.1, 50, 100]) for number in plan.candidates}
    ended, running = {}, []
    while True:
        missing = ConfirmationState(plan, ended, running).missing()
        running += [run for run in missing if run not in running][: 4 - len(running)]
        if not running:
            break
        run = running.pop(rng.randrange(len(running)))
        ended[run] = None if rng.randrange(12) == 11 else level[run.candidate] + rng.random()
    result = ConfirmationState(plan, ended).result()
    assert len(ended) <= plan.most_runs
    for candidate in result.candidates:
        own = [ended[run] for seed in result.seeds if (run := Run(candidate.number, seed)) in ended]
        assert list(candidate.values) == own
        assert len(own) >= seeds or candidate.dropped
    assert len(result.to_use.values) >= seeds or len(result.seeds) > seeds
    assert sum(len(candidate.values) for candidate in result.candidates) == len(ended)


def test_a_gain_keeps_two_digits_beside_a_wide_interval():
    assert Estimate(253.7, 325.5).with_interval() == "250 (-70 to 580)"
