"""Where a command goes on after an interruption, decided in memory from what it prints."""

import shutil
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper_workers.command.reading.missing_values import MetricNotFound
from sweeper_workers.command.resuming import CannotGoOn
from sweeper_workers.command.wandb_agent import Entry
from sweeper_workers.protocol.job import Metric
from tests.commands.in_memory import Trial


def epochs(*values, first=1):
    return "".join(f"epoch {n} loss={value}\n" for n, value in enumerate(values, first))


@pytest.mark.parametrize(("step", "steps"), [(None, [0, 1, 2, 3]), ("epoch", [1, 2, 3, 4])])
def test_a_repeated_epoch_replaces_the_earlier_one_and_those_after_it(tmp_path, step, steps):
    trial = Trial(tmp_path, "loss", step=step, reduce="best")
    trial.interrupt(epochs(5, 3, 1, 2))
    assert trial.finish(epochs(6, 4, first=3)) == [3]
    assert trial.reports == dict(zip(steps, [5, 3, 6, 4], strict=True))


@pytest.mark.parametrize(
    ("before", "after", "reduce", "why"),
    [
        (epochs(3, 2), epochs(1), "last", "began its count again"),
        (epochs(3, 2) + epochs(4), epochs(1, first=2), "last", "began its count again"),
        ("loss=3\n", "loss=2\n", "last", "print the epoch"),
        (epochs(3, 2), "final loss=2\n", "last", "print the epoch"),
        (epochs(3, 2), "nothing to do\n", "last", "no new value"),
        (epochs(3, 2), epochs(4, first=4), "best", "before it printed"),
        (epochs(3, 2) + epochs(1, first=2), epochs(4, first=2), "best", "several values"),
    ],
)
def test_a_command_that_may_give_another_result_starts_over(tmp_path, before, after, reduce, why):
    trial = Trial(tmp_path, "loss", reduce=reduce)
    trial.interrupt(before)
    with pytest.raises(CannotGoOn, match=why):
        trial.finish(after)
    trial.start_over()
    assert trial.finish(epochs(9, 8)) == [8]


@pytest.mark.parametrize("output", [epochs(5, 4), "loss=5\nloss=4\n"])
def test_with_an_empty_folder_the_count_simply_begins_again(tmp_path, output):
    trial = Trial(tmp_path, "loss", reduce="best")
    (trial.files / "wandb").mkdir()
    (trial.files / "wandb" / "config.json").touch()
    trial.interrupt(epochs(3, 2, 1), saves=False)
    assert trial.finish(output) == [4]
    assert trial.reports == {0: 5, 1: 4}


def test_a_script_that_prints_only_at_its_end_goes_on(tmp_path):
    trial = Trial(tmp_path, "loss")
    trial.interrupt("training\n")
    assert trial.finish("loss=1\n") == [1]


@pytest.mark.parametrize("change", ["no history", "another metric"])
def test_reports_whose_lines_are_unknown_make_the_trial_start_over(tmp_path, change):
    trial = Trial(tmp_path, "loss")
    trial.interrupt(epochs(3, 2))
    if change == "no history":
        shutil.rmtree(trial.checkpoints)
    else:
        trial.metrics = [Metric(name="val loss")]
    with pytest.raises(CannotGoOn, match="not known where"):
        trial.attempt()


@pytest.mark.parametrize(
    ("count", "window", "mean"), [(30, None, 29), (9, None, 9), (30, 4, 28.5), (5, 99, 3)]
)
def test_a_mean_is_of_the_last_values_of_all_attempts(tmp_path, count, window, mean):
    trial = Trial(tmp_path, "loss", reduce="mean", window=window)
    trial.interrupt(epochs(*range(1, count - 1), 500))
    assert trial.finish(epochs(count - 1, count, first=count - 1)) == [mean]


def test_a_command_that_had_reached_the_final_step_needs_no_new_value(tmp_path):
    trial = Trial(tmp_path, "loss", step="epoch", final_step=3)
    trial.interrupt(epochs(3, 1), while_stopping=epochs(2, first=3))
    assert trial.finish() == [2]
    assert trial.reports == {1: 3, 2: 1, 3: 2}


def test_no_value_after_a_start_in_an_empty_folder_is_an_error(tmp_path):
    trial = Trial(tmp_path, "loss")
    trial.interrupt(epochs(3))
    trial.start_over()
    with pytest.raises(MetricNotFound):
        trial.finish()


def test_a_metric_file_that_is_not_rewritten_counts_only_after_the_final_step(tmp_path):
    trial = Trial(tmp_path, "loss", file="{trial_dir}/r.json", final_step=1)
    trial.interrupt(epochs(3, 2))
    (trial.files / "r.json").write_text('{"loss": 7}')
    assert trial.finish() == [7]
    trial.assignment.final_step = 5
    with pytest.raises(CannotGoOn, match="no new value"):
        trial.finish()


@pytest.mark.parametrize(("reports", "why"), [({}, "no new"), ({0: 1}, "again"), ({2: 1}, None)])
def test_a_script_that_reports_by_itself_must_go_further(tmp_path, reports, why):
    trial = Trial(tmp_path)
    trial.interrupt()
    trial.report(3, 0)
    trial.report(2, 1)
    scores = trial.attempt()
    for step, value in reports.items():
        trial.report(value, step)
    if why:
        with pytest.raises(CannotGoOn, match=why):
            scores.results()
    else:
        assert scores.results() == [1]


@pytest.mark.parametrize("values", [[3], [3, 2], [5]])
def test_a_report_of_an_attempt_that_was_replaced_is_never_the_result(tmp_path, values):
    trial = Trial(tmp_path)
    for reports in ([3, 2], values):
        trial.start_over()
        scores = trial.attempt()
        for step, value in enumerate(reports):
            trial.report(value, step)
    assert scores.results() == values[-1:]


def test_what_a_script_gave_to_log_counts_until_it_starts_over(tmp_path):
    trial = Trial(tmp_path, "loss", reduce="best")
    for value in (1, 2, 3):
        scores = trial.attempt()
        trial.log({"loss": value})
        if value == 1:
            trial.start_over()
    assert scores.results() == [2]
    with pytest.raises(CannotGoOn, match="no new value"):
        trial.finish()


@pytest.mark.parametrize("names", [["loss"], ["loss", "size"]])
@pytest.mark.parametrize(
    ("options", "result"), [({"reduce": "best"}, 1), ({"reduce": "mean", "window": 4}, 3)]
)
@pytest.mark.parametrize("n_before", [0, 2, 3])
def test_a_value_that_is_printed_and_given_to_trial_log_counts_once(
    tmp_path, names, options, result, n_before
):
    trial = Trial(tmp_path, *names, **options)
    for epoch, loss in enumerate((5.0, 1.0, 4.0, 3.0, 4.0), 1):
        if epoch in (1, n_before + 1):
            scores = trial.attempt()
        scores.is_stopping = epoch == n_before
        trial.log({"loss": loss})
        scores.take_output(f"epoch {epoch} loss {loss} size=7\n".encode())
    assert scores.results()[0] == result


def test_values_logged_to_wandb_go_on_by_their_epoch(tmp_path):
    trial = Trial(tmp_path, "loss", reduce="best")
    for losses in ({1: 3, 2: 1, 3: 0}, {3: 2, 4: 4}):
        scores = trial.attempt()
        for epoch, loss in losses.items():
            where = {"run": "a", "is_own": True, "position": {"epoch": epoch}}
            scores.take_entry(Entry(kind="log", values={"loss": loss}, **where))
    assert (scores.results(), trial.reports) == ([1], {0: 3, 1: 1, 2: 2, 3: 4})


def test_lines_printed_during_a_stop_are_kept_without_a_verdict_or_a_doubt(tmp_path):
    trial = Trial(tmp_path, "loss", reduce="best")
    late = "epoch 2 val loss=1\nepoch 3 train loss=0\n"
    trial.interrupt(epochs(3), while_stopping=late)
    assert trial.n_asked == 1
    assert trial.finish(epochs(2, first=3)) == [1]
    assert trial.reports == {0: 3, 1: 1, 2: 2}


def test_a_count_that_began_again_during_a_stop_is_not_forgotten(tmp_path):
    trial = Trial(tmp_path, "loss")
    trial.interrupt(epochs(3, 2))
    trial.interrupt(while_stopping=epochs(1))
    with pytest.raises(CannotGoOn):
        trial.finish(epochs(0.5, first=2))


def test_a_printed_setting_does_not_come_back_as_the_best_value(tmp_path):
    trial = Trial(tmp_path, "loss", reduce="best")
    trial.interrupt("weights: loss=0.0\n" + epochs(3, 2))
    assert trial.finish(epochs(4, first=3)) == [2]


def test_a_second_metric_that_is_printed_once_needs_no_counter(tmp_path):
    trial = Trial(tmp_path, "loss", "size")
    trial.interrupt("size=7\n" + epochs(3, 2))
    assert trial.finish("size=7\n" + epochs(1, first=3)) == [1, 7]


def test_a_line_that_a_kill_tore_spoils_nothing_else(tmp_path):
    trial = Trial(tmp_path, "loss", reduce="best")
    trial.interrupt(epochs(3, 2))
    with next(trial.checkpoints.iterdir()).open("a") as file:
        file.write('\n{"metric": 0, "ind')
    trial.interrupt(epochs(1, first=3))
    assert trial.finish(epochs(4, first=4)) == [1]


COUNTERS = [
    (lambda n: f"epoch {n}", "epoch"),
    (lambda n: f"Epoch {n + 1}/20\n", "epoch"),
    (lambda n: f"step {500 * n}", "step"),
    (lambda n: f"epoch={(n + 1) / 3:.2f}", "epoch"),
    (lambda n: f"epoch {n // 3} iter {100 * (n + 1)}", "iter"),
]
CUTS = st.tuples(st.integers(1, 6), st.integers(0, 2), st.integers(-1, 3))
"""How many lines an attempt prints, how many of them as it stops, and how many it has not saved."""


@settings(derandomize=True, max_examples=120)
@given(
    st.lists(st.integers(1, 99), min_size=2, max_size=14),
    st.lists(CUTS, max_size=4),
    st.sampled_from(COUNTERS),
    st.booleans(),
    st.sampled_from(["last", "best", "mean"]),
    st.sampled_from([["loss"], ["loss", "error"]]),
)
def test_a_script_that_resumes_whole_gives_what_an_uninterrupted_run_gives(
    values, cuts, counter, names_step, reduce, names
):
    lines = [
        f"{counter[0](n)} loss={value} error={100 - value}\n" for n, value in enumerate(values)
    ]
    options = {"step": counter[1] if names_step else None, "reduce": reduce}
    options |= {"window": 4} if reduce == "mean" else {}
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        straight, trial = Trial(one, *names, **options), Trial(other, *names, **options)
        expected, saved, is_lost = straight.finish("".join(lines)), 0, False

        def start_over():
            # A stride is known after two values, and the one into a new epoch after the first.
            assert is_lost or saved in (0, 1, len(lines)) or (counter is COUNTERS[4] and saved == 3)
            trial.start_over()
            return 0, False

        for n_printed, n_late, n_unsaved in cuts:
            end = min(saved + n_printed, len(lines))
            stop = max(saved, end - n_late)
            try:
                trial.interrupt("".join(lines[saved:stop]), while_stopping="".join(lines[stop:end]))
            except CannotGoOn:
                saved, is_lost = start_over()
                continue
            if not any(trial.checkpoints.iterdir()):  # It was refused while it was being stopped.
                saved, is_lost = start_over()
                continue
            saved = min(len(lines), max(saved, end - n_unsaved))
            is_lost |= saved > end
        try:
            results = trial.finish("".join(lines[saved:]))
        except CannotGoOn:
            saved, is_lost = start_over()
            results = trial.finish("".join(lines))
    assert results == expected
    if not is_lost or reduce != "last":
        assert trial.reports == straight.reports
    elif counter is not COUNTERS[3] or not names_step:  # A lost value may be a step's first.
        assert trial.reports.items() <= straight.reports.items()
