import time

import pytest

from sweeper.study.metrics import Measurement
from sweeper.views.events import AttemptBegan, Measured, MemoryUsed, ParamsDrawn, TrialEnded
from sweeper.views.live_display import DisplayState, draw


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    now = float(round(time.time()))
    monkeypatch.setattr(time, "time", lambda: now)


def picture(state, width=79, height=16, later=0):
    return [line.plain for line in draw(state, time.time() + later, width, height)]


def run(state, stage, number, curve=(3.0, 2.0, 1.0), metric="value", params=None):
    state.apply(AttemptBegan(stage.trial(number, gpus=("1",))))
    state.apply(ParamsDrawn(number, params or {"lr": 0.01}))
    state.apply(MemoryUsed(number, 300 * 2**20))
    for step, value in enumerate(curve):
        state.apply(Measured(number, Measurement(1, step, 0, {metric: value}, gpu_memory=2**31)))


def test_a_row_shows_all_that_is_known_of_a_running_trial(stage):
    state = DisplayState(stage.study())
    run(state, stage, 7)
    row = picture(state, later=15)[-1]
    assert " ".join(row.split()) == "7 15s 2 1 █▅▁ 300MiB 1 2.0GiB 15s lr=0.01"


def test_a_trial_that_only_logs_shows_its_metric_by_name(stage):
    state = DisplayState(stage.study())
    run(state, stage, 0, metric="loss")
    assert "loss" in picture(state)[-1]


def test_the_columns_stay_in_place_from_one_trial_to_the_next(stage):
    state = DisplayState(stage.study())
    run(state, stage, 0)
    heading = picture(state)[-2]
    state.apply(TrialEnded(stage.trial(0, 1.0)))
    run(state, stage, 1, curve=())
    assert picture(state)[-2].split("gpu")[0] == heading.split("gpu")[0]


def test_output_breaks_a_trials_silence(stage):
    state = DisplayState(stage.study())
    row = state.add_row(stage.trial(0), began=time.time() - 100)
    assert "silent" in picture(state)[-2]
    stage.write_log(0, b"alive\n")
    row.notice_output()
    assert "silent" not in picture(state)[-2]


def test_time_left_allows_for_parallel_trials(stage):
    state = DisplayState(stage.study(stage.trial(0, 1.0)))
    state.apply(TrialEnded(stage.trial(1, 0.5, params={"lr": 0.1})))
    run(state, stage, 2)
    run(state, stage, 3)
    progress, tally, best = picture(state, later=4.5)[:3]
    assert progress.endswith("2/20 trials, about 1m25s left")
    assert (tally, best) == ("2 complete", "best 0.5 in trial 1  lr=0.1")


def test_a_timeout_sets_the_time_left_when_it_comes_first(stage):
    stage.settings["timeout"] = 60
    state = DisplayState(stage.study(stage.trial(0, 1.0)), began=time.time() - 0.5)
    assert picture(state)[0].endswith("about 59s left")


@pytest.mark.parametrize("width", [3, 20, 79, 159])
@pytest.mark.parametrize("height", [1, 5, 16])
def test_many_wide_trials_fit_any_terminal(stage, width, height):
    state = DisplayState(stage.study(stage.trial(0, 1.0, params={"名前": "値" * 200})), time.time())
    for number in range(1, 33):
        run(state, stage, number, params={f"名前 {n}": "値\n" * 9 for n in range(20)})
    lines = draw(state, time.time(), width, height)
    assert len(lines) <= height
    assert all(line.cell_len <= width and "\n" not in line.plain for line in lines)


def test_a_silent_trial_is_listed_when_others_are_left_out(stage):
    state = DisplayState(stage.study())
    for number in range(32):
        run(state, stage, number)
    state.rows[31].last_active -= 600
    *_, last_row, more = picture(state)
    assert last_row.split()[0] == "31"
    assert more.strip() == "and 20 more running"


def test_a_number_is_never_cut_in_half(stage):
    state = DisplayState(stage.study(stage.trial(0, 1.0, params={"layers": 2, "lr": 3.45e-5})))
    assert picture(state, width=36)[2] == "best 1 in trial 0  layers=2 …"
